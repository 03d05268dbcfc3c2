"""The integer program that gives each layer its bits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import pulp

from energy import FLOAT_BITS
from trainloop import InputError

_SMALLEST_RISE = 1e-6
# HiGHS calls wrong answers optimal when costs lie near its tolerances, so they are scaled up.
_LARGEST_COST = 1e4
_ATTEMPTS = 100


@dataclass(frozen=True)
class Sensitivity:
    """A layer's number of weights, and its rise in loss at each precision, the base one first."""

    layer: str
    elements: int
    rises: Mapping[int, float]

    def cost(self, bits: int) -> float:
        """Leaving the base precision is never free, whatever the noise in a measurement says."""
        return 0.0 if bits == next(iter(self.rises)) else max(self.rises[bits], _SMALLEST_RISE)


def allocate(layers: Sequence[Sensitivity], compression: float) -> dict[str, int]:
    """One precision per layer: minimise sum(cost) with sum(elements * bits) <= C * fp32 bits."""
    float_bits = FLOAT_BITS * sum(layer.elements for layer in layers)
    budget = math.floor(Fraction(str(compression)) * float_bits)
    smallest = sum(layer.elements * min(layer.rises) for layer in layers)
    if smallest > budget:
        raise InputError(
            f"A compression of {compression:g} cannot be met: the smallest is "
            f"{smallest / float_bits:g}."
        )

    problem = pulp.LpProblem("bits", pulp.LpMinimize)
    picks = {
        (index, bits): problem.add_variable(f"pick_{index}_{bits}", cat="Binary")
        for index, layer in enumerate(layers)
        for bits in layer.rises
    }
    costs = {(index, bits): layers[index].cost(bits) for index, bits in picks}
    sizes = {(index, bits): layers[index].elements * bits for index, bits in picks}
    scale = _LARGEST_COST / (max(costs.values()) or 1)
    problem += pulp.lpSum(scale * costs[key] * pick for key, pick in picks.items())
    problem += pulp.lpSum(sizes[key] / budget * pick for key, pick in picks.items()) <= 1
    for index, layer in enumerate(layers):
        problem += pulp.lpSum(picks[index, bits] for bits in layer.rises) == 1

    solver = pulp.HiGHS(msg=False, gapRel=0, gapAbs=0, mip_feasibility_tolerance=1e-9)
    for _ in range(_ATTEMPTS):
        problem.solve(solver)
        chosen = [key for key, pick in picks.items() if (pick.value() or 0) > 0.5]
        if len(chosen) != len(layers):
            break
        if sum(sizes[key] for key in chosen) <= budget:
            return {layers[index].layer: bits for index, bits in chosen}
        # Within the solver's tolerance, but over the budget in integers: rule this answer out.
        problem += pulp.lpSum(picks[key] for key in chosen) <= len(layers) - 1
    raise RuntimeError("HiGHS found no bit widths within a budget that can be met.")
