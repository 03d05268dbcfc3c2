"""From scores and a budget to a `Choice`, for budgets that a threshold cannot serve."""

import math
import statistics
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import combinations
from operator import itemgetter

import torch
from torch import Tensor, nn

from graphs.channels.coupling import Coupling
from graphs.runtime.kit import time_interleaved
from graphs.runtime.latency import LatencyTable, measure_table
from graphs.runtime.probes import natural_step
from graphs.runtime.timing import Bench
from mlbase.errors import InputError
from mlbase.modules import fastest_copy
from pruning.core.budget import Budget, UnreachableBudget, meet
from pruning.core.costs import Cost
from pruning.core.edits import priced
from pruning.core.methods import CHANNELS
from pruning.methods.channels.analysis import Analysis
from pruning.methods.channels.edits import RemoveBranch
from pruning.recovery.refitting import expect_refit
from pruning.search.choice import Choice, check_scores, choose, cut_to_limit, unreachable
from pruning.search.cutting import prune_by
from pruning.search.measured import latency_cost
from pruning.search.scores import floored, worth_per_price
from pruning.search.shaping import WidthStep, round_widths, shape_to_limit
from pruning.search.sharing import Curve, Depths, Sharing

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
    """One network's scores (S,), which weighed each set against `Analysis.price`. Trials that
    divide a budget between methods may take about so many `seconds`."""

    analysis: Analysis
    scores: Tensor
    shape: WidthRules = WidthRules()
    seconds: float = math.inf
    _sharings: dict[str, Sharing] = field(default_factory=dict)

    def choose(self, budget: Budget, coupling: Coupling) -> Choice:
        cost = self.analysis.cost(budget.kind)
        if (self.shape.align or 1) == 1 and not self.analysis.methods:
            kept = choose(self.scores, coupling, cost, budget)
            if budget.kind == "prune" and not self.shape.align:
                kept = round_widths(coupling, self.scores, kept, self.shape.step(budget))
            return Choice(kept)
        limit = budget.limit(cost.total)
        choice, left = self._shared(budget, coupling, cost, limit + 1e-3)
        if round(left) > limit:
            raise self.unreachable(budget, left / cost.total)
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
            cost = latency_cost(table, analysis.program, analysis.coupling)
            choice = self.within(budget, cost, None, margin=_TABLE_MARGIN)
            return replace(choice, basis=f"predicted for {table.machine} at batch {table.batch}")
        original = bench.stopwatch(analysis.model, analysis.signature)

        def timed(model: nn.Module) -> float:
            """The search keeps the largest network that passes, which favours a lucky timing. So
            one that passes is timed again, and the worst ratio counts."""
            stopwatches, worst = [original, bench.stopwatch(model, analysis.signature)], 0.0
            for _ in range(_TIMINGS):
                before, after = time_interleaved(stopwatches)
                if (worst := max(worst, after.median / before.median)) > budget.value:
                    break
            return worst

        if bench.generating:
            # One token's time goes into reading the weights, and each weight is one MAC.
            choice = self.within(budget, analysis.cost("macs"), timed, margin=_TIMING_MARGIN)
            return replace(choice, basis=f"measured for one token in {bench}")
        table, integer = measure_table(analysis.program, bench, original), None
        if rounded and bench.runtime == "onnxruntime":
            integer = measure_table(analysis.program, bench, original, integer=True)
        cost = latency_cost(table, analysis.program, analysis.coupling, integer)
        choice = self.within(budget, cost, timed, margin=_TIMING_MARGIN)
        return replace(choice, basis=f"measured in {bench}")

    def within(
        self,
        budget: Budget,
        cost: Cost,
        measure: Callable[[nn.Module], float] | None,
        *,
        margin: float = 1.0,
        start: float = 1.0,
        refits: bool = False,
    ) -> Choice:
        """The largest network whose `measure`, a fraction of the original's cost, is in budget.

        The `cost` is a model of that, and `start` is the fraction with nothing cut.
        """
        analysis, unit = self.analysis, start / cost.full
        if start <= budget.value:
            return Choice(torch.ones(analysis.coupling.count, dtype=torch.bool), achieved=start)
        checked: dict[float, Choice] = {}

        def shaped(aim: float, coupling: Coupling) -> Choice:
            choice, left = self._shared(budget, coupling, cost, aim / unit)
            return replace(choice, achieved=left * unit)

        def plan(aim: float) -> tuple[float, float]:
            return aim, shaped(aim, analysis.coupling).achieved or 0

        def measured(aim: float) -> float:
            choose = partial(shaped, aim)
            model, cut = prune_by(analysis, choose, budget, refits=refits, quick=not refits)
            checked[aim] = cut.choice
            return measure(model) if measure else cut.choice.achieved or 0

        aim, achieved = meet(budget.value, plan, measured, margin=margin, fills=bool(measure))
        if achieved > budget.value:
            raise self.unreachable(budget, achieved)
        return replace(checked[aim], achieved=achieved)

    def least(self, budget: Budget) -> float:
        """About the smallest fraction of a counted cost that any mixture of the methods leaves."""
        analysis, whole = self.analysis, self.analysis.cost(budget.kind)

        def left(names: Collection[str]) -> float:
            cost = whole
            for method in (x for name, x in analysis.methods.items() if name in names):
                cost = method.left(cost, method.cheapest(cost))
            kept = cut_to_limit(self.scores, analysis.coupling, cost, 0)
            return cost(kept if analysis.removes_channels else cost.kept) / whole.total

        return min(map(left, _mixtures(analysis.methods)))

    def _shared(
        self, budget: Budget, coupling: Coupling, cost: Cost, limit: float
    ) -> tuple[Choice, float]:
        """The choice and its cost, which is above the limit only if nothing more can go."""
        analysis, depths = self.analysis, dict[str, float]()

        def trial(depths: Depths) -> tuple[float, float]:
            aim = cost.full * math.exp(-sum(depths.values()))
            choose = partial(self._composed, budget, cost, aim, depths)
            model = prune_by(analysis, lambda x: choose(x)[0], budget, quick=True)[0]
            model = fastest_copy(model, analysis.signature.example)
            distance = analysis.judge.distance(model, of_answers=True)
            return math.log(cost.full / choose(coupling)[1]), distance

        if analysis.methods and limit < cost.full:
            if budget.kind not in self._sharings:
                expect_refit(analysis.calibration, analysis.layers)
                self._sharings[budget.kind] = Sharing(self._curves(budget, cost), self.seconds)
            depths = dict(self._sharings[budget.kind].divide(math.log(cost.full / limit), trial))
        best = self._composed(budget, cost, limit, depths or {CHANNELS: 1}, coupling)
        if not analysis.methods:
            return best
        # A method may have less to give once the others have had their share.
        for names in _mixtures(analysis.methods):
            if best[1] <= limit:
                break
            curves = self._sharings[budget.kind].curves
            deepest = {x: curves[x].deepest for x in (*names, CHANNELS) if x in curves}
            other = self._composed(budget, cost, limit, deepest, coupling)
            best = min(best, other, key=itemgetter(1))
        return best

    def _curves(self, budget: Budget, cost: Cost) -> dict[str, Curve]:
        """Of the methods that can lower this cost."""

        def depth(left: float) -> float:
            return math.log(cost.full / max(left, 1e-6 * cost.full))

        curves = {
            name: Curve(depth(x.left(cost, x.cheapest(cost)).full), [*map(depth, x.steps(cost))])
            for name, x in self.analysis.methods.items()
        }
        if self.analysis.removes_channels:
            least = self._channels(budget, self.analysis.coupling, cost, 0, ())[1]
            curves[CHANNELS] = Curve(depth(least))
        return {name: curve for name, curve in curves.items() if curve.deepest > 1e-3}

    def _composed(
        self, budget: Budget, cost: Cost, limit: float, depths: Depths, coupling: Coupling
    ) -> tuple[Choice, float]:
        """Each method in turn takes its share of the depth that is left. Channels come last, since
        they move in the finest steps."""
        plans, needed, rest = {}, set[str](), sum(depths.values())
        for name, method in self.analysis.methods.items():
            if depth := depths.get(name):
                aim, rest = cost.full * (limit / cost.full) ** (depth / rest), rest - depth
                if plan := method.plan(cost, max(aim, limit) * (1 + 1e-9)):
                    plans[name], cost = plan, priced(cost, edits := method.edits(plan, {}))
                    needed.update(*(edit.needs for edit in edits))
        if CHANNELS not in depths or not self.analysis.removes_channels:
            return Choice(cost.kept, plans=plans), cost.full
        choice, left = self._channels(budget, coupling, cost, limit, needed)
        return replace(choice, plans=plans), left

    def _channels(
        self, budget: Budget, coupling: Coupling, cost: Cost, limit: float, needed: Collection[str]
    ) -> tuple[Choice, float]:
        check_scores(self.scores, coupling)
        if (self.shape.align or 1) == 1 and not budget.is_measured:
            return Choice(kept := cut_to_limit(self.scores, coupling, cost, limit)), cost(kept)
        worth, step = worth_per_price(self.scores), self.shape.step(budget)
        # Under a share of the channels, every set counts as one.
        if budget.kind != "prune":
            worth = worth * floored(self.analysis.price(budget.kind))
        branches = {
            x: y for x, y in self._branch_worth(worth).items() if x.names.isdisjoint(needed)
        }
        return shape_to_limit(coupling, worth, branches, cost.terms, limit, step)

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

    def unreachable(self, budget: Budget, least: float) -> UnreachableBudget:
        if self.analysis.methods:
            names = [*[CHANNELS] * self.analysis.removes_channels, *self.analysis.methods]
            return unreachable(self.analysis.coupling, budget, least, f"by {' and '.join(names)}")
        rule = f"at multiples of {self.shape.align} channels" if self.shape.align else ""
        if budget.kind == "latency" and not rule:
            rule = "at widths that run well"
        return unreachable(self.analysis.coupling, budget, least, rule)


def _mixtures(names: Collection[str]) -> Iterator[tuple[str, ...]]:
    """The largest first. Fewer may go deeper: a layer's factors keep their rank, however few
    channels it has left."""
    return (x for count in range(len(names), -1, -1) for x in combinations(names, count))
