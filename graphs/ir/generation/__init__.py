"""A program over whole sequences, as one step with a cache of keys and values."""
