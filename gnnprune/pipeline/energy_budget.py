"""Choosing channels and bits together, for one budget of energy.

The more is cut, the more bits the rest can have. Each candidate is the cut that would just meet
the budget at some mean width. The integer program then spends that energy on bits, and the
candidates are compared by their loss on calibration samples that none of them was fitted to.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from torch import nn

from energy.counts import Counts, Widths, count_operations, metering_batch
from energy.hardware import BitAwareModel, HardwareModel
from gnnprune.pipeline.quantize_stage import QuantizeStage
from gnnprune.pipeline.sample import Sample
from gnnprune.results.profiling import count_costs
from gnnprune.settings.quantization import QuantizationSettings
from mlbase.batches import Batch
from mlbase.progress import track
from pruning.core.budget import Budget, UnreachableBudget
from pruning.recovery.trials import Trials
from pruning.search.choice import Choice
from pruning.search.cutting import prune_by
from pruning.search.measured import energy_cost
from pruning.search.planning import Planner
from quant.bits.energy_limit import EnergyLimit
from quant.network.grids import ACTIVATION_BITS
from quant.network.module import QuantizedNetwork
from quant.planning import BitPlanner

_MEAN_BITS = (3, 4, 6)
_SAMPLES, _SENSITIVITY_SAMPLES = 256, 96
# Refit and retraining move the zeros that some hardware models skip.
_DRIFT_MARGIN = 0.96


@dataclass(frozen=True, eq=False)
class EnergySearch:
    """With no precisions to follow, the float network must meet the budget by itself."""

    planner: Planner
    budget: Budget
    hardware: HardwareModel
    quantization: QuantizationSettings

    def choose(self) -> Choice:
        choice = self._with_bits() if self.quantization.precisions else self._cut_for(None)
        # With bits still to choose, the energy is known only after quantization.
        achieved = None if self.quantization.precisions else choice.achieved
        return replace(
            choice,
            achieved=achieved,
            basis=f"estimated by the {self.hardware.name} model",
        )

    def check_reachable(self) -> None:
        self._cut_for(min(self.quantization.precisions, default=None), corrected=False)

    def _with_bits(self) -> Choice:
        low, high = min(self.quantization.precisions), max(self.quantization.precisions)
        # A little above the lowest precision, the few most sensitive layers can leave it.
        between = (bits for bits in (low + 0.25, *_MEAN_BITS) if low < bits < high)
        widths = sorted({low, high, *between})
        # Widths that need no cut at all are one candidate, the last of them.
        uncut = [b for b in widths if self._uncut(b) <= self.budget.value]
        first, *others = widths[max(0, len(uncut) - 1) :]
        best = self._cut_for(first)
        least = self._loss(best) if others else math.inf
        for bits in track(others, "trading channels for bits"):
            try:
                choice = self._cut_for(bits)
            except UnreachableBudget:
                break  # Wider weights would need a deeper cut still.
            if (loss := self._loss(choice)) >= least:
                break
            best, least = choice, loss
        return best

    def _cut_for(self, bits: float | None, *, corrected: bool = True) -> Choice:
        analysis = self.planner.analysis
        widths = Widths(default=ACTIVATION_BITS) if bits else None
        counts = count_operations(analysis.program, metering_batch(analysis.sample), widths)
        if bits:
            counts = Counts(
                tuple(x.at_bits(bits) if x.macs and x.weights else x for x in counts.layers), ()
            )

        def measure(model: nn.Module) -> float:
            if bits:
                return self._by_bits(model)(bits)
            return self._energy(model) / self._original_pj

        sees_zeros = type(self.hardware) is not BitAwareModel
        return self.planner.within(
            self.budget,
            energy_cost(counts, self.hardware, analysis.program, analysis.coupling),
            measure if corrected else None,
            margin=_DRIFT_MARGIN if sees_zeros else 1.0,
            start=self._uncut(bits) if bits else 1.0,
            refits=sees_zeros,
        )

    def _loss(self, choice: Choice) -> float:
        analysis = replace(self.planner.analysis, calibration=self._trials.fitted)
        vars(analysis)["removals"] = self.planner.analysis.removals
        stage = self._stage(prune_by(analysis, lambda _: choice, self.budget)[0], analysis.sample)
        stage.planner.sensitivity_samples = _SENSITIVITY_SAMPLES
        network = stage.planner.build(stage.best_policy())[0]
        # With no bits at all, it is the float module.
        program = (
            network.program if isinstance(network, QuantizedNetwork) else stage.planner.program
        )
        return self._trials.evaluator.distance(program)

    @cached_property
    def _trials(self) -> Trials:
        return self.planner.analysis.trials(_SAMPLES)

    @cached_property
    def _original_pj(self) -> float:
        return self._energy(self.planner.analysis.model)

    @cached_property
    def _uncut(self) -> Callable[[float], float]:
        return self._by_bits(self.planner.analysis.model)

    def _by_bits(self, model: nn.Module) -> Callable[[float], float]:
        """From a mean width of the weights, which may lie between two precisions, to the fraction
        of the original's energy."""
        problem = self._stage(model, [metering_batch(self.planner.analysis.sample)]).planner.sizes

        def fraction(bits: float) -> float:
            sizes = (
                np.interp(bits, sorted(own), [own[precision].size for precision in sorted(own)])
                for own in problem.options.values()
            )
            return float(problem.fixed_size + sum(sizes)) / problem.float_size

        return fraction

    def _stage(self, model: nn.Module, batches: Sequence[Batch]) -> QuantizeStage[BitPlanner]:
        analysis, limit = (
            self.planner.analysis,
            EnergyLimit(self.hardware, self._original_pj, self.budget.value),
        )
        sample = Sample(list(batches), analysis.task, analysis.seed)
        return QuantizeStage.start(model, sample, self.quantization, energy=limit)

    def _energy(self, model: nn.Module) -> float:
        return count_costs(model, self.planner.analysis.whole_sample, self.hardware).energy_pj
