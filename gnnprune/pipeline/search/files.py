"""Judging a result as its exported file, in ONNX Runtime."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from energy.hardware import HardwareModel
from gnnprune.pipeline.measure_stage import typical_signature
from gnnprune.pipeline.search.aims import Criterion, Meters
from gnnprune.results.networks import Result
from gnnprune.results.profiling import count_costs
from graphs.ir.generation.stepwise import Generating
from graphs.runtime.generating import GeneratingRuntime
from graphs.runtime.kit import Timing, time_interleaved
from graphs.runtime.onnx_files import Runtime
from mlbase.batches import Batch, tensors_in, with_tensors
from mlbase.modules import release_memory
from mlbase.progress import check_time
from mlbase.quality.comparison import Comparison
from mlbase.quality.meter import QualityMeter


@dataclass
class FileJudge:
    """Times are taken at `latency_batch`, on a typical sample, in turns with the `rival`: the best
    file so far, and its time. So a change in load, which slows unlike kernels unequally, does not
    reorder them. A model that is `generating` is judged as its files with a cache, which lie
    beside the `file` that names them, and is timed for one token. The original may have been
    `captured` already, which spares its export that."""

    meter: QualityMeter
    aim: Criterion
    sample: Sequence[Batch]
    hardware: HardwareModel
    latency_batch: int
    original: Path
    original_ms: float | None = None
    generating: Generating | None = None
    captured: nn.Module | None = None
    rival: tuple[Path, float] | None = None
    export_seconds: float = field(default=0.0, init=False)

    def export(self, result: Result, file: Path) -> None:
        check_time(self.export_seconds)
        start = time.monotonic()
        release_memory(result.model)
        if self.generating:
            captured, self.captured = self.captured if file == self.original else None, None
            model = captured or result.model
            GeneratingRuntime.write(model, result.signature, self.generating, file.parent)
        else:
            result.export_onnx(file)
        release_memory(result.model)
        self.export_seconds = time.monotonic() - start

    def quality(self, file: Path, meter: QualityMeter | None = None) -> Comparison:
        """With the runtime's default settings, as a user would open it."""
        opened = self._opened(file, torch.get_num_threads())

        def run(batch: Batch, reference: Any) -> Any:
            outputs, wanted = opened.run(batch), tensors_in(reference)
            # A step gives only the logits.
            pairs = zip(outputs + wanted[1:] * bool(self.generating), wanted, strict=True)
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
        files = (other or self.original, file)
        return time_interleaved([self._opened(x).stopwatch(self._timed) for x in files])

    def first_token_ms(self, file: Path) -> float | None:
        if not self.generating:
            return None
        stopwatch = GeneratingRuntime(file.parent, self.generating).first_stopwatch(self._timed)
        return min(stopwatch() for _ in range(3))

    def milliseconds(self, file: Path) -> float:
        other, known = self.rival or (self.original, self.original_ms)
        before, after = (timing.median for timing in self.timings(file, other))
        return (known or before) * (1 if file == other else after / before)

    @property
    def _timed(self) -> Batch:
        return typical_signature(self.sample).example.resized(self.latency_batch)

    def _opened(self, file: Path, threads: int = 1) -> Runtime | GeneratingRuntime:
        if self.generating:
            return GeneratingRuntime(file.parent, self.generating, threads)
        return Runtime(file, threads)
