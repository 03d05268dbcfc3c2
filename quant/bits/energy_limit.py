"""A budget of energy, in the integer program's terms."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from energy.counts import Counts
from energy.hardware import HardwareModel
from quant.bits.allocation import Problem
from quant.network.layers import Layer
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
        counts: Counts,
        layers: Sequence[Layer],
        choices: Mapping[str, Mapping[int, QBits]],
    ) -> Problem:
        """The problem with sizes in pJ. `counts` are of the network at any one precision."""
        others = {layer.op: layer for layer in counts.layers}
        options = {}
        for layer in (layer for layer in layers if layer.name in choices):
            calls = [others.pop(op.name) for op in layer.calls if op.name in others]
            options[layer.name] = dict(problem.options[layer.name])
            for precision, bits in choices[layer.name].items():
                at_bits = (call.at_bits(precision, bits.activations) for call in calls)
                size = math.ceil(sum(map(self.hardware.energy_pj, at_bits)))
                options[layer.name][precision] = replace(options[layer.name][precision], size=size)
        fixed = math.ceil(sum(map(self.hardware.energy_pj, others.values())))
        return Problem(options, math.floor(self.original_pj), fixed, "An energy fraction")
