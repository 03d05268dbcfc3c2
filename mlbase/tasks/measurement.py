"""A measure of quality, and what its uncertainty is found from."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

# As a share of the way from chance to perfect.
_NEAR_CHANCE, _WORKING = 0.05, 0.5


@dataclass(frozen=True)
class Jackknife:
    """A measure's `values` (K,), one for each part of the output, and its values `left_out` (G, K)
    when each of G independent draws is left out. One answer that turns moves it by `step`."""

    values: Tensor
    left_out: Tensor
    step: float = 0.0

    @classmethod
    def of(
        cls, sums: Tensor, measure: Callable[[Tensor], Tensor], step: float = 0.0
    ) -> "Jackknife":
        """For a `measure` (..., K, S) -> (..., K) of the total of each draw's `sums` (G, K, S)."""
        total = (sums := sums.double()).sum(0)
        return cls(measure(total), measure(total - sums), step)

    @classmethod
    def of_percent(cls, scores: Tensor, weights: Tensor, *, counted: bool = True) -> "Jackknife":
        """100 sum(scores) / sum(weights), for (G,) or (G, K). `counted` scores are of answers."""
        sums = torch.stack([100 * scores, weights], -1).reshape(len(scores), -1, 2)
        return cls.of(sums, ratio, 100 / float(weights.sum()) if counted else 0.0)

    def minus(self, other: "Jackknife") -> "Jackknife":
        return Jackknife(self.values - other.values, self.left_out - other.left_out, self.step)

    @property
    def standard_error(self) -> Tensor:
        """(K,). One more answer that turns wrong and one that turns right are imagined. Otherwise a
        few samples that all agree would claim certainty."""
        if (draws := len(self.left_out)) < 2:
            return torch.full_like(self.values, math.inf)
        variance = (draws - 1) * self.left_out.var(0, correction=0) + 2 * self.step**2
        return variance.sqrt().nan_to_num(math.inf, math.inf)


def ratio(sums: Tensor) -> Tensor:
    return sums[..., 0] / sums[..., 1]


@dataclass(frozen=True)
class Measurement:
    """A task's measure of quality. `loss` is the mean loss given labels, or without them the mean
    distance. `others` are further measures by name.

    `near_chance` says that the network does not answer these labels, so they can show no loss.
    """

    name: str
    value: float
    loss: float = math.nan
    others: Mapping[str, float] = field(default_factory=dict)
    jackknife: Jackknife | None = field(default=None, repr=False, compare=False)
    higher_is_better: bool = True
    in_percent: bool = True
    near_chance: bool = False

    @classmethod
    def of(cls, name: str, jackknife: Jackknife, **fields: Any) -> "Measurement":
        """For a measure of which the lowest part is the worst, or that has one part."""
        return cls(name, float(jackknife.values.min()), jackknife=jackknife, **fields)


def mean_over_samples(batches: Iterable[tuple[int, float | Tensor]]) -> float:
    """From each batch's size and mean."""
    sizes, sums = zip(*((size, size * float(mean)) for size, mean in batches), strict=True)
    return sum(sums) / sum(sizes)


def is_near_chance(score: float, chance: float, error: float) -> bool:
    """For a score up to 1 and its standard error. Too few samples to tell give False."""
    room = 1 - chance
    is_low = score < chance + max(3 * error, _NEAR_CHANCE * room)
    return is_low and score + 3 * error < chance + _WORKING * room


def mean_recall(classes: Tensor, right: Tensor, labels: Tensor) -> tuple[float, float, float]:
    """The mean recall, chance's, and chance's standard error, from counts (M,) of `right` answers
    and of `labels` in some `classes`, which may repeat. Unlike accuracy, it gives nothing for
    always naming the commonest class."""
    places = classes.unique(return_inverse=True)[1]
    right, labels = (places.bincount(x.double()) for x in (right, labels))
    chance = 1 / max(2, len(labels))
    error = math.sqrt(chance * (1 - chance) * float(labels.reciprocal().sum())) / len(labels)
    return float((right / labels).mean()), chance, error
