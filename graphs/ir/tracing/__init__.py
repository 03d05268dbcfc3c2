"""From a module to a `Program`, through `torch.export`."""
