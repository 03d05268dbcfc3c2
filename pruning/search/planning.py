"""From scores and a budget to a `Choice`, for budgets that a threshold cannot serve."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from graphs.channels.coupling import Coupling
from graphs.runtime.kit import time_interleaved
from graphs.runtime.latency import LatencyTable, measure_table
from graphs.runtime.timing import Bench
from mlbase.errors import InputError
from mlbase.progress import track
from pruning.core.budget import Budget, Term, UnreachableBudget
from pruning.core.scores import worth_per_price
from pruning.methods.channels.analysis import Analysis
from pruning.methods.channels.branches import Removal
from pruning.methods.channels.cutting import PruningReport, prune_by
from pruning.search.choice import Choice, check_scores, choose, unreachable
from pruning.search.measured import latency_terms
from pruning.search.shaping import round_widths, shape_to_limit

_ATTEMPTS = 8
_CLOSE_ENOUGH = 0.96
# Another timer, on another day, should still find the budget met.
_TIMING_MARGIN, _TIMINGS = 0.97, 4
# A table's prediction cannot be corrected by timing the result.
_TABLE_MARGIN = 0.93


@dataclass(frozen=True)
class WidthRules:
    """Widths that are cut become multiples of `align`, or else of the budget's own step. Whole
    residual branches may go under `align`, and under a budget of time or energy, unless told to
    `keep_branches`."""

    align: int | None = None
    keep_branches: bool = False

    def __post_init__(self) -> None:
        if self.align is not None and (not isinstance(self.align, int) or self.align < 1):
            raise InputError(f"align is a whole number of channels, 1 or more, not {self.align!r}.")


@dataclass(frozen=True, eq=False)
class Planner:
    """One network's scores (S,), which weighed each set against `Analysis.price`."""

    analysis: Analysis
    scores: Tensor
    shape: WidthRules = WidthRules()

    def prune(self, budget: Budget, *, refit: bool = True) -> tuple[nn.Module, PruningReport]:
        """To a budget of channels, MACs or parameters."""
        return prune_by(self.analysis, lambda c: self.choose(budget, c), budget, refit=refit)

    def choose(self, budget: Budget, coupling: Coupling) -> Choice:
        cost = self.analysis.cost(budget.kind)
        if (self.shape.align or 1) == 1:
            kept = choose(self.scores, coupling, cost, budget)
            if budget.rounds and not self.shape.align:
                kept = round_widths(coupling, self.scores, kept, budget.step)
            return Choice(kept)
        limit = budget.limit(cost.total)
        choice, left = self._shaped(budget, coupling, cost.terms, limit + 1e-3)
        if round(left) > limit:
            raise self._unreachable(budget, left / cost.total)
        return choice

    def for_latency(
        self,
        budget: Budget,
        bench: Bench,
        table: LatencyTable | None = None,
        *,
        rounded: bool = False,
    ) -> Choice:
        """Times the real result on `bench`, unless a `table` from another machine stands for it.
        If it will be `rounded` to 8 bits, the widths follow its layers' times in those too."""
        analysis = self.analysis
        if table:
            table.check_covers(analysis.program)
            terms = latency_terms(table, analysis.program, analysis.coupling)
            choice = self.meet(budget, terms, None, margin=_TABLE_MARGIN)
            return replace(choice, basis=f"predicted for {table.machine} at batch {table.batch}")
        original = bench.stopwatch(analysis.model, analysis.signature)
        table = measure_table(analysis.program, bench, original)

        def timed(model: nn.Module) -> float:
            """The search keeps the largest network that passes, which favours a lucky timing. So
            one that passes is timed again, and the worst ratio counts."""
            stopwatches, worst = [original, bench.stopwatch(model, analysis.signature)], 0.0
            for _ in range(_TIMINGS):
                before, after = time_interleaved(stopwatches)
                if (worst := max(worst, after.median / before.median)) > budget.value:
                    break
            return worst

        integer = None
        if rounded and bench.runtime == "onnxruntime":
            integer = measure_table(analysis.program, bench, original, integer=True)
        terms = latency_terms(table, analysis.program, analysis.coupling, integer)
        choice = self.meet(budget, terms, timed, margin=_TIMING_MARGIN)
        return replace(choice, basis=f"measured in {bench}")

    def meet(
        self,
        budget: Budget,
        terms: Sequence[Term],
        measure: Callable[[nn.Module], float] | None,
        *,
        margin: float = 1.0,
        start: float = 1.0,
        refit: bool = False,
    ) -> Choice:
        """The largest network whose `measure`, a fraction of the original's cost, is in budget.

        `terms` model that cost, and `start` is the fraction with nothing cut. The aim moves by
        what each measurement shows of the model's error.
        """
        analysis, goal = self.analysis, budget.value * margin
        if start <= budget.value:
            return Choice(torch.ones(analysis.coupling.count, dtype=torch.bool), achieved=start)
        unit = start / sum(term.full for term in terms)
        aim, tried = goal, dict[float, Choice]()

        def shaped(coupling: Coupling) -> Choice:
            choice, left = self._shaped(budget, coupling, terms, aim / unit)
            return replace(choice, achieved=left * unit)

        for _ in track(range(_ATTEMPTS if measure else 1), f"meeting the {budget.kind} budget"):
            predicted = shaped(analysis.coupling).achieved or 0
            larger = min((other for other in tried if other > predicted), default=None)
            if predicted in tried and larger:
                # Widths move in steps, so an aim can land on a network that was measured already.
                aim = larger * (1 - 1e-6)
                predicted = shaped(analysis.coupling).achieved or 0
            if predicted in tried:
                break
            model, cut = prune_by(analysis, shaped, budget, refit=refit)
            predicted = cut.choice.achieved or 0
            actual = measure(model) if measure else predicted
            tried[predicted] = replace(cut.choice, achieved=actual)
            if _CLOSE_ENOUGH * goal <= actual <= goal:
                break
            aim = _next_aim({p: choice.achieved or 0 for p, choice in tried.items()}, goal)

        for bound in (goal, budget.value):
            if met := [p for p, choice in tried.items() if (choice.achieved or 0) <= bound]:
                return tried[max(met)]
        raise self._unreachable(budget, min(choice.achieved or 0 for choice in tried.values()))

    def _shaped(
        self, budget: Budget, coupling: Coupling, terms: Sequence[Term], limit: float
    ) -> tuple[Choice, float]:
        check_scores(self.scores, coupling)
        worth = budget.worth(worth_per_price(self.scores), self.analysis)
        align = self.shape.align
        step = (lambda *_: align) if align else budget.step
        return shape_to_limit(coupling, worth, self._branch_worth(worth), terms, limit, step)

    def _branch_worth(self, worth: Tensor) -> dict[Removal, float]:
        """Each branch's measured loss, on the scale that the worth of the channels inside gives."""
        if self.shape.keep_branches:
            return {}
        losses = self.analysis.branch_losses
        ratios = [
            inside / losses[add] for add, inside in self._inside(worth).items() if losses[add] > 0
        ]
        scale = (
            statistics.median(ratios)
            if ratios
            else float(worth.sum()) / (sum(losses.values()) or 1)
        )
        return {x: scale * losses[add] for add, x in self.analysis.removals.items()}

    def _inside(self, worth: Tensor) -> dict[str, float]:
        """Removing any one layer's channels would silence the whole branch."""
        return {
            add: max(float(worth[sets].sum()) for sets in families)
            for add, families in self._families_inside.items()
            if families
        }

    @cached_property
    def _families_inside(self) -> dict[str, list[Tensor]]:
        families = self.analysis.coupling.families
        removals = self.analysis.removals.items()
        return {add: [sets for sets in families if x.interior[sets].all()] for add, x in removals}

    def _unreachable(self, budget: Budget, least: float) -> UnreachableBudget:
        rule = f"at multiples of {self.shape.align} channels" if self.shape.align else ""
        if budget.is_measured and budget.rounds and not rule:
            rule = "at widths that run well"
        return unreachable(self.analysis.coupling, budget, least, rule)


def _next_aim(measured: dict[float, float], goal: float) -> float:
    """From predicted costs and their measurements to the prediction that should meet the goal."""
    target = goal * (1 + _CLOSE_ENOUGH) / 2
    over = min(((p, m) for p, m in measured.items() if m > goal), default=None)
    below = [(p, m) for p, m in measured.items() if m <= goal and (not over or p < over[0])]
    under = max(below, default=None)
    if over and under:
        return under[0] + (over[0] - under[0]) * (target - under[1]) / (over[1] - under[1])
    predicted, actual = over or under or (goal, goal)
    # Time that no cut removes makes every plain correction fall short, so each is bolder.
    return predicted * math.pow(target / actual, len(measured))


def prune_to(
    analysis: Analysis, scores: Tensor, budget: Budget, *, refit: bool = True
) -> tuple[nn.Module, PruningReport]:
    """A smaller copy of the analysed module, at free widths."""
    return Planner(analysis, scores, WidthRules(1)).prune(budget, refit=refit)
