"""Edits to a network: measuring, choosing and applying them, and winning back what they lose."""

from pruning.stubs import Stub

__all__ = ["Stub"]
