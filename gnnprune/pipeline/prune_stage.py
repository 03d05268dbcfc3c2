"""From a network to its cuts. One analysis, and one set of scores, serve any number of budgets."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch import nn

from gnnprune.pipeline.calibration import Calibration
from gnnprune.pipeline.deployment import Deployment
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
    """It refits its cuts unless the `analysis` says otherwise."""

    analysis: Analysis
    scorer: Scorer
    rules: WidthRules
    deployment: Deployment
    origin: Origin = field(default_factory=Origin)
    _planners: dict[str, Planner] = field(default_factory=dict, init=False)

    def check(self, budget: Budget) -> None:
        """Before any scoring: raise `UnreachableBudget` if even the cheapest sets cost too much."""
        cheapest = -self.analysis.cost(budget.kind).per_set.log1p()
        budget.check(Planner(self.analysis, cheapest, self.rules), self.deployment)

    def planner(self, budget: Budget) -> Planner:
        """Budgets that price the sets alike share their scores."""
        if budget.priced_by not in self._planners:
            scores = agreed(lambda: self.scorer(self.analysis, self.analysis.price(budget.kind)))
            self._planners[budget.priced_by] = Planner(self.analysis, scores, self.rules)
        return self._planners[budget.priced_by]

    def run(self, budget: Budget, checkpoint: Path | None = None) -> Pruned:
        analysis, planner = self.analysis, self.planner(budget)
        measured = agreed(lambda: self._measure(budget, checkpoint)) if budget.is_measured else None

        def choose(coupling: Coupling) -> Choice:
            return measured or budget.choose(planner, coupling, self.deployment, analysis.refits)

        model, cut = prune_by(analysis, choose, budget, refit=analysis.refits)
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
        )

    def _measure(self, budget: Budget, checkpoint: Path | None) -> Choice:
        """A resumed run must go on with the widths that it had, whatever a new timing would say."""
        if checkpoint and checkpoint.exists():
            return Choice.read(checkpoint)
        analysis = self.analysis
        choice = budget.choose(
            self.planner(budget), analysis.coupling, self.deployment, analysis.refits
        )
        if checkpoint:
            choice.write(checkpoint)
        return choice
