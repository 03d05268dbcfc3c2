"""`results.tsv`: a row for each policy of a compression sweep."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gnnprune.reports.text import align
from mlbase.io.tables import write_table
from quant.bits.sensitivity import Outcome

POLICIES_FILE = "results.tsv"
_TEXTS = ("saved path", "policy", "configuration")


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

    def cells(self) -> dict[str, Any]:
        cells: dict[str, Any] = {"target": self.target, "experiment": self.experiment}
        cells |= {"saved path": self.path, "achieved compression": self.achieved}
        for kind, outcome in (("expected", self.expected), ("measured", self.measured)):
            for name in ("accuracy", "loss"):
                cells[f"{kind} {name}"] = _rounded(getattr(outcome, name, None))
        widths = sorted(set(self.bits.values()), reverse=True)
        layers = {w: [name for name, bits in self.bits.items() if bits == w] for w in widths}
        cells |= {"policy": json.dumps([*self.bits.values()]), "configuration": json.dumps(layers)}
        return cells | {f"measured {name}": _rounded(x) for name, x in self.others.items()}


def _rounded(value: float | None) -> float | None:
    return value and float(f"{value:.6g}")


def write_policies(folder: Path, rows: Sequence[PolicyRow]) -> None:
    table = [row.cells() for row in rows]
    write_table(folder / POLICIES_FILE, [[*table[0]], *([*x.values()] for x in table)], "\t")


def policies_table(rows: Sequence[PolicyRow]) -> str:
    """The columns that hold figures."""
    table = [row.cells() for row in rows]
    shown = [n for n in table[0] if n not in _TEXTS and any(x[n] is not None for x in table)]
    return align([shown, *(["" if x[n] is None else f"{x[n]:.4g}" for n in shown] for x in table)])
