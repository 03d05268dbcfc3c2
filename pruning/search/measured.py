"""Time and energy as functions of the widths. Both are models, which a measurement corrects."""

from dataclasses import replace

import torch
from torch import Tensor

from energy.counts import Counts
from energy.hardware import HardwareModel
from graphs.channels.coupling import PINNED, Coupling
from graphs.ir.kinds import COPIES, RESHAPES
from graphs.ir.layers import weight_layout
from graphs.ir.program import Program
from graphs.runtime.latency import LatencyTable
from graphs.runtime.probes import Probe
from mlbase.batches import tensors_in
from pruning.core.costs import Term, mac_products

# The time outside the weighted layers is shared out by these rough equivalents of moving a value.
_VALUES_PER_CALL = 2048
_MACS_PER_VALUE = 20
_LEAST_REMAINDER = 0.02


def latency_terms(
    table: LatencyTable, program: Program, coupling: Coupling, integer: LatencyTable | None = None
) -> list[Term]:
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
            axes = tuple(_sets_on(name, layout.channel_axis, program, coupling) for name in names)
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
    return (
        layers
        + rounded
        + [Term.product(owner, unit * amount, axes) for owner, amount, axes in others]
    )


def energy_terms(
    counts: Counts, hardware: HardwareModel, program: Program, coupling: Coupling
) -> list[Term]:
    """Moving a value follows that value's width. The weights and arithmetic follow the MACs."""
    terms = []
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
    return terms


def _axes(name: str, coupling: Coupling) -> list[Tensor]:
    return list(coupling.axes.get(name, {}).values())


def _sets_on(name: str, axis: int, program: Program, coupling: Coupling) -> Tensor:
    shape = program.examples[name].shape
    return coupling.axes.get(name, {}).get(axis % len(shape), torch.full((shape[axis],), PINNED))
