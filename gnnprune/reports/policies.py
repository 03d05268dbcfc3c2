"""`results.tsv`: a row for each policy of a compression sweep."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gnnprune.reports.text import align
from mlbase.io.tables import write_table
from quant.bits.sensitivity import Outcome

POLICIES_FILE = "results.tsv"
_COLUMNS = (
    *("target", "experiment", "saved path", "achieved compression", "expected accuracy"),
    *("expected loss", "measured accuracy", "measured loss", "policy", "configuration"),
)


@dataclass(frozen=True)
class PolicyRow:
    """`bits` are each layer's weight bits. With no model there is no `path` and no `measured`.
    `others` are measures beside accuracy, such as a perplexity, and have the last columns."""

    target: float | None
    experiment: int
    achieved: float
    bits: Mapping[str, int]
    expected: Outcome | None
    measured: Outcome | None = None
    path: str | None = None
    others: Mapping[str, float] = field(default_factory=dict)

    def cells(self) -> list[object]:
        widths = sorted(set(self.bits.values()), reverse=True)
        configuration = {w: [name for name, bits in self.bits.items() if bits == w] for w in widths}
        figures = [
            None if value is None else f"{value:.6g}"
            for outcome in (self.expected, self.measured)
            for value in ((outcome.accuracy, outcome.loss) if outcome else (None, None))
        ]
        return [
            *(self.target, self.experiment, self.path, self.achieved),
            *(figure and float(figure) for figure in figures),
            *(json.dumps(list(self.bits.values())), json.dumps(configuration)),
            *(float(f"{value:.6g}") for value in self.others.values()),
        ]


def _table(rows: Sequence[PolicyRow]) -> list[Sequence[object]]:
    others = (f"measured {name}" for row in rows[:1] for name in row.others)
    return [(*_COLUMNS, *others), *(row.cells() for row in rows)]


def write_policies(folder: Path, rows: Sequence[PolicyRow]) -> None:
    write_table(folder / POLICIES_FILE, _table(rows), "\t")


def policies_table(rows: Sequence[PolicyRow]) -> str:
    """The columns that hold figures."""
    table = _table(rows)
    figures = (0, 1, 3, 4, 5, 6, 7, *range(len(_COLUMNS), len(table[0])))
    shown = [i for i in figures if any(cells[i] is not None for cells in table[1:])]

    def text(cell: object) -> str:
        return "" if cell is None else f"{cell:.4g}" if isinstance(cell, float) else str(cell)

    return align([[text(cells[i]) for i in shown] for cells in table])
