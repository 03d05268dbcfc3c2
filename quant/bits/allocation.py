"""The integer program that gives each layer its bits."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import pulp

from mlbase.errors import InputError

SMALLEST_RISE = 1e-6
# HiGHS calls wrong answers optimal when costs lie near its tolerances, so they are scaled up.
_LARGEST_COST = 1e4
_ATTEMPTS = 100
_DRAWS_PER_POLICY = 10


@dataclass(frozen=True)
class Option:
    """What a precision costs a layer in quality, and takes of the budget."""

    cost: float
    size: int


@dataclass(frozen=True)
class Problem:
    """Each layer's options by precision. Sizes are judged against `float_size`, that of fp32.
    `fixed_size` is taken by layers that have no choice."""

    options: Mapping[str, Mapping[int, Option]]
    float_size: int
    fixed_size: int = 0
    budget_name: str = "A compression"

    def compression(self, policy: Mapping[str, int]) -> float:
        used = sum(self.options[layer][bits].size for layer, bits in policy.items())
        return (self.fixed_size + used) / self.float_size

    def cost(self, policy: Mapping[str, int]) -> float:
        return sum(self.options[layer][bits].cost for layer, bits in policy.items())

    @property
    def smallest(self) -> float:
        """The least compression, rounded up so that it can be met."""
        return math.ceil(Fraction(self._least + self.fixed_size, self.float_size) * 10**6) / 10**6

    def room(self, compression: float) -> int:
        """The size that the free layers may take. Raises an error if that is too little."""
        room = math.floor(Fraction(str(compression)) * self.float_size) - self.fixed_size
        if self._least > room:
            raise InputError(
                f"{self.budget_name} of {compression:g} cannot be met: "
                f"the smallest is {self.smallest:g}."
            )
        return room

    @property
    def _least(self) -> int:
        return sum(min(x.size for x in options.values()) for options in self.options.values())


def allocate(problem: Problem, compression: float) -> dict[str, int]:
    """One precision per layer: the least summed cost whose summed size is within the budget."""
    room = problem.room(compression)
    options = {(n, bits): x for n, own in problem.options.items() for bits, x in own.items()}
    if not options:
        return {}
    program = pulp.LpProblem("bits", pulp.LpMinimize)
    picks = {key: program.add_variable(f"pick_{i}", cat="Binary") for i, key in enumerate(options)}
    scale = _LARGEST_COST / (max(option.cost for option in options.values()) or 1)
    program += pulp.lpSum(scale * options[key].cost * pick for key, pick in picks.items())
    program += (
        pulp.lpSum(options[key].size / max(room, 1) * pick for key, pick in picks.items()) <= 1
    )
    for layer, own in problem.options.items():
        program += pulp.lpSum(picks[layer, bits] for bits in own) == 1

    solver = pulp.HiGHS(msg=False, gapRel=0, gapAbs=0, mip_feasibility_tolerance=1e-9)
    for _ in range(_ATTEMPTS):
        program.solve(solver)
        chosen = [key for key, pick in picks.items() if (pick.value() or 0) > 0.5]
        if len(chosen) != len(problem.options):
            break
        if sum(options[key].size for key in chosen) <= room:
            return dict(chosen)
        # Within the solver's tolerance, but over the budget in integers: rule this answer out.
        program += pulp.lpSum(picks[key] for key in chosen) <= len(chosen) - 1
    raise RuntimeError("HiGHS found no bit widths within a budget that can be met.")


def distinct_policies(
    problem: Problem, compression: float, *, count: int, sigma: float, seed: int
) -> Sequence[dict[str, int]]:
    """The optimum, then other optima with each cost times 1 + sigma N(0, 1).

    There may be fewer than `count`: the search gives up after ten draws for each one asked.
    """
    draw, policies = random.Random(seed), [allocate(problem, compression)]

    def noisy(option: Option) -> Option:
        cost = max(option.cost * draw.gauss(1, sigma), SMALLEST_RISE)
        return replace(option, cost=cost) if option.cost else option

    for _ in range(_DRAWS_PER_POLICY * count if sigma else 0):
        if len(policies) == count:
            break
        options = {n: {b: noisy(x) for b, x in own.items()} for n, own in problem.options.items()}
        if (policy := allocate(replace(problem, options=options), compression)) not in policies:
            policies.append(policy)
    return policies
