"""What a trace takes for granted: the sizes of its inputs, and a module without state."""
