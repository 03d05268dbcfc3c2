"""Writing a layer as a few thin ones."""
