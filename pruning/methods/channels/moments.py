"""What of each channel that a layer reads the others cannot predict."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from graphs.channels.coupling import PINNED, Site, collect
from mlbase.least_squares import damping
from mlbase.products import columns, linear
from pruning.core.calibration import Covariance

NEIGHBOURS = 4
# Channels are predicted within blocks of this many, which bounds the time.
_BLOCK = 1024


class Moments:
    """Of the activations at one site. `importance` (S,) orders its sets for `unpredictable`."""

    def __init__(self, site: Site, covariance: Covariance, importance: Tensor) -> None:
        self.blocks = []
        for own, matrix in covariance.by_block():
            # A set's indices lie side by side, so that most sets fall within one block.
            for part in site.sets[own].argsort().split(_BLOCK):
                local, indices = part.sort().values, part.sort().values + own.start
                mean, active = covariance.mean.cpu()[indices], covariance.active[indices]
                inside = Covariance(covariance.rows, mean, active, [matrix.cpu()[local][:, local]])
                self.blocks.append(_Block(indices, site.sets[indices], inside, importance))

    def unpredictable(self, x: Tensor) -> Tensor:
        """Activations (..., C), less their best linear prediction from the more important sets."""
        return self._by_block(x, lambda b, own: linear(own - b.mean.to(x), b.residual.to(x)))

    def passed_on(self, gradient: Tensor) -> Tensor:
        """The gradient (..., C) for a change of what is `unpredictable`, which also reaches the
        less important sets that it predicts."""
        return self._by_block(gradient, lambda b, own: linear(own, b.inverse.T.to(gradient)))

    def _by_block(self, x: Tensor, change: Callable[["_Block", Tensor], Tensor]) -> Tensor:
        if len(self.blocks) == 1:
            return change(self.blocks[0], x)
        parts = torch.cat([change(block, columns(x, block.indices)) for block in self.blocks], -1)
        return columns(parts, torch.cat([block.indices for block in self.blocks]).argsort())


class _Block:
    """With its sets in order of importance and a covariance of L L^T, the map to the `residual` is
    blockdiag(L) L^-1. A set is predicted only from those before it, so of two copies one keeps its
    worth."""

    def __init__(self, indices: Tensor, sets: Tensor, own: Covariance, importance: Tensor) -> None:
        self.indices, self.mean, self.summary = indices, own.mean, _summary(sets, own)
        rank = importance.argsort(descending=True, stable=True).argsort()
        order = torch.where(sets == PINNED, -1, rank[sets]).argsort(stable=True)
        ordered = own.blocks[0][order][:, order].double()
        ordered.diagonal().add_(damping(ordered.diagonal(), own.mean, own.rows))
        lower, failed = torch.linalg.cholesky_ex(ordered)
        # If rounding swamped the variance, the channels are constant: only the mean is taken.
        lower = torch.eye(len(order)) if failed else lower
        diagonal, back = lower * (sets[order, None] == sets[order]), order.argsort()
        self.residual = torch.linalg.solve_triangular(
            lower, diagonal, upper=False, left=False
        ).float()[back][:, back]

    @cached_property
    def inverse(self) -> Tensor:
        return torch.linalg.inv(self.residual.double()).float()


def _summary(per_index: Tensor, own: Covariance) -> tuple[Tensor, Tensor, Tensor]:
    """A block's n sets; their mean, deviation, active fraction and redundancy (4, n); and strongly
    correlated pairs (2, E)."""
    sets = per_index[per_index != PINNED].unique()
    local = torch.where(per_index == PINNED, PINNED, torch.searchsorted(sets, per_index))
    copies = collect(torch.ones(len(local)), local, len(sets))

    def averaged(values: Tensor) -> Tensor:
        return collect(values, local, len(sets)) / copies

    covariance = averaged(averaged(own.blocks[0]).T)
    deviation = covariance.diagonal().clamp_min(0).sqrt()
    correlation = (covariance / deviation.outer(deviation).clamp_min(1e-12)).abs().clamp_max(1)
    strength, index = correlation.fill_diagonal_(0).topk(min(NEIGHBOURS, len(sets)))
    pairs = torch.stack([sets[index], sets[:, None].expand_as(index)])
    values = [averaged(own.mean), deviation, averaged(own.active), strength[:, :1].flatten()]
    return sets, torch.stack(values), pairs[:, strength > 0]
