"""Curves, written to TensorBoard and to a CSV alike."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from gnnprune.reports.record import Record
from trainloop import write_table

_CHARTS = {
    "Network accuracy": "accuracy",
    "Network number of parameters": "params",
    "Network CPU time": "cpu_ms",
    "Network GPU time": "gpu_ms",
    "Network energy": "energy_pj",
}


class Curves:
    def __init__(self, writer: SummaryWriter, csv_path: Path) -> None:
        self._writer, self._csv_path = writer, csv_path
        self._rows: list[tuple[object, ...]] = [("chart", "line", "step", "value")]

    def add(self, chart: str, step: float, lines: Mapping[str, float]) -> None:
        """TensorBoard's steps are integers, so only the CSV keeps a step's fraction."""
        self._writer.add_scalars(chart, dict(lines), round(step))
        self._writer.flush()
        self._rows += [(chart, line, f"{step:g}", value) for line, value in lines.items()]
        write_table(self._csv_path, self._rows)


@contextmanager
def open_curves(folder: Path) -> Iterator[Curves]:
    """Start a run's curves afresh. A resumed run adds its earlier points again."""
    events = folder / "tensorboard"
    if events.exists():
        shutil.rmtree(events)
    with SummaryWriter(str(events)) as writer:
        yield Curves(writer, folder / "curves.csv")


def write_sweep(folder: Path, record: Record) -> None:
    """Each figure against the percentage removed. `pruned` is after retraining, if any."""
    finished = [run for run in record.runs if run.stages]
    with open_curves(folder) as curves:
        for run in sorted(finished, key=lambda run: -run.budget.kept_fraction):
            stages = {
                "original": record.original,
                "pruned": run.stages.get("retrained", run.stages["pruned"]),
                "quantized": run.stages.get("quantized"),
            }
            for chart, figure in _CHARTS.items():
                values = {line: getattr(stage, figure, None) for line, stage in stages.items()}
                if measured := {line: v for line, v in values.items() if v is not None}:
                    curves.add(chart, 100 * (1 - run.budget.kept_fraction), measured)
