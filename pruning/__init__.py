"""Budgets, choosing channels from scores, gates, surgery, refit and retraining."""

from pruning.stubs import Stub

__all__ = ["Stub"]
