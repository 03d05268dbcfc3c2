"""The quality and the costs of the original and of each result."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torch import nn

from energy import HardwareModel
from gnnprune.data.rows import RowBatches
from gnnprune.reports.record import Stage
from gnnprune.results.profiling import Profile, count_costs, gpu_time, with_layer_times
from graphs import Signature
from pruning import Analysis
from quant import QuantizedNetwork
from trainloop import Batch, Measurement, clone, prefer_channels_last
from trainloop.sampling import with_typical_samples


@dataclass(frozen=True)
class MeasureStage:
    """Quality is the task's, on `test`. Times are taken at `latency_batch`."""

    analysis: Analysis
    test: RowBatches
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

    def with_layer_times(self, costs: Profile) -> Profile:
        return with_layer_times(costs, self.latency_batch)

    def quality(self, model: nn.Module, label: str) -> Measurement:
        analysis = self.analysis
        if not isinstance(model, QuantizedNetwork):
            model = clone(model)
            prefer_channels_last(model, analysis.signature.example)
        return analysis.task.measure(
            model, self.test.own_share(), analysis.model, f"testing {label}"
        )


def typical_signature(sample: Sequence[Batch]) -> Signature:
    """To time with. The longest of many texts would take several times as long as most do."""
    return replace(
        Signature.of(sample), example=Signature.of([with_typical_samples(sample)]).example
    )


def stage_of(quality: Measurement, costs: Profile, channels: int) -> Stage:
    return Stage(
        accuracy=quality.value,
        loss=quality.loss if math.isfinite(quality.loss) else None,
        channels=channels,
        params=costs.params,
        macs=costs.macs,
        bytes=costs.bytes,
        energy_pj=costs.energy_pj,
        gpu_ms=costs.gpu_ms,
        others=dict(quality.others),
    )
