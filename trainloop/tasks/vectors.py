"""Tasks whose output is compared with the original's as it is: by direction, or by value."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from trainloop.batches import Batch, float_outputs
from trainloop.errors import InputError
from trainloop.tasks.task import Measurement, Task
from trainloop.tasks.trial import Trial

_TINY = 1e-12
_QUERIES_AT_ONCE = 1024


@dataclass(frozen=True)
class Embedding(Task):
    """Vectors (N, D), or (N, T, D) with one for each token. The distance is 1 - cosine, as the
    mean over the vectors, summed over the outputs. Quality is that of the first output, with a
    sample's tokens averaged."""

    name: ClassVar[str] = "embedding"

    @classmethod
    def of(cls, trial: Trial) -> "Embedding":
        ranks = (2,) if trial.has_time_first else (2, 3)
        if odd := [x for x in trial.outputs if x.ndim not in ranks or x.shape[-1] < 2]:
            raise InputError(
                f"The task '{cls.name}' needs vectors of shape (N, D) or (N, T, D). For 2 samples, "
                f"an output has shape {tuple(odd[0].shape)}."
            )
        return cls()

    def is_evident(self, trial: Trial) -> bool:
        named = [
            any(w in name for w in ("embed", "hidden_state", "pooler")) for name in trial.names
        ]
        # One-hot probabilities have a length of 1 too, but no negative value.
        unit = (((x.norm(dim=-1) - 1).abs() < 1e-4).all() and x.min() < 0 for x in trial.outputs)
        return all(named) or all(unit)

    def distance(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        pairs = zip(
            self._directions(output, batch), self._directions(reference, batch), strict=True
        )
        # Half the squared difference of unit vectors is 1 - cosine, without its cancellation.
        return torch.stack([(new - old).square().sum(1).mean() / 2 for new, old in pairs]).sum()

    def projection(self, output: Any, batch: Batch) -> Tensor:
        terms = [
            (x * torch.randn_like(x)).sum() * math.sqrt(len(batch) / max(1, len(x)))
            for x in self._directions(output, batch)
        ]
        return torch.stack(terms).sum()

    def observe(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        """(2, N, D): each sample's direction, in the output and in the reference."""
        vectors = torch.stack([float_outputs(x)[0] for x in (output, reference)])
        if vectors.ndim == 4:
            real = self.real_positions(vectors[0], batch)
            vectors = (vectors if real is None else vectors * real[..., None]).sum(2)
        return F.normalize(vectors, dim=2).cpu()

    def summarise(self, observations: Sequence[Tensor]) -> Measurement:
        new, old = torch.cat(list(observations), 1)
        cosine = float((new * old).sum(1).mean())
        same = float((_nearest_neighbours(new) == _nearest_neighbours(old)).float().mean())
        others = {"nearest-neighbour agreement": 100 * same}
        return Measurement("mean cosine", 100 * cosine, 1 - cosine, others)

    def sample_scores(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        scores = 100 * self.observe(output, reference, batch).prod(0).sum(1)
        return torch.stack([scores, torch.ones_like(scores)], 1)

    def _directions(self, output: Any, batch: Batch) -> list[Tensor]:
        rows = (self.counted(x, batch).flatten(0, -2) for x in float_outputs(output))
        return [F.normalize(x, dim=1) for x in rows]


def _nearest_neighbours(directions: Tensor) -> Tensor:
    nearest = []
    for rows in torch.arange(len(directions)).split(_QUERIES_AT_ONCE):
        cosines = directions[rows] @ directions.T
        nearest.append(cosines.scatter(1, rows[:, None], -math.inf).argmax(1))
    return torch.cat(nearest)


@dataclass(frozen=True)
class Outputs(Task):
    """Any other network. The distance is each output's mean squared error over the reference's
    mean square, summed over the outputs.

    An output's explained variance is 1 - sum (output - reference)^2 / sum (reference - mean)^2,
    with a mean for each column of an (N, C) output, and else one in all.
    """

    name: ClassVar[str] = "outputs"

    @classmethod
    def of(cls, trial: Trial) -> "Outputs":
        return cls()

    def is_evident(self, trial: Trial) -> bool:
        return True

    def distance(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        pairs = zip(self._values(output, batch), self._values(reference, batch), strict=True)
        errors = [F.mse_loss(new, old) / old.square().mean().clamp_min(_TINY) for new, old in pairs]
        return torch.stack(errors).sum()

    def projection(self, output: Any, batch: Batch) -> Tensor:
        terms = [
            (x * torch.randn_like(x)).sum() / x.detach().norm().clamp_min(_TINY)
            for x in self._values(output, batch)
        ]
        return math.sqrt(2 * len(batch)) * torch.stack(terms).sum()

    def observe(self, output: Any, reference: Any, batch: Batch) -> list[Tensor]:
        """For each output, (4, columns): the count, the reference's sum and sum of squares, and
        the sum of squared errors."""
        sums = []
        for new, old in zip(float_outputs(output), float_outputs(reference), strict=True):
            columns = old.shape[1] if old.ndim == 2 else 1
            new, old = (
                self.counted(x, batch).cpu().double().reshape(-1, columns) for x in (new, old)
            )
            terms = (torch.ones_like(old), old, old.square(), (new - old).square())
            sums.append(torch.stack([term.sum(0) for term in terms]))
        return sums

    def summarise(self, observations: Sequence[list[Tensor]]) -> Measurement:
        unexplained, distance = [], 0.0
        for sums in zip(*observations, strict=True):
            if len({x.shape for x in sums}) > 1:
                # Its second axis varies, so it holds positions and not columns.
                sums = tuple(x.sum(1, keepdim=True) for x in sums)
            count, total, squares, errors = torch.stack(sums).sum(0)
            variation = (squares - total.square() / count.clamp_min(1)).sum()
            unexplained.append(float(errors.sum() / variation.clamp_min(_TINY)))
            distance += float(errors.sum() / squares.sum().clamp_min(_TINY))
        explained = 1 - sum(unexplained) / len(unexplained)
        return Measurement("explained variance", 100 * explained, distance)

    def sample_scores(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        """Squared errors and variation, each over the batch's. An output with no row for each
        sample is shared out evenly."""
        sums = torch.zeros(len(batch), 2)
        for new, old in zip(float_outputs(output), float_outputs(reference), strict=True):
            counted = self.counted(old, batch)
            mean = counted.mean(0) if old.ndim == 2 and len(old) > 1 else counted.mean()
            squares = torch.stack([new - old, old - mean], -1).square()
            if (real := self.real_positions(old, batch)) is not None:
                squares = squares.flatten(2, -2).sum(2).where(real[..., None], 0)
            rows = len(batch) if old.shape[:1] == (len(batch),) else 1
            squares = squares.reshape(rows, squares.numel() // (2 * rows), 2).sum(1).cpu()
            sums += (squares + torch.tensor([0, _TINY])) / (squares[:, 1].mean() + _TINY)
        return sums

    def slope(self, value: float, mean_score: float) -> float:
        return (100 - value) / max(mean_score, _TINY)

    def _values(self, output: Any, batch: Batch) -> list[Tensor]:
        return [self.counted(x, batch) for x in float_outputs(output)]
