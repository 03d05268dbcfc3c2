"""A budget, as plain data, and the one way to meet a cost that has to be measured."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import TypeVar

from mlbase.errors import InputError
from mlbase.progress import track

Plan = TypeVar("Plan")

_ATTEMPTS = 8
_CLOSE_ENOUGH, _JUST_WITHIN = 0.96, 0.99


class UnreachableBudget(InputError):
    """No choice of channels meets the budget. The message gives the best reachable value."""


@dataclass(frozen=True)
class BudgetKind:
    """`keyword` is its argument of `gnnprune.prune`, and `own_keywords` have a use only with it.
    One with no keyword serves only the search.

    Scores are per unit of the cost that it is `priced_by`. If it `is_measured`, no count of the
    kept sets shows that it is met.
    """

    keyword: str
    unit: str
    priced_by: str = "macs"
    is_measured: bool = False
    own_keywords: tuple[str, ...] = ()


KINDS = {
    # Its users want fewer MACs too, so sets are still priced by those.
    "prune": BudgetKind("ratio", "channels"),
    "macs": BudgetKind("max_macs", "MACs"),
    "params": BudgetKind("max_params", "parameters", priced_by="params"),
    "latency": BudgetKind("max_latency", "time", "macs", True, ("latency_table",)),
    "energy": BudgetKind("max_energy", "energy", "macs", True, ("precisions", "hardware")),
    "size": BudgetKind("", "file's size", priced_by="params"),
    "drop": BudgetKind("max_drop", "quality"),
}


@dataclass(frozen=True)
class Budget:
    """Keep at most the fraction `value` of some `kind` of cost.

    For `prune` it is the fraction of the sets to remove, and for `drop` the quality that may be
    lost, which a search over the other kinds meets.
    """

    kind: str
    value: float

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise InputError(f"A budget's kind is one of {', '.join(KINDS)}, not {self.kind!r}.")
        is_number = isinstance(self.value, Real) and not isinstance(self.value, bool)
        if self.kind == "drop" and not (is_number and 0 <= self.value < math.inf):
            raise InputError(
                "max_drop= is 0 or more, in points for a measure in percent, and else in percent "
                f"of the original's value. It cannot be {self.value!r}."
            )
        if not (is_number and 0 < self.kept_fraction <= 1):
            bounds = "from 0 to below 1" if self.kind == "prune" else "above 0 and at most 1"
            raise InputError(f"A {self.kind} budget is a fraction {bounds}, not {self.value!r}.")

    @property
    def unit(self) -> str:
        return KINDS[self.kind].unit

    @property
    def is_measured(self) -> bool:
        return KINDS[self.kind].is_measured

    @property
    def kept_fraction(self) -> float:
        if self.kind == "drop":
            return 1.0
        return 1 - self.value if self.kind == "prune" else self.value

    def limit(self, total: int) -> int:
        # Rounding first keeps 1 - 0.9 from falling just short of a tenth.
        return math.floor(round(self.kept_fraction * total, 6))

    def __str__(self) -> str:
        if self.kind == "drop":
            return f"losing at most {self.value:g} in {self.unit}"
        verb = "removing" if self.kind == "prune" else "keeping at most"
        return f"{verb} {100 * self.value:g}% of the {self.unit}"


def meet(
    limit: float,
    plan: Callable[[float], tuple[Plan, float]],
    measure: Callable[[Plan], float],
    *,
    margin: float = 1.0,
    fills: bool = True,
) -> tuple[Plan, float]:
    """Aim, measure and correct. Returns a plan that is measured within the `limit`, and its cost.
    Failing that, it is the cheapest that was tried.

    `plan` takes an aim, and gives a plan and its predicted cost. The aim is the share `margin` of
    the limit, and moves by what each measurement shows of the prediction's error. If it `fills`
    the budget, it goes on until little is left. If not, the first plan within it will do.
    """
    aim = goal = limit * margin
    target = goal * (1 + (_CLOSE_ENOUGH if fills else _JUST_WITHIN)) / 2
    plans, costs = dict[float, Plan](), dict[float, float]()
    for _ in track(range(_ATTEMPTS), "meeting the budget"):
        candidate, predicted = plan(aim)
        if predicted in costs and (larger := [other for other in costs if other > predicted]):
            # Plans move in steps, so an aim can land on one that was measured already.
            candidate, predicted = plan(min(larger) * (1 - 1e-6))
        if predicted in costs:
            break
        plans[predicted], costs[predicted] = candidate, measure(candidate)
        if fills * _CLOSE_ENOUGH * goal <= costs[predicted] <= goal:
            break
        aim = _next_aim(costs, goal, target)
    met = [[x for x in costs if costs[x] <= bound] for bound in (goal, limit)]
    best = max(met[0] or met[1], default=min(costs, key=costs.__getitem__))
    return plans[best], costs[best]


def _next_aim(measured: dict[float, float], goal: float, target: float) -> float:
    """From predicted costs and their measurements to the prediction that should hit the target."""
    over = min(((p, m) for p, m in measured.items() if m > goal), default=None)
    below = [(p, m) for p, m in measured.items() if m <= goal and (not over or p < over[0])]
    under = max(below, default=None)
    if over and under:
        return under[0] + (over[0] - under[0]) * (target - under[1]) / (over[1] - under[1])
    predicted, actual = over or under or (goal, goal)
    # A cost that no cut removes makes every plain correction fall short, so each is bolder.
    return predicted * math.pow(target / actual, len(measured))
