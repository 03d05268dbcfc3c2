"""What the stages return, and how it is saved."""

from gnnprune.results.networks import Opened, Pruned, Quantized, Result, float_module

__all__ = ["Opened", "Pruned", "Quantized", "Result", "float_module"]
