"""From a network to its cuts. One analysis, and one set of scores, serve any number of budgets."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from energy.hardware import HardwareModel
from energy.hardware_files import find_hardware
from gnnprune.pipeline.energy_budget import EnergySearch
from gnnprune.pipeline.sample import Sample
from gnnprune.pipeline.scoring import NamedScorer, find_scorer
from gnnprune.portable.planner import PortablePlanner
from gnnprune.results.networks import Pruned
from gnnprune.results.profiling import count_costs
from gnnprune.results.saved import Origin
from gnnprune.settings.evaluation import ALL_METHODS, method_names
from gnnprune.settings.quantization import QuantizationSettings
from graphs.channels.coupling import Coupling
from graphs.ir.padding import is_token_matrix
from graphs.runtime.latency import LatencyTable
from graphs.runtime.timing import Bench
from mlbase.devices import seeded
from mlbase.errors import InputError
from mlbase.ranks import adopt_leaders_tensors, agreed
from mlbase.tasks.user_loss import Loss
from pruning.core.budget import KINDS, Budget, UnreachableBudget, meet
from pruning.core.costs import is_mostly
from pruning.core.methods import CHANNELS
from pruning.methods.catalog import find_methods
from pruning.methods.channels.analysis import Analysis, analyse
from pruning.methods.channels.protection import LayerRatios
from pruning.methods.factors.method import Factoring
from pruning.search.choice import Choice
from pruning.search.cutting import prune_by
from pruning.search.planning import Planner, WidthRules
from quant.bits.energy_limit import EnergyLimit

# The two counts treat a few small products differently.
_SLACK = 1.002
# Several methods take several trials, which on a large network have to share this much work.
_SHARED_MACS = 6e13
# Of a search's time, for those trials. More would take the time of a full cut.
_DIVIDING_SHARE = 0.1


@dataclass(frozen=True)
class CutRules:
    """What every cut keeps to. A `portable` one is one that a `transformers` config can state.

    A cut uses all those `methods` that apply. Each that was `named` has to. A search has so many
    `seconds` for all its cuts.
    """

    scorer: NamedScorer = field(default_factory=lambda: find_scorer("measured"))
    widths: WidthRules = field(default_factory=WidthRules)
    keep: Sequence[str] = ()
    max_layer_ratio: LayerRatios = None
    loss: Loss | None = None
    refits: bool = True
    portable: bool = False
    methods: tuple[str, ...] = (CHANNELS,)
    named: bool = True
    seconds: float = math.inf

    def using(
        self, methods: str | Sequence[str], kind: str, table: LatencyTable | None = None
    ) -> "CutRules":
        """With the user's `methods`, for this kind of budget."""
        names, named = method_names(methods), ALL_METHODS not in (methods, *methods)
        limits = {
            "stock code opens a portable cut, and knows only channels": self.portable,
            "a ratio counts channels": kind == "prune",
            "a latency table has only the times of cut layers": table is not None,
        }
        if (reason := next(filter(limits.get, limits), None)) and names != (CHANNELS,):
            if named:
                other = next(name for name in names if name != CHANNELS)
                raise InputError(f"The method '{other}' cannot apply: {reason}.")
            names = (CHANNELS,)
        return replace(self, methods=names, named=named)

    def analyse(self, model: nn.Module, sample: Sample) -> Analysis:
        limits: dict[str, Any] = {"keep": self.keep, "max_layer_ratio": self.max_layer_ratio}
        limits |= {"seconds": self.seconds}
        limits |= {"most_macs": _SHARED_MACS} if self.methods != (CHANNELS,) else {}
        found = analyse(
            model, sample.batches, loss=self.loss, seed=sample.seed, task=sample.task, **limits
        )
        names, is_search = self.methods, self.seconds < math.inf and not self.named
        if is_search and found.coupling.count and is_mostly(found.program, is_token_matrix):
            # A transformer's factors lose to its channels, and finding that out costs minutes.
            names = tuple(name for name in names if name != Factoring.name)
        with seeded(sample.seed):
            methods, reasons = find_methods(found.subject, names)
        if self.named and reasons:
            name, reason = next(iter(reasons.items()))
            raise InputError(
                f"The method '{name}' cannot apply to {type(model).__name__}: {reason}."
            )
        removes = CHANNELS in self.methods and bool(found.coupling.count or not methods)
        quick = {name: x for name, x in methods.items() if not x.needs_statistics}
        if is_search and found.is_rushed and quick:
            slow = [CHANNELS, *(name for name in methods if name not in quick)]
            reasons |= dict.fromkeys(slow, "its statistics would take too much of the time limit")
            methods, removes = quick, False
        return replace(
            found,
            refits=self.refits,
            methods=methods,
            removes_channels=removes,
            passed_over=reasons,
        )


@dataclass(frozen=True)
class Deployment:
    """Where the result will run. A `table` stands for another machine, in `bench`'s place."""

    bench: Bench = field(default_factory=Bench)
    table: LatencyTable | None = None
    hardware: HardwareModel = field(default_factory=lambda: find_hardware(None))
    quantization: QuantizationSettings = field(default_factory=QuantizationSettings)


@dataclass(frozen=True)
class PruneStage:
    analysis: Analysis
    rules: CutRules
    deployment: Deployment
    origin: Origin = field(default_factory=Origin)
    _planners: dict[str, Planner] = field(default_factory=dict, init=False)

    def check(self, budget: Budget) -> None:
        """Before any scoring: raise `UnreachableBudget` if even the cheapest sets cost too much."""
        if self.rules.portable:
            self._portable.check(budget)
            return
        cheapest = -self.analysis.cost(budget.kind).per_set.log1p()
        planner = Planner(self.analysis, cheapest, self.rules.widths)
        if self.analysis.methods:
            # Under a measured budget, only the cut itself shows it.
            if not budget.is_measured and (least := planner.least(budget)) > budget.value:
                raise planner.unreachable(budget, least)
        elif budget.kind == "energy":
            self._energy_search(planner, budget).check_reachable()
        elif budget.kind != "latency" or self.deployment.table:
            # Without a table, only a clock could show it.
            self._choose(planner, budget, self.analysis.coupling)

    def planner(self, budget: Budget) -> Planner:
        """Budgets that price the sets alike share their scores."""
        analysis, price = self.analysis, KINDS[budget.kind].priced_by
        if price not in self._planners:
            scores = torch.zeros(analysis.coupling.count)
            if analysis.removes_channels:
                scores = agreed(lambda: self.rules.scorer(analysis, analysis.price(price)))
            seconds = _DIVIDING_SHARE * self.rules.seconds
            self._planners[price] = Planner(analysis, scores, self.rules.widths, seconds)
        return self._planners[price]

    def is_costly(self, budget: Budget) -> bool:
        """Whether choosing takes measurements, so that it is done once, and by one rank."""
        return budget.is_measured or self.rules.portable or bool(self.analysis.methods)

    def run(self, budget: Budget, checkpoint: Path | None = None) -> Pruned:
        result = self._chosen_cut(budget, checkpoint)
        return self._recounted(result, budget) if budget.kind == "macs" else result

    def _chosen_cut(self, budget: Budget, checkpoint: Path | None = None) -> Pruned:
        return self.cut(budget, self.choice(budget, checkpoint) if self.is_costly(budget) else None)

    def _recounted(self, first: Pruned, budget: Budget) -> Pruned:
        """A count of the real module has the last word: the capture may lack some of the network,
        and a cut may send rows to other experts. While it is over, the cut is deepened."""
        analysis, before = self.analysis, agreed(lambda: self.analysis.real_macs_before)
        if not before > 0:
            return first

        def plan(aim: float) -> tuple[Pruned, float]:
            result = first
            if aim < budget.value:
                # A plan that was tried already ends the attempts.
                with suppress(UnreachableBudget):
                    result = self._chosen_cut(replace(budget, value=aim))
            return result, 1 - sum(x.macs for x in result.cut.savings) / result.cut.macs[0]

        def count(result: Pruned) -> float:
            return agreed(lambda: analysis.real_macs(result.model)) / before

        is_exact = analysis.does_fixed_work and not first.cut.choice.plans
        limit = budget.value * (_SLACK if is_exact else 1)
        result, kept = meet(limit, plan, count, fills=False)
        if kept > limit:
            raise UnreachableBudget(
                f"The budget of {budget} cannot be met: counted as the network runs, the deepest "
                f"cut that was tried keeps {kept:.4g}. {analysis.program.why_parts}".strip()
            )
        macs = (
            result.cut.macs if analysis.does_fixed_work else (round(before), round(kept * before))
        )
        return replace(result, cut=replace(result.cut, budget=budget, macs=macs))

    def choice(self, budget: Budget, checkpoint: Path | None = None) -> Choice:
        """A resumed run must go on with the widths that it had, whatever a new measurement says."""
        planner = self.planner(budget)

        def remembered() -> Choice:
            if checkpoint and checkpoint.exists():
                return Choice.read(checkpoint)
            choice = self._choose(planner, budget, self.analysis.coupling)
            if self.analysis.methods and not budget.is_measured:
                # Widths that break the module show only in a cut, and are then chosen again.
                choose = partial(self._choose, planner, budget)
                choice = prune_by(self.analysis, choose, budget, refits=False, quick=True)[1].choice
            if checkpoint:
                choice.write(checkpoint)
            return choice

        return agreed(remembered)

    def cut(
        self,
        budget: Budget,
        choice: Choice | None = None,
        *,
        refit: bool = True,
        quick: bool = False,
    ) -> Pruned:
        """Every rank then has the weights of rank 0."""
        portable, analysis = self._portable if self.rules.portable else None, self._analysis
        model, cut = prune_by(
            analysis,
            lambda coupling: choice or self._choose(self.planner(budget), budget, coupling),
            budget,
            refits=refit,
            quick=quick,
        )
        cut, config_changes = replace(cut, scorer=self.rules.scorer.name), None
        if portable:
            model, cut, config_changes = portable.as_stock(model, cut)
        adopt_leaders_tensors(model)
        precisions, energy = self.deployment.quantization.precisions, None
        if budget.kind == "energy":
            original = count_costs(analysis.model, analysis.whole_sample, self.deployment.hardware)
            energy = EnergyLimit(self.deployment.hardware, original.energy_pj, budget.value)
        return Pruned(
            model,
            analysis.signature,
            self.origin,
            cut,
            analysis.model,
            analysis.program.parts,
            precisions=precisions if budget.is_measured else (),
            energy=energy if precisions else None,
            task=analysis.task,
            float_energy=None if precisions else energy,
            config_changes=config_changes,
            fitted=analysis.fitted,
        )

    @cached_property
    def _portable(self) -> PortablePlanner:
        return PortablePlanner.of(self.analysis, self.rules.widths)

    @property
    def _analysis(self) -> Analysis:
        return self._portable.analysis if self.rules.portable else self.analysis

    def _choose(self, planner: Planner, budget: Budget, coupling: Coupling) -> Choice:
        if self.rules.portable:
            return self._portable.choose(budget, planner.scores, coupling)
        if budget.kind == "energy":
            return self._energy_search(planner, budget).choose()
        if budget.kind == "latency":
            bench, rounded = self.deployment.bench, bool(self.deployment.quantization.precisions)
            return planner.for_latency(budget, bench, self.deployment.table, rounded=rounded)
        return planner.choose(budget, coupling)

    def _energy_search(self, planner: Planner, budget: Budget) -> EnergySearch:
        return EnergySearch(planner, budget, self.deployment.hardware, self.deployment.quantization)
