"""The baseline ways to rank channel sets."""

from collections.abc import Callable

import torch
from torch import Tensor

from pruning.methods.channels.analysis import Analysis
from pruning.methods.channels.magnitudes import relative_norms
from pruning.search.damage import with_measured_damage
from pruning.search.scores import per_cost

Scorer = Callable[[Analysis, Tensor], Tensor]
"""Given each set's price (S,), returns its score (S,). The lowest scores go first."""


def fisher(analysis: Analysis, price: Tensor) -> Tensor:
    """The loss that a set prevents, per unit of what it costs."""
    return per_cost(analysis.statistics.fisher, price)


def residual(analysis: Analysis, price: Tensor) -> Tensor:
    """Like `fisher`, for the loss that is left after refit. The GNN starts from this ranking."""
    return per_cost(analysis.statistics.residual_fisher, price)


def measured(analysis: Analysis, price: Tensor) -> Tensor:
    """`residual`, with each family's level set by cutting it."""
    return with_measured_damage(analysis, residual(analysis, price), price)


def l2(analysis: Analysis, price: Tensor) -> Tensor:
    """The norms of the weights that write and read a set, each relative to its layer."""
    written, read = relative_norms(analysis.program, analysis.coupling)
    return torch.hypot(written, read)


def random(analysis: Analysis, price: Tensor) -> Tensor:
    return torch.rand(len(price), generator=torch.Generator().manual_seed(analysis.seed))


BASELINE_SCORERS: dict[str, Scorer] = {
    "fisher": fisher,
    "residual": residual,
    "measured": measured,
    "l2": l2,
    "random": random,
}
