"""`train` and `evaluate`, and what they share."""
