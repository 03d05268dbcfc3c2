"""What the stages return, and how it is saved."""

from gnnprune.results.networks import Compressed, Opened, Pruned, Quantized, Result, float_module

__all__ = ["Compressed", "Opened", "Pruned", "Quantized", "Result", "float_module"]
