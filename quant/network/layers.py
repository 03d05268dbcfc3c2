"""The layers of a folded program that can be quantized, and what the quantizer says of each."""

import warnings
from collections import defaultdict
from dataclasses import dataclass, replace

from torch import nn

from energy.macs import example_macs
from graphs.channels.coupling import layer_of
from graphs.ir.kinds import MATRIX_PRODUCTS
from graphs.ir.layers import WeightLayout, weight_layout
from graphs.ir.program import Op, Program, Ref
from quant.network.quantizer import LayerQuantizer, Quantizer

NIBBLE_BITS = 4


@dataclass(frozen=True, eq=False)
class Layer:
    """One stored `weight`, and the `calls` that multiply by it: none, for an embedding table that
    is only looked up. Overrides fix the bits in `overridden`.

    With a `block` size, a matrix of 4 bits or fewer gets a scale for each block of each row. So
    does one of any width whose input `has_outliers`.
    """

    name: str
    weight: str
    calls: tuple[Op, ...]
    layout: WeightLayout
    elements: int
    macs: int
    quantizer: LayerQuantizer
    overridden: frozenset[str]
    block: int | None = None
    has_outliers: bool = False

    @property
    def is_matrix(self) -> bool:
        return all(op.kind in MATRIX_PRODUCTS for op in self.calls)

    def block_at(self, bits: int | None) -> int | None:
        return self.block if bits and (bits <= NIBBLE_BITS or self.has_outliers) else None

    def bias(self, program: Program) -> str | None:
        """The stored bias, if this layer alone reads it."""
        bias = self.calls[0].args[2] if self.calls else None
        if bias is None or bias.name not in program.tensors:
            return None
        return bias.name if len(program.users[bias.name]) == len(self.calls) else None


def find_layers(
    program: Program, model: nn.Module, quantizer: Quantizer, block: int | None = None
) -> list[Layer]:
    """In the order of their first use."""
    uses = defaultdict(list)
    for op in program.ops:
        if op.kind == "embedding" and op.args[0].name in program.tensors:
            uses[op.args[0].name].append(op)
        elif weight_layout(op, program) and op.args[1].name in program.tensors:
            uses[op.args[1].name].append(op)
    modules = dict(model.named_modules(remove_duplicate=False))
    calls = {weight: [op for op in ops if op.kind != "embedding"] for weight, ops in uses.items()}
    # A table that is tied to an output layer goes by that layer's name.
    owners = [layer_of((calls[weight] or ops)[0], weight) for weight, ops in uses.items()]
    layers = []
    for owner, (weight, ops) in zip(owners, calls.items(), strict=True):
        # A module with several weights, such as an attention layer, gives each a name of its own.
        name = owner if owner and owners.count(owner) == 1 else weight
        if len(ops) > 1:
            message = f"{name} is used {len(ops)} times. It is quantized once, for all of them."
            warnings.warn(message, stacklevel=2)
        matched = name if quantizer.override_for(name) else owner
        macs = sum(example_macs(op, program) for op in ops)
        own = quantizer.for_layer(modules.get(owner, model), matched)
        layer = Layer(
            name,
            weight,
            tuple(ops),
            layout_of(program, weight),
            program.tensors[weight].numel(),
            macs // len(program.signature.example),
            # Only products saturate.
            own if ops else replace(own, full_range=True),
            frozenset(quantizer.override_for(matched)),
        )
        layers.append(replace(layer, block=block) if layer.is_matrix and own.is_plain else layer)
    quantizer.report_unused(list(dict.fromkeys([*(layer.name for layer in layers), *owners])))
    return layers


def layout_of(program: Program, weight: str) -> WeightLayout:
    """That of the first layer to multiply by the weight. A table has a scale for each row."""
    calls = (op for op in program.users[weight] if op.args[1:2] == (Ref(weight),))
    return next(filter(None, (weight_layout(op, program) for op in calls)), WeightLayout(-1))
