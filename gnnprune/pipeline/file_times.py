"""Timing a sweep's exported files in turns, so that they are compared under the same load."""

import tempfile
from dataclasses import replace
from pathlib import Path

from gnnprune.pipeline.measure_stage import MeasureStage
from gnnprune.reports.record import BudgetRun, Record, Stage
from gnnprune.results.saved import ONNX_FILE
from graphs.runtime.onnx_files import Runtime


def with_cpu_times(record: Record, folder: Path, measuring: MeasureStage) -> Record:
    def file_of(run: BudgetRun, stage: str) -> Path:
        # Retraining changes no shape, so one file stands for the stages before and after it.
        kind = "quantized" if stage == "quantized" else "pruned"
        return folder / str(run.folder) / kind / ONNX_FILE

    with tempfile.TemporaryDirectory() as temporary:
        original = Path(temporary) / ONNX_FILE
        Runtime.write(measuring.analysis.model, measuring.analysis.signature, original)
        files = [original, *dict.fromkeys(file_of(r, s) for r in record.runs for s in r.stages)]
        batch = measuring.typical.example.resized(measuring.latency_batch)
        times = dict(zip(files, Runtime.time(files, batch), strict=True))

    def timed(stage: Stage, file: Path) -> Stage:
        return replace(stage, cpu_ms=times[file].median, cpu_ms_spread=times[file].spread)

    runs = tuple(
        replace(run, stages={n: timed(s, file_of(run, n)) for n, s in run.stages.items()})
        for run in record.runs
    )
    return replace(record, original=timed(record.original, original), runs=runs)
