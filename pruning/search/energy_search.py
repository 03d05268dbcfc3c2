"""Choosing channels and bits together, for one budget of energy.

The more is cut, the more bits the rest can have. Each candidate is the cut that would just meet
the budget at some mean width. The integer program then spends that energy on bits, and the
candidates are compared by their loss on calibration samples that none of them was fitted to.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import nn

from energy.counts import Counts, Widths, count_operations, metering_batch
from energy.hardware import BitAwareModel
from mlbase.data.sampling import both_ends
from mlbase.modules import feed_copy
from mlbase.progress import track
from pruning.core.budget import Budget, UnreachableBudget
from pruning.methods.channels.cutting import prune_by
from pruning.search.choice import Choice
from pruning.search.instruments import Instruments
from pruning.search.measured import energy_terms
from pruning.search.planning import Planner

_MEAN_BITS = (3, 4, 6)
_SAMPLES = 256
# Refit and retraining move the zeros that some hardware models skip.
_DRIFT_MARGIN = 0.96


@dataclass(frozen=True, eq=False)
class EnergySearch:
    """With no precisions to follow, the float network must meet the budget by itself."""

    planner: Planner
    budget: Budget
    instruments: Instruments
    refit: bool = True

    def choose(self) -> Choice:
        choice = self._with_bits() if self.instruments.precisions else self._cut_for(None)
        # With bits still to choose, the energy is known only after quantization.
        achieved = None if self.instruments.precisions else choice.achieved
        return replace(
            choice,
            achieved=achieved,
            basis=f"estimated by the {self.instruments.hardware.name} model",
        )

    def check_reachable(self) -> None:
        self._cut_for(min(self.instruments.precisions, default=None), corrected=False)

    def _with_bits(self) -> Choice:
        low, high = min(self.instruments.precisions), max(self.instruments.precisions)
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
        widths = Widths(default=self.instruments.activation_bits) if bits else None
        counts = count_operations(analysis.program, metering_batch(analysis.sample), widths)
        if bits:
            counts = Counts(
                tuple(x.at_bits(bits) if x.macs and x.weights else x for x in counts.layers), ()
            )

        def measure(model: nn.Module) -> float:
            if bits:
                return self._by_bits(model)(bits)
            return self._energy(model) / self._original_pj

        sees_zeros = type(self.instruments.hardware) is not BitAwareModel
        return self.planner.meet(
            self.budget,
            energy_terms(counts, self.instruments.hardware, analysis.program, analysis.coupling),
            measure if corrected else None,
            margin=_DRIFT_MARGIN if sees_zeros else 1.0,
            start=self._uncut(bits) if bits else 1.0,
            refit=self.refit and sees_zeros,
        )

    @torch.no_grad()
    def _loss(self, choice: Choice) -> float:
        analysis = self.planner.analysis
        fitted, judged = both_ends(analysis.sample, _SAMPLES)
        model, _ = prune_by(
            analysis, lambda _: choice, self.budget, refit=self.refit, sample=fitted
        )
        network = self.instruments.quantized(
            model, fitted, analysis.task, self._limit, analysis.seed
        )
        outputs, references = ([feed_copy(m, b) for b in judged] for m in (network, analysis.model))
        return analysis.task.mean_distance(outputs, references, judged)

    @cached_property
    def _original_pj(self) -> float:
        return self._energy(self.planner.analysis.model)

    @property
    def _limit(self) -> object:
        return self.instruments.energy_limit(self._original_pj, self.budget.value)

    @cached_property
    def _uncut(self) -> Callable[[float], float]:
        return self._by_bits(self.planner.analysis.model)

    def _by_bits(self, model: nn.Module) -> Callable[[float], float]:
        analysis = self.planner.analysis
        sample = [metering_batch(analysis.sample)]
        return self.instruments.energy_by_bits(
            model, sample, analysis.task, self._limit, analysis.seed
        )

    def _energy(self, model: nn.Module) -> float:
        return self.instruments.energy_pj(model, self.planner.analysis.whole_sample)
