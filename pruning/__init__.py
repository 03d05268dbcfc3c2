"""Budgets, choosing channels from scores, gates, surgery, refit and retraining."""

from pruning.search import budget_kinds  # noqa: F401
from pruning.stubs import Stub

__all__ = ["Stub"]
