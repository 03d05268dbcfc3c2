"""What the stages return, and how it is saved."""

from gnnprune.results.networks import Pruned, Quantized, Result, float_module

__all__ = ["Pruned", "Quantized", "Result", "float_module"]
