"""Plain-text tables."""

from collections.abc import Sequence


def align(rows: Sequence[Sequence[str]]) -> str:
    """The first column goes to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])]).rstrip()
        for first, *others in rows
    )
