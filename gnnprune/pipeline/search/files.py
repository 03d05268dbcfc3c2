"""Judging a result as its exported file, in ONNX Runtime."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from energy.hardware import HardwareModel
from gnnprune.pipeline.measure_stage import typical_signature
from gnnprune.pipeline.search.aims import Criterion, Meters
from gnnprune.results.networks import Result
from gnnprune.results.profiling import count_costs
from graphs.runtime.kit import Timing
from graphs.runtime.onnx_files import Runtime
from mlbase.batches import Batch, tensors_in, with_tensors
from mlbase.progress import check_time
from mlbase.quality.comparison import Comparison
from mlbase.quality.meter import QualityMeter


@dataclass
class FileJudge:
    """Times are taken at `latency_batch`, on a typical sample, in turns with the `rival`: the best
    file so far, and its time. So a change in load, which slows unlike kernels unequally, does not
    reorder them."""

    meter: QualityMeter
    aim: Criterion
    sample: Sequence[Batch]
    hardware: HardwareModel
    latency_batch: int
    original: Path
    original_ms: float | None = None
    rival: tuple[Path, float] | None = None
    _export_seconds: float = field(default=0.0, init=False)

    def export(self, result: Result, file: Path) -> None:
        check_time(self._export_seconds)
        start = time.monotonic()
        result.export_onnx(file)
        self._export_seconds = time.monotonic() - start

    def quality(self, file: Path, meter: QualityMeter | None = None) -> Comparison:
        """With the runtime's default settings, as a user would open it."""
        opened = Runtime(file, torch.get_num_threads())

        def run(batch: Batch, reference: Any) -> Any:
            pairs = zip(opened.run(batch), tensors_in(reference), strict=True)
            return with_tensors(reference, [new.to(old.device) for new, old in pairs])

        return (meter or self.meter).of_runner(run, "judging the file")

    def cost(self, result: Result, file: Path) -> float:
        meters = Meters(
            self.milliseconds,
            lambda model: count_costs(model, self.sample, self.hardware).energy_pj,
        )
        return self.aim.cost(meters, result.model, file)

    def timings(self, file: Path, other: Path | None = None) -> list[Timing]:
        """Of the `other` file, or else the original's, and of this one."""
        batch = typical_signature(self.sample).example.resized(self.latency_batch)
        return Runtime.time([other or self.original, file], batch)

    def milliseconds(self, file: Path) -> float:
        other, known = self.rival or (self.original, self.original_ms)
        before, after = (timing.median for timing in self.timings(file, other))
        return (known or before) * (1 if file == other else after / before)
