"""Reading a user's data, and drawing samples from it."""
