"""The channel graph, as PyTorch Geometric holds it."""
