"""Choosing each layer's bits."""
