"""The costs of the original and of each result."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from torch import nn

from energy.hardware import HardwareModel
from gnnprune.reports.machine import describe_machine
from gnnprune.reports.record import BudgetRun, Record, Stage
from gnnprune.reports.text import describe_sizes_timed
from gnnprune.results.profiling import Profile, count_costs, gpu_time, with_layer_times
from gnnprune.results.saved import ONNX_FILE
from graphs.ir.signature import Signature
from graphs.runtime.onnx_files import Runtime
from mlbase.batches import Batch
from mlbase.data.sampling import with_typical_samples
from mlbase.modules import device_of
from mlbase.quality.comparison import Comparison
from pruning.methods.channels.analysis import Analysis


@dataclass(frozen=True)
class MeasureStage:
    """Times are taken at `latency_batch`."""

    analysis: Analysis
    hardware: HardwareModel
    latency_batch: int

    @cached_property
    def typical(self) -> Signature:
        return typical_signature(self.analysis.sample)

    @cached_property
    def original_costs(self) -> Profile:
        return self.with_layer_times(self.costs(self.analysis.model))

    def costs(self, model: nn.Module) -> Profile:
        costs = count_costs(model, self.analysis.sample, self.hardware)
        return replace(costs, gpu_ms=gpu_time(model, self.typical, self.latency_batch))

    def record(self, sources: Mapping[str, str], original: Comparison) -> Record:
        """With no run yet. `sources` name the network, weights, data and scorer."""
        analysis, costs = self.analysis, self.original_costs
        return Record(
            network=sources["network"],
            weights=sources["weights"],
            data=sources["data"],
            scorer=sources["scorer"],
            machine=describe_machine(device_of(analysis.model)),
            timing=f"median per sample at batch {self.latency_batch}, and the distance "
            "between the quartiles; CPU: ONNX Runtime on one thread; GPU: PyTorch"
            + describe_sizes_timed(self.typical.example, analysis.signature.example),
            energy_model=costs.hardware,
            uncounted=costs.uncounted,
            original=stage_of(original, costs, analysis.coupling.count),
            task=analysis.task.name,
            measure=original.name,
        )

    def with_layer_times(self, costs: Profile) -> Profile:
        return with_layer_times(costs, self.latency_batch)


def typical_signature(sample: Sequence[Batch]) -> Signature:
    """To time with. The longest of many texts would take several times as long as most do."""
    return replace(
        Signature.of(sample), example=Signature.of([with_typical_samples(sample)]).example
    )


def stage_of(quality: Comparison, costs: Profile, channels: int) -> Stage:
    return Stage(
        accuracy=quality.after,
        loss=quality.loss if math.isfinite(quality.loss) else None,
        channels=channels,
        params=costs.params,
        macs=costs.macs,
        bytes=costs.bytes,
        energy_pj=costs.energy_pj,
        gpu_ms=costs.gpu_ms,
        others=dict(quality.others),
    )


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
