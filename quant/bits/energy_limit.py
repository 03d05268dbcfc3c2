"""A budget of energy, in the integer program's terms."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from energy.counts import Counts
from energy.hardware import HardwareModel
from graphs.ir.program import Program
from quant.bits.allocation import Problem
from quant.network.layers import Layer, shares
from quant.network.quantizer import QBits


@dataclass(frozen=True)
class EnergyLimit:
    """At most `fraction` of `original_pj`, which is the float network's before any cut."""

    hardware: HardwareModel
    original_pj: float
    fraction: float
    unit = "energy"

    def resize(
        self,
        problem: Problem,
        program: Program,
        counts: Counts,
        layers: Sequence[Layer],
        choices: Mapping[str, Mapping[int, QBits]],
    ) -> Problem:
        """The problem with sizes in pJ. `counts` are of the network at the base precision."""
        counted = {layer.op: layer for layer in counts.layers}
        options, fixed = {}, sum(map(self.hardware.energy_pj, counts.layers))
        for layer in (layer for layer in layers if layer.name in choices):
            calls = [
                (counted[op.name], x)
                for op, x in shares(program, layer.weight)
                if op.name in counted
            ]
            sizes = {
                precision: sum(
                    share * self.hardware.energy_pj(call.at_bits(precision, bits.activations))
                    for call, share in calls
                )
                for precision, bits in choices[layer.name].items()
            }
            own = problem.options[layer.name]
            options[layer.name] = {x: replace(own[x], size=math.ceil(sizes[x])) for x in own}
            fixed -= next(iter(sizes.values()))
        return Problem(
            options, math.floor(self.original_pj), math.ceil(fixed), "An energy fraction"
        )
