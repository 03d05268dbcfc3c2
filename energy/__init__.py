"""What a network costs: operation counts, hardware models and timing."""
