"""A network as a list of operators, and the runner."""
