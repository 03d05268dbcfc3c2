"""Measuring time, here and on another machine."""
