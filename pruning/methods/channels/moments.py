"""The covariance of what a layer reads, and what of each channel the others cannot predict."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphs.channels.coupling import PINNED, Site, collect

NEIGHBOURS = 4
_ROWS_PER_BATCH = 2048
# Covariances are kept within blocks of this many indices, which bounds their memory.
_BLOCK = 1024
_RIDGE = 1e-3


class Moments:
    """Running moments of the activations at one site."""

    def __init__(self, site: Site) -> None:
        self.site = site
        # A set's indices lie side by side, so that most sets fall within one block.
        self.blocks = [_Block(part, site.sets[part]) for part in site.sets.argsort().split(_BLOCK)]

    def add(self, activations: Tensor, real: Tensor | None) -> None:
        """`real` masks the other axes, and is False at padding."""
        rows = activations.movedim(self.site.axis, -1)
        rows = rows.reshape(-1, len(self.site.sets)) if real is None else rows[real]
        rows = rows[torch.randperm(len(rows))[:_ROWS_PER_BATCH]]
        for block in self.blocks:
            block.add(rows[:, block.indices])

    def unpredictable(self, activations: Tensor) -> Tensor:
        """The activations, less their best linear prediction from the more important sets."""
        return self._by_block(activations, _Block.residual)

    def passing_on(self, activations: Tensor, zero: Tensor) -> Tensor:
        """The activations, with the gradient that `zero` would have as a change of what is
        `unpredictable`. Such a change also reaches the less important sets that it predicts."""
        return _WithSecondGradient.apply(
            activations, zero, lambda gradient: self._by_block(gradient, _Block.gather)
        )

    def _by_block(self, value: Tensor, change: Callable[["_Block", Tensor], Tensor]) -> Tensor:
        x = value.movedim(self.site.axis, -1).nan_to_num(0, 0, 0)
        if len(self.blocks) == 1:
            return change(self.blocks[0], x).movedim(-1, self.site.axis)
        result = torch.empty_like(x)
        for block in self.blocks:
            result[..., block.indices] = change(block, x[..., block.indices])
        return result.movedim(-1, self.site.axis)


class _WithSecondGradient(torch.autograd.Function):
    """x + A 0, given A's transpose. It spares the product with zeros."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, _: Tensor, transposed: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.transposed = transposed
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, ctx.transposed(gradient), None


class _Block:
    def __init__(self, indices: Tensor, sets: Tensor) -> None:
        self.indices, order = indices.sort()
        self.sets = sets[order]
        self.rows = 0
        self.sums, self.active = torch.zeros(len(sets)), torch.zeros(len(sets))
        self.matrix = torch.zeros(len(sets), len(sets))
        """Sums of products, until `summarise` puts the residual's linear map in their place."""
        self.inverse = torch.empty(0)

    @property
    def _count(self) -> int:
        """An expert that no row chose has moments of zero."""
        return max(1, self.rows)

    def add(self, values: Tensor) -> None:
        self.rows += len(values)
        self.sums += values.sum(0).cpu()
        self.active += (values > 0).sum(0).cpu()
        self.matrix += (values.T @ values).cpu()

    def residual(self, x: Tensor) -> Tensor:
        self.matrix = self.matrix.to(x.device)
        return (x - (self.sums / self._count).to(x.device)) @ self.matrix.T

    def gather(self, gradient: Tensor) -> Tensor:
        self.inverse = self.inverse.to(gradient.device)
        return gradient @ self.inverse

    def summarise(self, importance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The block's n sets; their mean, deviation, active fraction and redundancy (4, n); and
        correlated pairs (2, E). `importance` (S,) orders the sets for `residual`."""
        mean = self.sums / self._count
        covariance = self.matrix / self._count - mean.outer(mean)
        self.matrix, self.inverse = self._residual_map(covariance, importance)

        sets = self.sets[self.sets != PINNED].unique()
        local = torch.where(self.sets == PINNED, PINNED, torch.searchsorted(sets, self.sets))
        copies = collect(torch.ones(len(local)), local, len(sets))

        def averaged(values: Tensor) -> Tensor:
            return collect(values, local, len(sets)) / copies

        covariance = averaged(averaged(covariance).T)
        deviation = covariance.diagonal().clamp_min(0).sqrt()
        correlation = (covariance / deviation.outer(deviation).clamp_min(1e-12)).abs().clamp_max(1)
        strength, index = correlation.fill_diagonal_(0).topk(min(NEIGHBOURS, len(sets)))
        pairs = torch.stack([sets[index], sets[:, None].expand_as(index)])
        values = [
            averaged(mean),
            deviation,
            averaged(self.active / self._count),
            strength[:, :1].flatten(),
        ]
        return sets, torch.stack(values), pairs[:, strength > 0]

    def _residual_map(self, covariance: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
        """With the sets in order of importance and covariance L L^T, this is blockdiag(L) L^-1,
        and its inverse.

        A set is predicted only from those before it. So of two copies, one keeps its worth.
        """
        rank = importance.argsort(descending=True, stable=True).argsort()
        order = torch.where(self.sets == PINNED, -1, rank[self.sets]).argsort(stable=True)
        ordered = covariance[order][:, order].double()
        # With few rows for its width, a block would seem to predict itself.
        ridge = _RIDGE + 0.1 * (len(order) / self._count) ** 2
        typical = (self.sums / self._count).square().mean() * 1e-3 + ordered.diagonal().mean()
        ordered.diagonal().add_(ridge * typical + 1e-20)
        lower, failed = torch.linalg.cholesky_ex(ordered)
        if failed:
            # Rounding swamped the variance, so the channels are constant: only the mean is taken.
            return torch.eye(len(order)), torch.eye(len(order))
        own = lower * (self.sets[order, None] == self.sets[order])
        back = order.argsort()
        mapping, inverse = (
            torch.linalg.solve_triangular(a, b, upper=False, left=False).float()[back][:, back]
            for a, b in ((lower, own), (own, lower))
        )
        return mapping, inverse
