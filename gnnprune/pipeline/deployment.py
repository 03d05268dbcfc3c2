"""Where the result will run, and the measurements that a budget may ask for there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import nn

from energy.hardware import HardwareModel
from gnnprune.pipeline.quantize_stage import QuantizeStage
from gnnprune.results.profiling import count_costs
from gnnprune.settings.quantization import QuantizationSettings
from graphs.runtime.latency import LatencyTable
from graphs.runtime.timing import Bench
from mlbase.batches import Batch
from mlbase.tasks.task import Task
from quant.bits.energy_limit import EnergyLimit
from quant.network.grids import ACTIVATION_BITS

_TRIAL_SENSITIVITY_SAMPLES = 96


@dataclass(frozen=True)
class Deployment:
    """The `Instruments` of `pruning`, for a network that `quantization` will follow."""

    bench: Bench
    table: LatencyTable | None
    hardware: HardwareModel
    quantization: QuantizationSettings
    activation_bits = ACTIVATION_BITS

    @property
    def precisions(self) -> tuple[int, ...]:
        return self.quantization.precisions

    def energy_pj(self, model: nn.Module, sample: Sequence[Batch]) -> float:
        return count_costs(model, sample, self.hardware).energy_pj

    def energy_limit(self, original_pj: float, fraction: float) -> EnergyLimit:
        return EnergyLimit(self.hardware, original_pj, fraction)

    def energy_by_bits(
        self, model: nn.Module, sample: Sequence[Batch], task: Task, limit: EnergyLimit, seed: int
    ) -> Callable[[float], float]:
        """A mean width may lie between two precisions."""
        stage = QuantizeStage.start(
            model, sample, self.quantization, energy=limit, seed=seed, task=task
        )
        problem = stage.quantizing.sizes

        def fraction(bits: float) -> float:
            sizes = (
                np.interp(bits, sorted(own), [own[precision].size for precision in sorted(own)])
                for own in problem.options.values()
            )
            return float(problem.fixed_size + sum(sizes)) / problem.float_size

        return fraction

    def quantized(
        self, model: nn.Module, sample: Sequence[Batch], task: Task, limit: EnergyLimit, seed: int
    ) -> nn.Module:
        stage = QuantizeStage.start(
            model, sample, self.quantization, energy=limit, seed=seed, task=task
        )
        stage.quantizing.sensitivity_samples = _TRIAL_SENSITIVITY_SAMPLES
        return stage.quantizing.build(stage.best_policy())[0]
