"""A network's quality beside its original's, with an interval."""
