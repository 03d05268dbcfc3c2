"""Curves, written to TensorBoard and to a CSV alike."""

import io
import time
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from gnnprune.reports.record import Record
from mlbase.io.tables import write_table
from mlbase.io.unstamped import EVENTS_FILE
from mlbase.io.writing import append_bytes, remove_files
from mlbase.ranks import is_leader

CURVES_FILE = "curves.csv"
_CHARTS = {
    "Network number of parameters": "params",
    "Network CPU time": "cpu_ms",
    "Network GPU time": "gpu_ms",
    "Network energy": "energy_pj",
}


class Curves:
    """Starts a run's curves afresh. A resumed run adds its earlier points again.

    Events are appended in this thread: `SummaryWriter`'s own would hide a full disk.
    """

    def __init__(self, folder: Path) -> None:
        self._events, self._csv_path = folder / "tensorboard", folder / CURVES_FILE
        self._file_name = EVENTS_FILE.format(round(time.time()))
        self._rows: list[tuple[object, ...]] = [("chart", "line", "step", "value")]
        if is_leader():
            for earlier in sorted(self._events.glob(f"*/{EVENTS_FILE.format('*')}")):
                remove_files(earlier.parent, [earlier.name])

    def add(self, chart: str, step: float, lines: Mapping[str, float]) -> None:
        """TensorBoard's steps are integers, so only the CSV keeps a step's fraction."""
        if not is_leader():
            return
        for line, value in lines.items():
            # TensorBoard draws the same tag from several folders as the lines of one chart.
            path = self._events / f"{chart}_{line}" / self._file_name
            events = [] if path.exists() else [Event(file_version="brain.Event:2")]
            point = Summary(value=[Summary.Value(tag=chart, simple_value=value)])
            events.append(Event(wall_time=time.time(), step=round(step), summary=point))
            records = io.BytesIO()
            for event in events:
                RecordWriter(records).write(event.SerializeToString())
            append_bytes(path, records.getvalue())
            self._rows.append((chart, line, f"{step:g}", value))
        write_table(self._csv_path, self._rows)


def write_sweep(folder: Path, record: Record) -> None:
    """Each figure against the percentage removed. `pruned` is after retraining, if any."""
    finished = [run for run in record.runs if run.stages]
    curves = Curves(folder)
    charts = {f"Network {'accuracy' if record.unit else record.measure}": "accuracy", **_CHARTS}
    for run in sorted(finished, key=lambda run: -run.budget.kept_fraction):
        stages = {
            "original": record.original,
            "pruned": run.stages.get("retrained", run.stages.get("pruned")),
            "quantized": run.stages.get("quantized"),
        }
        kept = run.search.best.kept if run.search else run.budget.kept_fraction
        for chart, figure in charts.items():
            values = {line: getattr(stage, figure, None) for line, stage in stages.items()}
            if measured := {line: v for line, v in values.items() if v is not None}:
                curves.add(chart, 100 * (1 - kept), measured)
