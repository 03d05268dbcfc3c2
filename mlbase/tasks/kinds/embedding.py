"""Vectors that are compared by their direction."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from mlbase.batches import Batch, float_outputs
from mlbase.tasks.evidence import Evidence
from mlbase.tasks.kinds.squared_error import SquaredError
from mlbase.tasks.measurement import Jackknife, Measurement
from mlbase.tasks.published import Pooling, Unreachable, pooling_of

# Each of these looks for its neighbour among all the samples.
_MOST_QUERIES, _QUERIES_AT_ONCE = 1024, 64
# A vector this near to the mean, as a share of the mean's length, has no direction of its own.
_SHORTEST = 1e-3


@dataclass(frozen=True)
class Embedding(SquaredError):
    """Each of the `vectors` is an output (N, D), or one (N, T, D) and its pooling.

    The measure is the mean of cos(new - m, old - m), with m the original's mean vector. Without m,
    a direction that all vectors share would hide most of a loss. The worst of the `vectors`
    decides. The distance is 1 - that cosine, summed over them, with the `centres` as m.
    """

    name: ClassVar[str] = "embedding"

    vectors: tuple[tuple[int, Pooling], ...] = ((0, Pooling()),)
    centres: tuple[Tensor, ...] = field(default=(), repr=False, compare=False)

    @classmethod
    def of(cls, evidence: Evidence) -> "Embedding":
        ranks = (2,) if evidence.has_time_first else (2, 3)
        inner = ("hidden_states", "attentions", "all_layer")
        chosen = [i for i, name in enumerate(evidence.names) if not any(x in name for x in inner)]
        if (pooled := evidence.output_called("sentence_embedding")) is not None:
            chosen = [pooled]
        outputs = [evidence.outputs[index] for index in chosen or [0]]
        if odd := [x for x in outputs if x.ndim not in ranks or x.shape[-1] < 2]:
            raise cls._misfit("vectors of shape (N, D) or (N, T, D)", odd[0])
        return cls(vectors=tuple((index, Pooling()) for index in chosen or [0]))

    def is_evident(self, evidence: Evidence) -> bool:
        named = (evidence.is_named_as_vectors(index) for index, _ in self.vectors)
        # One-hot probabilities have a length of 1 too, but no negative value.
        unit = (((x.norm(dim=-1) - 1).abs() < 1e-4).all() and x.min() < 0 for x in evidence.outputs)
        return all(named) or all(unit)

    def fitted(self, evidence: Evidence) -> Self:
        task = replace(self, vectors=self._published_vectors(evidence) or self.vectors)
        pooled = (task._pooled(output, batch) for batch, output in evidence.survey)
        centres = (torch.cat(x).mean(0).cpu() for x in zip(*pooled, strict=True))
        return replace(task, centres=tuple(centres))

    def standardised(self, output: Any, reference: Any, batch: Batch) -> list[Tensor]:
        """Half the squared difference of unit vectors is 1 - cosine, without its cancellation."""
        pooled = self._pooled(output, batch)
        pairs = zip(pooled, self.centres or [torch.zeros(1)] * len(pooled), strict=True)
        return [_direction(x, m.to(x.device)) * (x.shape[1] / 2) ** 0.5 for x, m in pairs]

    def tally(self, output: Any, reference: Any, batch: Batch) -> list[Tensor]:
        """For each of the `vectors`, (2, N, D): the output's, and the reference's."""
        pairs = zip(self._pooled(output, batch), self._pooled(reference, batch), strict=True)
        return [torch.stack(pair).cpu() for pair in pairs]

    def score(self, tallies: Sequence[list[Tensor]], labelled: bool) -> Measurement:
        parts = [torch.cat(x, 1) for x in zip(*tallies, strict=True)]
        centred = (_direction(x, x[1].mean(0)).double() for x in parts)
        cosines = [1 - (new - old).square().sum(1) / 2 for new, old in centred]
        scores = torch.stack([x[: min(map(len, cosines))] for x in cosines], 1)
        cosine = Jackknife.of_percent(scores, torch.ones_like(scores), counted=False)
        new, old = F.normalize(parts[int(cosine.values.argmin())], dim=2)
        same = float((_nearest_neighbours(new) == _nearest_neighbours(old)).double().mean())
        others = {"nearest-neighbour agreement": 100 * same}
        return Measurement.of("centred cosine", cosine, others=others)

    @staticmethod
    def _published_vectors(evidence: Evidence) -> tuple[tuple[int, Pooling], ...]:
        tokens = evidence.output_called("last_hidden_state")
        if tokens is None or evidence.output_called("sentence_embedding") is not None:
            return ()
        try:
            pooling = pooling_of(evidence.setting("name_or_path") or "")
        except Unreachable:
            # Nearly all encoders use one of these, so the worst of them is safe.
            return tuple((tokens, Pooling((mode,))) for mode in ("mean", "cls", "lasttoken"))
        return ((tokens, pooling),) if pooling else ()

    def _pooled(self, output: Any, batch: Batch) -> list[Tensor]:
        outputs, found = float_outputs(output), []
        for index, pooling in self.vectors:
            if (x := outputs[index]).ndim == 3:
                real = self.real_or_all(x, batch)
                x = torch.cat([_pool(x, real, mode) for mode in pooling.modes], 1)
            found.append(F.normalize(x, dim=1) if pooling.normalizes else x)
        return found


def _pool(tokens: Tensor, real: Tensor, mode: str) -> Tensor:
    """(N, D), from the `real` ones (N, T) of `tokens` (N, T, D)."""
    if mode == "max":
        return tokens.masked_fill(~real[..., None], -1e9).amax(1)
    count, place = real.sum(1, keepdim=True).clamp_min(1), real.cumsum(1)
    weights = {
        "cls": place == 1,
        "lasttoken": place == count,
        "weightedmean": torch.arange(1, real.shape[1] + 1, device=real.device),
    }.get(mode, real) * real.to(tokens.dtype)
    total = weights.sum(1, keepdim=True).clamp_min(1)
    summed = (tokens.where(real[..., None], 0) * weights[..., None]).sum(1)
    return summed / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def _direction(vectors: Tensor, centre: Tensor) -> Tensor:
    shortest = max(1e-12, _SHORTEST * float(centre.norm()))
    return F.normalize(vectors - centre, dim=-1, eps=shortest)


def _nearest_neighbours(directions: Tensor) -> Tensor:
    nearest, count = [], len(directions)
    queries = torch.linspace(0, count - 1, min(count, _MOST_QUERIES)).long()
    for rows in queries.split(_QUERIES_AT_ONCE):
        cosines = directions[rows] @ directions.T
        nearest.append(cosines.scatter(1, rows[:, None], -torch.inf).argmax(1))
    return torch.cat(nearest)
