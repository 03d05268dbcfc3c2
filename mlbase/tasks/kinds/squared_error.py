"""What tasks share whose distance is a squared error, with each column on its own scale."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mlbase.batches import Batch
from mlbase.tasks.task import Task

_TINY = 1e-24
# In nats for each value. Columns that differ by less are on one scale.
_CLEAR_GAIN = 0.1
# Rounding in fp32 makes a constant vary by less than this share of itself.
_CONSTANT = 1e-5


@dataclass(frozen=True)
class SquaredError(Task):
    """The distance is the mean squared difference of `standardised` parts, summed over them."""

    @abstractmethod
    def standardised(self, output: Any, reference: Any, batch: Batch) -> list[Tensor]:
        """The output's parts, in units that the `reference` may set."""

    def distance(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        pairs = zip(
            *(self.standardised(x, reference, batch) for x in (output, reference)), strict=True
        )
        return torch.stack([(x - y).square().sum() / max(1, x.numel()) for x, y in pairs]).sum()

    def projection(self, output: Any, batch: Batch) -> Tensor:
        parts = self.standardised(output, output, batch)
        terms = [(x * torch.randn_like(x)).sum() / math.sqrt(max(1, x.numel())) for x in parts]
        return math.sqrt(2 * len(batch)) * torch.stack(terms).sum()


@dataclass(frozen=True, eq=False)
class ColumnScale:
    """The `mean` and `variance` (K,) of an output's K columns. They lie along `axis`, which counts
    from the end. Without one, the whole output is one column."""

    axis: int | None = None
    mean: Tensor = field(default_factory=lambda: torch.zeros(1))
    variance: Tensor = field(default_factory=lambda: torch.zeros(1))

    @classmethod
    def of(cls, values: Sequence[Tensor]) -> "ColumnScale":
        """From an output for several batches. The columns lie along the axis that gives the most
        likely Gaussians: the least mean log variance. Among equals, the shortest axis wins."""
        whole, first = cls._along(None, values), values[0]
        scales = [
            cls._along(axis, values)
            for axis in range(1 - first.ndim, 0)
            if all(x.ndim == first.ndim and x.shape[axis] == first.shape[axis] > 0 for x in values)
        ]

        def merit(scale: ColumnScale) -> tuple[float, int]:
            gain = float(whole.variance.log() - scale.variance.log().mean()) / 2
            return gain if gain > _CLEAR_GAIN else 0, -len(scale.mean)

        return max(scales, key=merit, default=whole)

    @classmethod
    def _along(cls, axis: int | None, values: Sequence[Tensor]) -> "ColumnScale":
        rows = torch.cat([_columns(x.detach().cpu(), axis).flatten(0, 1) for x in values])
        mean = (rows := rows.where(rows.isfinite(), math.nan)).nanmean(0).nan_to_num(0, 0, 0)
        variance = (rows - mean).square().nanmean(0).nan_to_num(0, 0, 0)
        return cls(axis, mean, with_floor(variance, mean))

    def columns(self, value: Tensor) -> Tensor:
        """(R, M, K), for a value (R, ...). An axis of another size holds positions, not columns."""
        return _columns(value, self.axis if self._fits(value) else None)

    def standardised(self, value: Tensor, reference: Tensor) -> Tensor:
        """Each column less its mean, over its deviation, and 0 where the `reference` is masked by
        an infinity. A column may have been quiet in the samples that gave the scale, so the
        deviation is at least the reference's in this batch."""
        scale, mask = self if self._fits(value) else ColumnScale(), self.columns(reference).isinf()
        mean, variance = scale.mean.to(value.device), scale.variance.to(value.device)
        new, old = ((self.columns(x) - mean).masked_fill(mask, 0) for x in (value, reference))
        own = old.detach().square().sum((0, 1)) / max(1, old.shape[0] * old.shape[1])
        return new / own.maximum(variance).clamp_min(_TINY).sqrt()

    def _fits(self, value: Tensor) -> bool:
        axis = self.axis
        return axis is None or (value.ndim > -axis and value.shape[axis] == len(self.mean))


def with_floor(variance: Tensor, mean: Tensor) -> Tensor:
    """A constant column is judged on its own size, or on the scale of the quietest other one."""
    varies = variance > (_CONSTANT * mean).square().clamp_min(_TINY)
    quietest = float(variance[varies].min()) if varies.any() else _TINY
    return variance.where(varies, mean.square().clamp_min(quietest))


def _columns(value: Tensor, axis: int | None) -> Tensor:
    value = torch.atleast_1d(value)[..., None] if axis is None else value.movedim(axis, -1)
    return value.reshape(len(value), math.prod(value.shape[1:-1]), value.shape[-1])
