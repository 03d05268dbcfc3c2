"""Which channels stay or go together, and the gates that stand in for a cut."""
