"""Folding the tokens that matter little into their nearest twins."""
