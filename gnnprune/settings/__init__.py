"""Every setting, declared once. The parser and the saved settings follow from these classes.

This package imports no torch, so that `--help` and typos are answered at once.
"""
