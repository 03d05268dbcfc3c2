"""What every method shares: the calibration, edits, the evaluator, costs and budgets."""
