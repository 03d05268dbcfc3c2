"""Plain-text reports."""

from collections.abc import Sequence

from graphs import Part


def align(rows: Sequence[Sequence[str]]) -> str:
    """The first column goes to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])]).rstrip()
        for first, *others in rows
    )


def describe_parts(parts: Sequence[Part], why: str) -> list[str]:
    """A line on the parts that were captured, if the whole could not be."""
    names = ", ".join(dict.fromkeys(part.module for part in parts))
    return [f"{why}. So these parts are handled on their own: {names}."] if parts else []
