"""Winning back what a cut lost: refit and retraining."""
