"""Fitting the bundled scorers to the training set."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F
from torch_geometric.data import Data

from gnn.scorer import GNNScorer
from gnn.views import FeatureSet, log_worth
from mlbase.batches import Batch
from mlbase.devices import seeded
from mlbase.loop import TrainingStep, fit
from mlbase.optimizing.schedule import Schedule
from pruning.methods.channels.analysis import Analysis
from pruning.search.scores import floored_log

from corpus.cuts import ALONE, BRANCH, TOGETHER, MeasuredCuts

_KIND_WEIGHTS = {ALONE: 0.3, BRANCH: 0.03, TOGETHER: 2.0}
# An error that all of a network's cuts share changes no choice.
_LEVEL_WEIGHT = 0.05
_ALONE_PENALTY = 0.03
_POWERS = (0.3, 1.2)
_LEAST_SHARE, _ROUNDING = 0.01, 1e-6
_REMOVED_SHARES, _SOFTNESS, _PLAIN_WEIGHT = (0.08, 0.2, 0.35, 0.5), 0.3, 0.15


@dataclass(frozen=True)
class _Recipe:
    """`noise` on the features keeps a scorer from learning each network by heart."""

    epochs: int
    decay: float
    noise: float


_RECIPES: dict[FeatureSet, _Recipe] = {
    "curves": _Recipe(50, 1e-4, 0.3),
    "weights": _Recipe(20, 1e-5, 0.15),
}


@dataclass(frozen=True)
class CurveExample:
    """A network's graph and cuts. `spent` (n,) is the share of the MACs that each cut keeps."""

    graph: Data
    cuts: MeasuredCuts
    spent: Tensor

    @classmethod
    def of(cls, analysis: Analysis, cuts: MeasuredCuts) -> "CurveExample":
        cost = analysis.cost("macs")
        spent = torch.tensor([cost(~removed) / cost.total for removed in cuts.removed])
        return cls(GNNScorer.untrained("curves").graph(analysis, cost.per_set), cuts, spent)

    def errors(self, scorer: GNNScorer) -> tuple[Tensor, Tensor]:
        """log(predicted / measured) (n,) for each cut, and how far (S,) worth alone is from worth
        together. Distances far below the network's usual ones count as alike."""
        cuts = self.cuts
        together, alone = (log_worth(scorer.network, self.graph, alone=x) for x in (False, True))
        worth = torch.where((cuts.kinds == TOGETHER)[:, None], together, alone).exp()
        predicted, least = (worth * cuts.removed).sum(1), self._least
        return ((predicted + least) / (cuts.distances.clamp_min(0) + least)).log(), alone - together

    def allocation_errors(self, errors: Tensor) -> Tensor:
        """Those of the cuts together, less what no choice at one budget depends on: a line in the
        budget, and a power of the prediction, since a large distance levels off."""
        chosen = self.cuts.kinds == TOGETHER
        budgets = torch.stack([torch.ones(int(chosen.sum())), self.spent[chosen].logit(1e-3)], 1)
        measured = (self.cuts.distances[chosen].clamp_min(0) + self._least).log()
        both = torch.stack([measured + errors[chosen], measured], 1)
        predicted, measured = (both - budgets @ (torch.linalg.pinv(budgets) @ both)).T
        power = (predicted @ measured / predicted.square().sum()).clamp(*_POWERS).detach()
        return power * predicted - measured

    @torch.no_grad()
    def typical_error(self, scorer: GNNScorer) -> float:
        return float(self.allocation_errors(self.errors(scorer)[0]).std())

    @property
    def _least(self) -> Tensor:
        return _LEAST_SHARE * self.cuts.distances[self.cuts.kinds == TOGETHER].median() + _ROUNDING

    def loss(self, scorer: GNNScorer) -> Tensor:
        (errors, apart), kinds = self.errors(scorer), self.cuts.kinds
        relative = errors - errors[kinds == ALONE].mean()
        return (
            _KIND_WEIGHTS[TOGETHER] * _size(self.allocation_errors(errors))
            + sum(_KIND_WEIGHTS[kind] * _size(relative[kinds == kind]) for kind in (ALONE, BRANCH))
            + _LEVEL_WEIGHT * _size(errors)
            + _ALONE_PENALTY * apart.var()
        )


@dataclass(frozen=True)
class RankingExample:
    """A network's graph of weights, and the `scores` and `price` (S,) of its sets. The prices sum
    to one."""

    graph: Data
    scores: Tensor
    price: Tensor

    @classmethod
    def of(cls, analysis: Analysis, teacher: GNNScorer) -> "RankingExample":
        price = analysis.price("macs")
        graph = GNNScorer.untrained("weights").graph(analysis, price)
        return cls(graph, teacher(analysis, price), floored_log(price).softmax(0))

    def loss(self, scorer: GNNScorer) -> Tensor:
        """The logarithm of the worth that cuts by its scores lose, and the scores' plain error."""
        scores = scorer.logits(self.graph)
        worth, errors = (self.scores + self.price.log()).softmax(0), scores - self.scores
        lost = torch.stack([_soft_cut(scores, self.price, x) @ worth for x in _REMOVED_SHARES])
        plain = F.huber_loss(errors, (errors @ self.price).expand_as(errors), reduction="none")
        return (lost + 1e-12).log().mean() + _PLAIN_WEIGHT * plain @ self.price


Example = TypeVar("Example", CurveExample, RankingExample)


def fitted_scorer(examples: Sequence[Example], *, edges: bool = True) -> GNNScorer:
    features: FeatureSet = "curves" if isinstance(examples[0], CurveExample) else "weights"
    with seeded(0):
        scorer, recipe = GNNScorer.untrained(features, edges=edges), _RECIPES[features]

    def objective(batch: Batch, _: TrainingStep) -> dict[str, Tensor]:
        example = examples[int(batch.args[0])]
        graph = example.graph.clone()
        noise = torch.randn(graph.x.shape[1]) + torch.randn_like(graph.x)
        graph.x += recipe.noise * noise * (graph.x != 0)
        graph.edge_index = graph.edge_index[:, : None if edges else 0]
        size = sum(parameter.square().sum() for parameter in scorer.network.parameters())
        return {"loss": replace(example, graph=graph).loss(scorer) + recipe.decay * size}

    schedule = Schedule(recipe.epochs, 3e-3, "adam", largest_gradient=1.0)
    fit(scorer.network, objective, _Shuffled(len(examples)), schedule)
    return scorer


def _size(errors: Tensor) -> Tensor:
    losses = F.huber_loss(errors, torch.zeros_like(errors), reduction="sum", delta=0.4)
    return losses / max(1, len(errors))


def _soft_cut(scores: Tensor, price: Tensor, share: float) -> Tensor:
    """(S,): how far each set is below the threshold at which this `share` of the price goes."""
    with torch.no_grad():
        low, high = scores.min() - 10, scores.max() + 10
        for _ in range(16):
            middle = (low + high) / 2
            is_over = torch.sigmoid((middle - scores) / _SOFTNESS) @ price > share
            low, high = (low, middle) if is_over else (middle, high)
        gone = torch.sigmoid((low - scores) / _SOFTNESS)
        near = F.normalize(gone * (1 - gone) * price, p=1, dim=0, eps=1e-30)
    # The threshold follows the scores that are near it.
    threshold = low + near @ (scores - scores.detach())
    return torch.sigmoid((threshold - scores) / _SOFTNESS)


@dataclass(frozen=True)
class _Shuffled:
    count: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Batch]:
        return (Batch((index,)) for index in torch.randperm(self.count).split(1))
