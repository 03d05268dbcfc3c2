"""`results.json`."""

from collections import defaultdict
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from gnnprune.reports.search import Search
from gnnprune.reports.text import unit_of
from mlbase.io.files import read_json, reading, write_json
from pruning.core.budget import Budget

RESULTS_FILE = "results.json"
COSTS = {
    "Size, kB": ("bytes", 1e3),
    "MACs, millions": ("macs", 1e6),
    "CPU, ms": ("cpu_ms", 1),
    "GPU, ms": ("gpu_ms", 1),
    "Estimated energy, µJ": ("energy_pj", 1e6),
}
"""By title, a field of `Stage` and the unit that it is shown in."""


def folder_name(budget: Budget) -> str:
    return f"{budget.kind}-{budget.value}"


@dataclass(frozen=True)
class Stage:
    """`accuracy` holds the record's `measure`, in its `unit`, and `others` any further ones. Costs
    are per sample. None means not measured."""

    accuracy: float
    loss: float | None
    channels: int
    params: int
    macs: int
    bytes: int
    energy_pj: float
    cpu_ms: float | None = None
    gpu_ms: float | None = None
    cpu_ms_spread: float | None = None
    others: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class BudgetRun:
    """The stages `pruned`, `retrained` and `quantized`, or the `error` that prevented them.

    For time or energy, `achieved` is the fraction of the original's, and `basis` says how that
    is known. `branches` counts the residual ones that went. If retraining `kept_start`, it found
    nothing better than the pruned network. Under a budget of `drop`, the one stage is what the
    `search` chose. In format 2, a `prior` may have chosen in the scorer's place.
    """

    budget: Budget
    folder: str | None
    stages: dict[str, Stage] = field(default_factory=dict)
    error: str | None = None
    achieved: float | None = None
    basis: str | None = None
    branches: int = 0
    kept_start: bool = False
    search: Search | None = None
    prior: str = ""


@dataclass(frozen=True)
class Record:
    """The strings say what was measured, and on what."""

    network: str
    weights: str
    data: str
    scorer: str
    machine: str
    timing: str
    energy_model: str
    uncounted: tuple[str, ...]
    original: Stage
    runs: tuple[BudgetRun, ...] = ()
    task: str = "classification"
    measure: str = "accuracy"

    @property
    def unit(self) -> str:
        return unit_of(self.measure)

    @property
    def costs(self) -> dict[str, tuple[str, float]]:
        """Those of `COSTS` that were measured."""
        return {title: cost for title, cost in COSTS.items() if getattr(self.original, cost[0])}

    def with_scorer(self, asked: str) -> "Record":
        """Named for what chose the channels: the scorer that was `asked` for, or a prior."""
        folders = defaultdict(list)
        for run in (run for run in self.runs if run.folder):
            folders[run.prior or asked].append(str(run.folder))
        if len(folders) < 2:
            return replace(self, scorer=next(iter(folders), asked))
        parts = (f"{name} for {', '.join(own)}" for name, own in folders.items())
        return replace(self, scorer="; ".join(parts))

    def write(self, folder: Path) -> None:
        runs = [asdict(run) | {"search": run.search and run.search.to_json()} for run in self.runs]
        write_json(folder / RESULTS_FILE, asdict(self) | {"runs": runs})

    @classmethod
    def read(cls, folder: Path) -> "Record":
        content: dict[str, Any] = read_json(folder / RESULTS_FILE)
        del content["format"]
        with reading(folder / RESULTS_FILE):
            runs = tuple(
                BudgetRun(
                    **{
                        **run,
                        "budget": Budget(**run["budget"]),
                        "search": run.get("search") and Search.from_json(run["search"]),
                        "stages": {name: Stage(**stage) for name, stage in run["stages"].items()},
                    }
                )
                for run in content["runs"]
            )
            return cls(**{**content, "original": Stage(**content["original"]), "runs": runs})
