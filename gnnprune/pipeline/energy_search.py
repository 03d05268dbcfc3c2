"""Choosing channels and bits together, for one budget of energy.

The more is cut, the more bits the rest can have. Each candidate is the cut that would just meet
the budget at some mean width. The integer program then spends that energy on bits, and the
candidates are compared by their loss on calibration samples that none of them was fitted to.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import nn

from energy import BitAwareModel, Counts, HardwareModel, Widths, count_operations, metering_batch
from gnnprune.pipeline.quantize_stage import QuantizeStage
from gnnprune.results.profiling import count_costs
from gnnprune.settings import QuantizationSettings
from pruning import Budget, Choice, Planner, UnreachableBudget, energy_terms, prune_by
from quant import ACTIVATION_BITS, EnergyLimit, Problem, judge
from trainloop import Batch, both_ends, feed_copy, track

_MEAN_BITS = (3, 4, 6)
_SAMPLES = 256
_SENSITIVITY_SAMPLES = 96
# Refit and retraining move the zeros that some hardware models skip.
_DRIFT_MARGIN = 0.96


@dataclass(frozen=True, eq=False)
class EnergySearch:
    """With no precisions in `settings`, the float network must meet the budget by itself."""

    planner: Planner
    budget: Budget
    hardware: HardwareModel
    settings: QuantizationSettings
    refit: bool = True

    @cached_property
    def limit(self) -> EnergyLimit:
        original = self._energy(self.planner.analysis.model)
        return EnergyLimit(self.hardware, original, self.budget.value)

    def choose(self) -> Choice:
        choice = self._with_bits() if self.settings.precisions else self._cut_for(None)
        # With bits still to choose, the energy is known only after quantization.
        achieved = None if self.settings.precisions else choice.achieved
        return replace(
            choice, achieved=achieved, basis=f"estimated by the {self.hardware.name} model"
        )

    def check_reachable(self) -> None:
        self._cut_for(min(self.settings.precisions, default=None), corrected=False)

    def _with_bits(self) -> Choice:
        low, high = min(self.settings.precisions), max(self.settings.precisions)
        # A little above the lowest precision, the few most sensitive layers can leave it.
        between = (bits for bits in (low + 0.25, *_MEAN_BITS) if low < bits < high)
        widths = sorted({low, high, *between})
        # Widths that need no cut at all are one candidate, the last of them.
        uncut = [b for b in widths if _fraction(self._uncut, b) <= self.budget.value]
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
                return _fraction(self._sizes(model), bits)
            return self._energy(model) / self.limit.original_pj

        sees_zeros = type(self.hardware) is not BitAwareModel
        return self.planner.meet(
            self.budget,
            energy_terms(counts, self.hardware, analysis.program, analysis.coupling),
            measure if corrected else None,
            margin=_DRIFT_MARGIN if sees_zeros else 1.0,
            start=_fraction(self._uncut, bits) if bits else 1.0,
            refit=self.refit and sees_zeros,
        )

    @torch.no_grad()
    def _loss(self, choice: Choice) -> float:
        analysis = self.planner.analysis
        fitted, judged = both_ends(analysis.sample, _SAMPLES)
        model, _ = prune_by(
            analysis, lambda _: choice, self.budget, refit=self.refit, sample=fitted
        )
        job = self._job(model, fitted)
        job.quantizing.sensitivity_samples = _SENSITIVITY_SAMPLES
        network, _ = job.quantizing.build(job.best_policy())
        outputs, references = ([feed_copy(m, b) for b in judged] for m in (network, analysis.model))
        return judge(outputs, references, judged).loss

    @cached_property
    def _uncut(self) -> Problem:
        return self._sizes(self.planner.analysis.model)

    def _sizes(self, model: nn.Module) -> Problem:
        return self._job(model, [metering_batch(self.planner.analysis.sample)]).quantizing.sizes

    def _job(self, model: nn.Module, sample: Sequence[Batch]) -> QuantizeStage:
        seed = self.planner.analysis.seed
        return QuantizeStage.start(model, sample, self.settings, energy=self.limit, seed=seed)

    def _energy(self, model: nn.Module) -> float:
        analysis = self.planner.analysis
        sample = [analysis.signature.example] if analysis.program.parts else analysis.sample
        return count_costs(model, sample, self.hardware).energy_pj


def _fraction(problem: Problem, bits: float) -> float:
    """Of the original's energy, at this mean width. It may lie between two precisions."""
    sizes = (
        np.interp(bits, sorted(own), [own[precision].size for precision in sorted(own)])
        for own in problem.options.values()
    )
    return float(problem.fixed_size + sum(sizes)) / problem.float_size
