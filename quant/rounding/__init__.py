"""Choosing the codes and scales, once the bits are known."""
