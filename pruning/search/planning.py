"""From scores and a budget to a `Choice`, for budgets that a threshold cannot serve."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from graphs.channels.coupling import Coupling
from graphs.runtime.kit import time_interleaved
from graphs.runtime.latency import LatencyTable, measure_table
from graphs.runtime.probes import natural_step
from graphs.runtime.timing import Bench
from mlbase.errors import InputError
from pruning.core.budget import Budget, UnreachableBudget, meet
from pruning.core.costs import Term
from pruning.methods.channels.analysis import Analysis
from pruning.methods.channels.edits import RemoveBranch
from pruning.search.choice import Choice, check_scores, choose, unreachable
from pruning.search.cutting import prune_by
from pruning.search.measured import latency_terms
from pruning.search.scores import floored, worth_per_price
from pruning.search.shaping import WidthStep, round_widths, shape_to_limit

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

    def step(self, budget: Budget) -> WidthStep:
        def step(full: int, width: int) -> int:
            # A share of the channels takes finer steps as a layer narrows, so that one is near.
            natural = {"prune": natural_step(width), "latency": natural_step(full)}
            return self.align or natural.get(budget.kind, 1)

        return step


@dataclass(frozen=True, eq=False)
class Planner:
    """One network's scores (S,), which weighed each set against `Analysis.price`."""

    analysis: Analysis
    scores: Tensor
    shape: WidthRules = WidthRules()

    def choose(self, budget: Budget, coupling: Coupling) -> Choice:
        cost = self.analysis.cost(budget.kind)
        if (self.shape.align or 1) == 1:
            kept = choose(self.scores, coupling, cost, budget)
            if budget.kind == "prune" and not self.shape.align:
                kept = round_widths(coupling, self.scores, kept, self.shape.step(budget))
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
            choice = self.within(budget, terms, None, margin=_TABLE_MARGIN)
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
        choice = self.within(budget, terms, timed, margin=_TIMING_MARGIN)
        return replace(choice, basis=f"measured in {bench}")

    def within(
        self,
        budget: Budget,
        terms: Sequence[Term],
        measure: Callable[[nn.Module], float] | None,
        *,
        margin: float = 1.0,
        start: float = 1.0,
        refits: bool = False,
    ) -> Choice:
        """The largest network whose `measure`, a fraction of the original's cost, is in budget.

        `terms` model that cost, and `start` is the fraction with nothing cut.
        """
        analysis, unit = self.analysis, start / sum(term.full for term in terms)
        if start <= budget.value:
            return Choice(torch.ones(analysis.coupling.count, dtype=torch.bool), achieved=start)
        checked: dict[float, Choice] = {}

        def shaped(aim: float, coupling: Coupling) -> Choice:
            choice, left = self._shaped(budget, coupling, terms, aim / unit)
            return replace(choice, achieved=left * unit)

        def plan(aim: float) -> tuple[float, float]:
            return aim, shaped(aim, analysis.coupling).achieved or 0

        def cost(aim: float) -> float:
            model, cut = prune_by(analysis, partial(shaped, aim), budget, refits=refits)
            checked[aim] = cut.choice
            return measure(model) if measure else cut.choice.achieved or 0

        aim, achieved = meet(budget.value, plan, cost, margin=margin, fills=bool(measure))
        if achieved > budget.value:
            raise self._unreachable(budget, achieved)
        return replace(checked[aim], achieved=achieved)

    def _shaped(
        self, budget: Budget, coupling: Coupling, terms: Sequence[Term], limit: float
    ) -> tuple[Choice, float]:
        check_scores(self.scores, coupling)
        worth, step = worth_per_price(self.scores), self.shape.step(budget)
        # Under a share of the channels, every set counts as one.
        if budget.kind != "prune":
            worth = worth * floored(self.analysis.price(budget.kind))
        return shape_to_limit(coupling, worth, self._branch_worth(worth), terms, limit, step)

    def _branch_worth(self, worth: Tensor) -> dict[RemoveBranch, float]:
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
        if budget.kind == "latency" and not rule:
            rule = "at widths that run well"
        return unreachable(self.analysis.coupling, budget, least, rule)
