"""Optimizers, their rates, and the pace of a run."""
