"""Correcting importances for the luck of a small sample."""

from bisect import bisect_left
from collections.abc import Iterable

import torch
from torch import Tensor

FOLDS = 4
# The least still keeps a family in order, and its dead sets last.
_POWERS = [hundredths / 100 for hundredths in range(100, 9, -1)]


def shrink(folds: Tensor, families: Iterable[Tensor]) -> Tensor:
    """The sum (S,) of importances (FOLDS, S) from disjoint samples, with less spread per family.

    A set that serves rare inputs looks idle if the sample lacks them, so the sets that look least
    important are worth more than they seem. Within a family, F_i becomes c F_i^p, which keeps the
    order, and c keeps the total. The power p <= 1 is the one that gives the lower half the share
    that it holds on samples which did not choose it.
    """
    result = folds.sum(0)
    for sets in families:
        family = folds[:, sets].double()
        result[sets] = _flattened(family.sum(0), _held_out_share(family)).to(result)
    return result


def _held_out_share(folds: Tensor) -> float:
    """The mean share in each fold of the sets that the other folds put in the lower half."""
    shares = [
        _lower_share(fold, by=others)
        for fold, others in zip(folds, folds.sum(0) - folds, strict=True)
        if fold.any() and others.any()
    ]
    return sum(shares) / max(1, len(shares))


def _flattened(values: Tensor, share: float) -> Tensor:
    if not share:
        return values
    index = bisect_left(_POWERS[:-1], share, key=lambda p: _lower_share(values**p, by=values))
    powered = values ** _POWERS[index]
    return powered * values.sum() / powered.sum()


def _lower_share(values: Tensor, by: Tensor) -> float:
    lower = torch.argsort(by, stable=True)[: len(by) // 2]
    return float(values[lower].sum() / values.sum())
