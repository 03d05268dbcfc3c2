"""Training one scorer on one network, or on several at once."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from gnn.judging import CutJudge
from gnn.loss import LossRecipe, ScorerLoss, temperature_at
from gnn.scorer import GNNScorer, Learnt
from mlbase.batches import Batch
from mlbase.data.sampling import RandomBatches
from mlbase.errors import InputError
from mlbase.io.files import read_tensors, write_tensors
from mlbase.loop import EpochObserver, TrainingStep, fit
from mlbase.modules import device_of
from mlbase.optimizing.schedule import Schedule
from mlbase.ranks import agreed
from pruning.methods.channels.analysis import Analysis
from pruning.search.scorers import BASELINE_SCORERS


@dataclass(frozen=True)
class _InTurns:
    """Step i of an epoch takes a batch for network i modulo their number."""

    samples: Sequence[Sequence[Batch]]
    steps: int

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[Batch]:
        sources = [iter(RandomBatches(sample, self.steps)) for sample in self.samples]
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
) -> GNNScorer:
    """Train the scorer's network in place, and leave it at its best epoch. An epoch takes `steps`
    batches of each network's calibration sample. Its `distance` is the networks' geometric mean.

    The `basic` features are the classic recipe's, which is not judged and keeps its last epoch.
    """
    network, judges = scorer.network.to(device_of(analyses[0].model)), list(map(CutJudge, analyses))
    graphs = [scorer.graph(analysis, analysis.price("macs")) for analysis in analyses]
    losses = [ScorerLoss(analysis, recipe, schedule.epochs) for analysis in analyses]
    is_judged, best = scorer.features != "basic", _BestEpoch(network, checkpoint)
    strength = float(network.strength)

    def objective(batch: Batch, step: TrainingStep) -> dict[str, Tensor]:
        if recipe.use_temp:
            # Sharpening whole scores keeps their order, so the correction is sharpened too.
            network.strength.fill_(strength * temperature_at(step.epoch, schedule.epochs))
        turn = step.index % len(analyses)
        return losses[turn](scorer.logits(graphs[turn]), batch, step)

    @torch.no_grad()
    def distance(scores: Iterable[Tensor]) -> float:
        # Rounding can leave a distance just below zero.
        each = (abs(judge.distance(x)) for judge, x in zip(judges, scores, strict=True))
        return agreed(lambda: math.prod(each) ** (1 / len(judges)))

    def validate() -> dict[str, float]:
        return {"distance": best.offer(distance(map(scorer.logits, graphs)))} if is_judged else {}

    samples = [judge.training if is_judged else judge.analysis.sample for judge in judges]
    batches, seed = _InTurns(samples, steps * len(analyses)), analyses[0].seed
    history = fit(
        network,
        objective,
        batches,
        schedule,
        seed=seed,
        checkpoint=checkpoint,
        on_epoch=on_epoch,
        validate=validate,
        label="training the scorer",
    )
    if not is_judged:
        return scorer
    if not best.state:
        # The epochs of an earlier release were not judged.
        history[-1] = {**history[-1], **validate()}
    network.load_state_dict(best.state)
    if scorer.features == "full":
        priors = [graph.prior[graph.is_channel] for graph in graphs]
    else:
        priors = [BASELINE_SCORERS[scorer.prior](x, x.price("macs")) for x in analyses]
    old, new = (judges[0].widths(x) for x in (priors[0], scorer.logits(graphs[0])))
    distances = [means.get("distance") for means in history]
    kept = min(range(len(history)), key=lambda epoch: history[epoch].get("distance", math.inf))
    widths = {name: (old[name], new[name]) for name in old}
    return replace(
        scorer, learnt=Learnt(distances, kept + 1, scorer.prior, distance(priors), widths)
    )


class _BestEpoch:
    """The network's `state` at its least `distance`. It has a file beside the `checkpoint`."""

    def __init__(self, network: nn.Module, checkpoint: Path | None) -> None:
        self._network, self.state, self.distance = network, dict[str, Tensor](), math.inf
        self._file = file = checkpoint and checkpoint.with_stem(f"{checkpoint.stem}-best")
        if file and checkpoint and agreed(checkpoint.exists) and agreed(file.exists):
            self.state, details = read_tensors(file, "weights")
            self.distance = details["distance"]

    def offer(self, distance: float) -> float:
        if not math.isfinite(distance):
            raise InputError("The network gives NaN or infinity once it is cut by these scores.")
        if distance < self.distance:
            self.state = {name: x.clone() for name, x in self._network.state_dict().items()}
            self.distance = distance
            if self._file:
                write_tensors(self._file, "weights", self.state, distance=distance)
        return distance
