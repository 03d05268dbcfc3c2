"""Training a scorer on one network."""

from pathlib import Path

from torch import Tensor

from gnn.loss import LossRecipe, ScorerLoss
from gnn.scorer import FeatureSet, GNNScorer
from gnn.validation import choose_strength
from pruning import Analysis
from trainloop import Batch, EpochObserver, RandomBatches, Schedule, Step, device_of, fit, seeded


def train_scorer(
    analysis: Analysis,
    features: FeatureSet,
    recipe: LossRecipe,
    schedule: Schedule,
    *,
    steps: int,
    checkpoint: Path | None = None,
    on_epoch: EpochObserver | None = None,
) -> GNNScorer:
    """Each epoch takes `steps` batches of the calibration sample. The network stays frozen."""
    with seeded(analysis.seed):
        scorer = GNNScorer.untrained(features)
    scorer.network.to(device_of(analysis.model))
    graph = scorer.graph(analysis, analysis.price("macs"))
    loss = ScorerLoss(analysis, recipe, schedule.epochs)

    def objective(batch: Batch, step: Step) -> dict[str, Tensor]:
        return loss(scorer.logits(graph), batch, step)

    fit(
        scorer.network,
        objective,
        RandomBatches(analysis.sample, steps),
        schedule,
        seed=analysis.seed,
        checkpoint=checkpoint,
        on_epoch=on_epoch,
        label="training the scorer",
    )
    if features == "full":
        choose_strength(scorer, graph, analysis)
    return scorer
