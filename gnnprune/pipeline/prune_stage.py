"""From a network to its cuts. One analysis, and one set of scores, serve any number of budgets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from torch import nn

from gnnprune.pipeline.calibration import Calibration
from gnnprune.pipeline.deployment import Deployment
from gnnprune.pipeline.scoring import keep_scores
from gnnprune.portable.planner import PortablePlanner
from gnnprune.results import Pruned
from gnnprune.results.saved import Origin
from graphs import Coupling
from pruning import (
    Analysis,
    Budget,
    Choice,
    LayerRatios,
    Planner,
    Scorer,
    WidthRules,
    analyse,
    prune_by,
)
from trainloop import Loss, adopt_leaders_tensors, agreed


def analyse_model(
    model: nn.Module,
    calibration: Calibration,
    keep: Sequence[str] = (),
    max_layer_ratio: LayerRatios = None,
    loss: Loss | None = None,
) -> Analysis:
    return analyse(
        model,
        calibration.sample,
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
    _planners: dict[str, Planner] = field(default_factory=dict, init=False)

    def check(self, budget: Budget) -> None:
        """Before any scoring: raise `UnreachableBudget` if even the cheapest sets cost too much."""
        if self.portable:
            self._portable.check(budget)
            return
        cheapest = -self.analysis.cost(budget.kind).per_set.log1p()
        budget.check(Planner(self.analysis, cheapest, self.rules), self.deployment)

    def planner(self, budget: Budget) -> Planner:
        """Budgets that price the sets alike share their scores."""
        if budget.priced_by not in self._planners:
            scores = agreed(
                lambda: keep_scores(self.scorer, self.analysis, self.analysis.price(budget.kind))
            )
            self._planners[budget.priced_by] = Planner(self.analysis, scores, self.rules)
        return self._planners[budget.priced_by]

    def run(self, budget: Budget, checkpoint: Path | None = None) -> Pruned:
        portable = self._portable if self.portable else None
        analysis, planner = portable.analysis if portable else self.analysis, self.planner(budget)

        def choose(coupling: Coupling) -> Choice:
            if portable:
                return portable.choose(budget, planner.scores, coupling)
            return budget.choose(planner, coupling, self.deployment, analysis.refits)

        measured = None
        if budget.is_measured or portable:
            measured = agreed(lambda: _remembered(lambda: choose(analysis.coupling), checkpoint))
        model, cut = prune_by(
            analysis, lambda coupling: measured or choose(coupling), budget, refit=analysis.refits
        )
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


def _remembered(measure: Callable[[], Choice], checkpoint: Path | None) -> Choice:
    """A resumed run must go on with the widths that it had, whatever a new measurement says."""
    if checkpoint and checkpoint.exists():
        return Choice.read(checkpoint)
    choice = measure()
    if checkpoint:
        choice.write(checkpoint)
    return choice
