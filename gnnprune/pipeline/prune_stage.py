"""From a network to its cuts. One analysis, and one set of scores, serve any number of budgets."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from torch import Tensor, nn

from gnnprune.pipeline.deployment import Deployment
from gnnprune.pipeline.sample import Sample
from gnnprune.pipeline.scoring import Tried, after_trial, contenders, trial_depth
from gnnprune.portable.planner import PortablePlanner
from gnnprune.results.networks import Pruned
from gnnprune.results.saved import Origin
from graphs.channels.coupling import Coupling
from mlbase.ranks import adopt_leaders_tensors, agreed
from mlbase.tasks.metrics import Loss
from pruning.core.budget import Budget, UnreachableBudget
from pruning.methods.channels.analysis import Analysis, analyse
from pruning.methods.channels.cutting import prune_by
from pruning.methods.channels.protection import LayerRatios
from pruning.search.choice import Choice
from pruning.search.planning import Planner, WidthRules
from pruning.search.scorers import Scorer

_RECOUNTS = 6
# The two counts treat a few small products differently.
_SLACK = 1.002


def analyse_model(
    model: nn.Module,
    calibration: Sample,
    keep: Sequence[str] = (),
    max_layer_ratio: LayerRatios = None,
    loss: Loss | None = None,
) -> Analysis:
    return analyse(
        model,
        calibration.batches,
        keep=keep,
        max_layer_ratio=max_layer_ratio,
        loss=loss,
        seed=calibration.seed,
        task=calibration.task,
    )


@dataclass(frozen=True)
class PruneStage:
    """It refits its cuts unless the `analysis` says otherwise. A `portable` one makes only the cuts
    that a `transformers` config can state, and gives stock models."""

    analysis: Analysis
    scorer: Scorer
    rules: WidthRules
    deployment: Deployment
    origin: Origin = field(default_factory=Origin)
    portable: bool = False
    _scores: dict[str, dict[str, Tensor]] = field(default_factory=dict, init=False)
    _tried: dict[tuple[str, float | None], Tried] = field(default_factory=dict, init=False)

    def check(self, budget: Budget) -> None:
        """Before any scoring: raise `UnreachableBudget` if even the cheapest sets cost too much."""
        if self.portable:
            self._portable.check(budget)
            return
        cheapest = -self.analysis.cost(budget.kind).per_set.log1p()
        budget.check(Planner(self.analysis, cheapest, self.rules), self.deployment)

    def planner(self, budget: Budget) -> Planner:
        """Budgets that price the sets alike share their scores, and those near in depth a trial."""
        analysis, price, key = self.analysis, budget.priced_by, (budget.kind, trial_depth(budget))
        if price not in self._scores:
            self._scores[price] = agreed(
                lambda: contenders(self.scorer, analysis, analysis.price(budget.kind))
            )
        if key not in self._tried:
            self._tried[key] = agreed(lambda: after_trial(analysis, self._scores[price], budget))
        return Planner(analysis, self._tried[key].scores, self.rules)

    def run(self, budget: Budget, checkpoint: Path | None = None) -> Pruned:
        is_costly = budget.is_measured or self.portable
        result = self.cut(budget, self.choice(budget, checkpoint) if is_costly else None)
        return self._recounted(result, budget)

    def _recounted(self, result: Pruned, budget: Budget) -> Pruned:
        """A count of the real module has the last word. While it is over, the cut is deepened."""
        analysis, aim, step = self.analysis, budget.value, 1.0
        for _ in range(_RECOUNTS):
            kept = agreed(partial(budget.recount, result.model, analysis))
            if kept is None or (analysis.does_fixed_work and kept <= budget.value * _SLACK):
                return replace(result, cut=replace(result.cut, budget=budget))
            if kept <= budget.value:
                macs = round(analysis.real_macs_before), round(kept * analysis.real_macs_before)
                return replace(result, cut=replace(result.cut, budget=budget, macs=macs))
            # What no cut removes makes a plain correction fall short, so each is bolder.
            aim, step = aim * (budget.value / kept / _SLACK) ** step, 1.5 * step
            try:
                result = self.cut(replace(budget, value=aim))
            except UnreachableBudget:
                break
        raise UnreachableBudget(
            f"The budget of {budget} cannot be met: counted as the network runs, the deepest cut "
            f"that was tried keeps {kept:.4g}. {analysis.program.why_parts}".strip()
        )

    def choice(self, budget: Budget, checkpoint: Path | None = None) -> Choice:
        """A resumed run must go on with the widths that it had, whatever a new measurement says."""
        self.planner(budget)

        def remembered() -> Choice:
            if checkpoint and checkpoint.exists():
                return Choice.read(checkpoint)
            choice = self._choose(budget, self._analysis.coupling)
            if checkpoint:
                choice.write(checkpoint)
            return choice

        return agreed(remembered)

    def cut(self, budget: Budget, choice: Choice | None = None, *, refit: bool = True) -> Pruned:
        """Every rank then has the weights of rank 0."""
        portable, analysis = self._portable if self.portable else None, self._analysis
        model, cut = prune_by(
            analysis,
            lambda coupling: choice or self._choose(budget, coupling),
            budget,
            refit=refit and analysis.refits,
        )
        # A rank that is handed its choice has run no trial, and must not wait for one.
        if tried := self._tried.get((budget.kind, trial_depth(budget))):
            cut = replace(cut, prior=tried.prior, why_prior=tried.reason)
        config_changes = None
        if portable:
            model, cut, config_changes = portable.as_stock(model, cut)
        adopt_leaders_tensors(model)
        return Pruned(
            model,
            analysis.signature,
            self.origin,
            cut,
            analysis.model,
            analysis.program.parts,
            precisions=self.deployment.precisions if budget.is_measured else (),
            energy=budget.limit_for_bits(analysis, self.deployment),
            task=analysis.task,
            instruments=self.deployment,
            config_changes=config_changes,
            fitted=analysis.fitted,
        )

    @cached_property
    def _portable(self) -> PortablePlanner:
        return PortablePlanner.of(self.analysis, self.rules)

    @property
    def _analysis(self) -> Analysis:
        return self._portable.analysis if self.portable else self.analysis

    def _choose(self, budget: Budget, coupling: Coupling) -> Choice:
        planner = self.planner(budget)
        if self.portable:
            return self._portable.choose(budget, planner.scores, coupling)
        return budget.choose(planner, coupling, self.deployment, self.analysis.refits)
