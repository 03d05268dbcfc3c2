"""Shrinking the image first."""
