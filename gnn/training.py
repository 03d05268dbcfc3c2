"""Training one scorer on one network, or on several at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from gnn.loss import LossRecipe, ScorerLoss
from gnn.scorer import GNNScorer
from gnn.validation import choose_strength
from mlbase.batches import Batch
from mlbase.data.sampling import RandomBatches
from mlbase.loop import EpochObserver, TrainingStep, fit
from mlbase.modules import device_of
from mlbase.optimizing.schedule import Schedule
from pruning.methods.channels.analysis import Analysis


@dataclass(frozen=True)
class _InTurns:
    """Step i of an epoch takes a batch for network i modulo their number."""

    analyses: Sequence[Analysis]
    steps: int

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[Batch]:
        sources = [iter(RandomBatches(analysis.sample, self.steps)) for analysis in self.analyses]
        return (next(sources[step % len(sources)]) for step in range(self.steps))


def train_scorer(
    scorer: GNNScorer,
    analyses: Sequence[Analysis],
    recipe: LossRecipe,
    schedule: Schedule,
    *,
    steps: int,
    checkpoint: Path | None = None,
    on_epoch: EpochObserver | None = None,
) -> float:
    """Train in place. An epoch takes `steps` batches of each network's calibration sample.
    Returns the strength at which the change was kept."""
    scorer.network.to(device_of(analyses[0].model))
    if scorer.features == "full":
        scorer.network.strength.fill_(1)
    start = {name: tensor.clone() for name, tensor in scorer.network.state_dict().items()}
    graphs = [scorer.graph(analysis, analysis.price("macs")) for analysis in analyses]
    losses = [ScorerLoss(analysis, recipe, schedule.epochs) for analysis in analyses]

    def objective(batch: Batch, step: TrainingStep) -> dict[str, Tensor]:
        turn = step.index % len(analyses)
        return losses[turn](scorer.logits(graphs[turn]), batch, step)

    fit(
        scorer.network,
        objective,
        _InTurns(analyses, steps * len(analyses)),
        schedule,
        seed=analyses[0].seed,
        checkpoint=checkpoint,
        on_epoch=on_epoch,
        label="training the scorer",
    )
    return 1.0 if scorer.features == "basic" else choose_strength(scorer, start, graphs, analyses)
