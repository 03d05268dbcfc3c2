"""From scores to the sets that stay."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from graphs.channels.coupling import Coupling, survivors
from mlbase.errors import InputError
from mlbase.io.files import read_tensors, reading, write_tensors
from pruning.core.budget import Budget, UnreachableBudget
from pruning.core.costs import Cost
from pruning.core.methods import Plan


@dataclass(frozen=True, eq=False)
class Choice:
    """The mask (S,) of `kept` sets, and the additions whose residual `branches` go.

    For time or energy, `achieved` is the fraction of the original's, and `basis` says how that
    is known. `plans` are those of the other methods, by name.
    """

    kept: Tensor
    branches: tuple[str, ...] = ()
    achieved: float | None = None
    basis: str = ""
    plans: Mapping[str, Plan] = field(default_factory=dict)

    def write(self, path: Path) -> None:
        details = {"branches": self.branches, "achieved": self.achieved, "basis": self.basis}
        write_tensors(path, "choice", {"kept": self.kept}, plans=self.plans, **details)

    @classmethod
    def read(cls, path: Path) -> "Choice":
        tensors, details = read_tensors(path, "choice")
        with reading(path):
            figures = details["achieved"], details["basis"], details.get("plans", {})
            return cls(tensors["kept"], tuple(details["branches"]), *figures)


def check_scores(scores: Tensor, coupling: Coupling) -> None:
    if scores.shape != (coupling.count,) or scores.isnan().any():
        raise InputError(f"A scorer must give {coupling.count} scores, none of them NaN.")


def choose(scores: Tensor, coupling: Coupling, cost: Cost, budget: Budget) -> Tensor:
    """The mask (S,) of kept sets: the lowest scores go, until the budget is just met."""
    check_scores(scores, coupling)
    kept = cut_to_limit(scores, coupling, cost, budget.limit(cost.total))
    if cost(kept) > budget.limit(cost.total):
        raise unreachable(coupling, budget, cost(kept) / cost.total)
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


def unreachable(
    coupling: Coupling, budget: Budget, least: float, rule: str = ""
) -> UnreachableBudget:
    """`least` is the smallest fraction that can be kept, under the `rule` for widths."""
    # Rounded towards the side that can be met.
    kept = math.ceil(round(10_000 * least, 6)) / 10_000
    best = f"the most is {1 - kept:.4g}" if budget.kind == "prune" else f"the least is {kept:.4g}"
    reasons = "".join(f"\n  {pin}" for pin in coupling.pins[:8])
    left = "within max_layer_ratio" if coupling.floors else "with a channel left per layer"
    return UnreachableBudget(
        f"The budget of {budget} cannot be met: {best}, {rule or left}.{reasons}"
    )
