"""Time and energy as functions of the widths. Both are models, which a measurement corrects."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from energy.counts import Counts
from energy.hardware import HardwareModel
from graphs.channels.coupling import Coupling
from graphs.ir.kinds import COPIES, RESHAPES
from graphs.ir.layers import weight_layout
from graphs.ir.program import Program
from graphs.runtime.latency import LatencyTable
from graphs.runtime.probes import Probe
from mlbase.batches import tensors_in
from pruning.core.costs import Cost, Term, mac_products, sets_on

# The time outside the weighted layers is shared out by these rough equivalents of moving a value.
_VALUES_PER_CALL = 2048
_MACS_PER_VALUE = 20
_LEAST_REMAINDER = 0.02


def latency_cost(
    table: LatencyTable, program: Program, coupling: Coupling, integer: LatencyTable | None = None
) -> Cost:
    """Weighted layers take their times from the table, and the rest share what is left.

    With an `integer` table too, the terms are the float file's time plus the 8-bit file's. The rest
    is taken to be as slow in both.
    """
    layers, rounded, others = [], [], []
    for op in program.ops:
        if (probe := Probe.of(op, program, table.batch, table.integer)) and (
            layout := weight_layout(op, program)
        ):
            names = (op.args[0].name, op.name)
            axes = tuple(sets_on(name, layout.channel_axis, program, coupling) for name in names)
            layers.append(Term(op.name, axes, table.cost_of(probe)))
            if integer and (probe := Probe.of(op, program, table.batch, integer=True)):
                rounded.append(Term(op.name, axes, integer.cost_of(probe)))
        elif op.name in program.activations and op.kind not in RESHAPES | COPIES:
            written = sum(x.numel() for x in tensors_in(program.examples[op.name]))
            values = written / len(program.signature.example)
            others += [
                (op.name, _VALUES_PER_CALL / table.batch, []),
                (op.name, values, _axes(op.name, coupling)),
            ]
            others += [
                (op.name, macs / _MACS_PER_VALUE, axes)
                for macs, axes in mac_products(op, program, coupling)
            ]
    left = max(table.whole_ms - sum(t.full for t in layers), _LEAST_REMAINDER * table.whole_ms)
    unit = (2 if integer else 1) * left / max(1, sum(amount for _, amount, _ in others))
    rest = [Term.product(owner, unit * amount, axes) for owner, amount, axes in others]

    def of_layers(probes: Sequence[Probe]) -> list[float]:
        times = (own.times(probes) for own in (table, integer) if own)
        return list(map(sum, zip(*times, strict=True)))

    return Cost.whole(layers + rounded + rest, coupling, of_layers)


def energy_cost(
    counts: Counts, hardware: HardwareModel, program: Program, coupling: Coupling
) -> Cost:
    """Moving a value follows that value's width. The weights and arithmetic follow the MACs."""
    terms, arithmetic, traffic = [], np.zeros(2), np.zeros(2)
    for layer in counts.layers:
        op, energy = program.op(layer.op), hardware.energy_pj(layer)
        products = mac_products(op, program, coupling)
        if not layer.macs:
            terms.append(Term.product(op.name, energy, _axes(op.name, coupling)))
            continue
        idle = replace(
            layer, macs=0, mac=0, sac=None, weights=0, parameters=0, nonzero_parameters=0
        )
        moving = min(hardware.energy_pj(idle), energy)
        for name, values in ((op.reads[0], layer.inputs), (op.name, layer.outputs)):
            share = values / (layer.inputs + layer.outputs)
            terms.append(Term.product(op.name, moving * share, _axes(name, coupling)))
        unit = (energy - moving) / sum(macs for macs, _ in products)
        terms += [Term.product(op.name, unit * macs, axes) for macs, axes in products]
        arithmetic += energy - moving, layer.macs
        traffic += moving, layer.inputs + layer.outputs
    per_mac, per_value = (spent / max(1, count) for spent, count in (arithmetic, traffic))
    return Cost.whole(
        terms, coupling, lambda probes: [per_mac * x.macs + per_value * x.moved for x in probes]
    )


def _axes(name: str, coupling: Coupling) -> list[Tensor]:
    return list(coupling.axes.get(name, {}).values())
