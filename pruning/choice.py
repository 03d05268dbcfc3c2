"""From scores to the sets that stay."""

import math
from bisect import bisect_left

import torch
from torch import Tensor

from graphs import PINNED, Coupling, spread
from pruning.budget import Budget, Cost, UnreachableBudget
from trainloop import InputError


def choose(scores: Tensor, coupling: Coupling, cost: Cost, budget: Budget) -> Tensor:
    """The mask (S,) of kept sets: the lowest scores go, until the budget is just met."""
    if scores.shape != (coupling.count,) or scores.isnan().any():
        raise InputError(f"A scorer must give {coupling.count} scores, none of them NaN.")
    kept = cut_to_limit(scores, coupling, cost, budget.limit(cost.total))
    if cost(kept) > budget.limit(cost.total):
        raise UnreachableBudget(_unreachable(coupling, cost, budget, cost(kept)))
    return kept


def cut_to_limit(scores: Tensor, coupling: Coupling, cost: Cost, limit: float) -> Tensor:
    """Like `choose`, but where the limit is out of reach it removes all that it may."""
    scores = scores.detach().cpu()
    removable = ~survivors(scores, coupling)
    order = scores.argsort(stable=True)
    order = order[removable[order]]

    def without(count: int) -> Tensor:
        return torch.ones_like(removable).index_fill(0, order[:count], False)

    return without(bisect_left(range(len(order)), True, key=lambda n: cost(without(n)) <= limit))


def survivors(scores: Tensor, coupling: Coupling) -> Tensor:
    """The mask (S,) of the best sets on their axes, which stay so that no tensor is emptied and
    no floor is broken."""
    stays = torch.zeros(coupling.count, dtype=torch.bool)
    for sets, least in coupling.floors:
        if (missing := least - int(spread(stays, sets, True).sum())) > 0:
            undecided = sets[~spread(stays, sets, True)]
            stays[undecided[scores[undecided].argsort(descending=True, stable=True)[:missing]]] = (
                True
            )
    for sets in sorted(coupling.distinct_axes, key=len):
        if (sets != PINNED).all() and not stays[sets].any():
            stays[sets[scores[sets].argmax()]] = True
    return stays


def check_reachable(coupling: Coupling, cost: Cost, budget: Budget) -> None:
    """Raise `UnreachableBudget` before any scoring, if even the cheapest sets cost too much."""
    choose(-cost.per_set, coupling, cost, budget)


def _unreachable(coupling: Coupling, cost: Cost, budget: Budget, least: int) -> str:
    # Rounded towards the side that can be met.
    kept = math.ceil(10_000 * least / cost.total) / 10_000
    best = f"the most is {1 - kept:.4g}" if budget.kind == "prune" else f"the least is {kept:.4g}"
    reasons = "".join(f"\n  {pin}" for pin in coupling.pins[:8])
    left = "within max_layer_ratio" if coupling.floors else "with a channel left per layer"
    return f"The budget of {budget} cannot be met: {best}, {left}.{reasons}"
