"""Taking channels and branches out of a module, and checking the result."""
