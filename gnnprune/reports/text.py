"""Plain-text reports."""

from collections.abc import Sequence

from tabulate import tabulate

from graphs import Part


def align(rows: Sequence[Sequence[str]]) -> str:
    """A table under its titles. The first column goes to the left, and the others to the right."""
    sides = ["left", *["right"] * (len(rows[0]) - 1)]
    return tabulate(rows, tablefmt="plain", disable_numparse=True, colalign=sides)


def describe_parts(parts: Sequence[Part], why: str) -> list[str]:
    """A line on the parts that were captured, if the whole could not be."""
    names = ", ".join(dict.fromkeys(part.module for part in parts))
    return [f"{why}. So these parts are handled on their own: {names}."] if parts else []
