"""The layers of a folded program that can be quantized, and what the quantizer says of each."""

import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from energy.macs import example_macs, recurrent_matrices
from graphs.channels.coupling import layer_of
from graphs.ir.kinds import MATRIX_PRODUCTS
from graphs.ir.layers import WeightLayout, weight_layout
from graphs.ir.program import Op, Program, Ref
from pruning.stubs import stubs_in
from quant.network.quantizer import BIT_KEYS, LayerQuantizer, Quantizer

NIBBLE_BITS = 4
LOOK_UPS = {"embedding", "embedding_bag"}


@dataclass(frozen=True, eq=False)
class Layer:
    """One stored `weight`, and the `calls` that multiply by it: none, for an embedding table that
    is only looked up, or a matrix inside a recurrence. Overrides fix the bits in `overridden`.

    With a `block` size, a matrix of 4 bits or fewer gets a scale for each block of each row. So
    does one of any width that `needs_blocks`, as for outliers in its input.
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
    needs_blocks: bool = False

    @property
    def is_matrix(self) -> bool:
        return all(op.kind in MATRIX_PRODUCTS for op in self.calls)

    def block_at(self, bits: int | None) -> int | None:
        return self.block if bits and (bits <= NIBBLE_BITS or self.needs_blocks) else None

    def switched(self, **switches: Any) -> "Layer":
        """With these fields of its quantizer."""
        return replace(self, quantizer=replace(self.quantizer, **switches))

    def in_float(self, keys: Collection[str]) -> "Layer":
        """With those tensors in float, by their `BIT_KEYS`, but for any that an override fixes."""
        widths = {BIT_KEYS[key]: None for key in keys if key not in self.overridden}
        own = replace(self.quantizer, bits=replace(self.quantizer.bits, **widths))
        return replace(self, quantizer=own, overridden=self.overridden.union(keys))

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
        if op.kind in LOOK_UPS and op.args[0].name in program.tensors:
            uses[op.args[0].name].append(op)
        elif weight_layout(op, program) and op.args[1].name in program.tensors:
            uses[op.args[1].name].append(op)
        for matrix in (x.name for x in recurrent_matrices(op, program)):
            if matrix in program.tensors:
                uses[matrix].append(op)
    modules = dict(model.named_modules(remove_duplicate=False))
    calls = {name: [op for op in ops if weight_layout(op, program)] for name, ops in uses.items()}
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
        own = quantizer.for_layer(modules.get(owner, model), matched)
        macs = sum(example_macs(op, program) * share for op, share in shares(program, weight))
        overridden = frozenset(quantizer.override_for(matched))
        if recurs := bool(macs and not ops):
            # The runtime's integer recurrence takes one range over the whole batch.
            own = replace(own, bits=replace(own.bits, activations=None))
            overridden |= {"bits_activations"}
        layer = Layer(
            name,
            weight,
            tuple(ops),
            layout_of(program, weight),
            program.tensors[weight].numel(),
            int(macs) // len(program.signature.example),
            # Only integer products saturate.
            own if ops else replace(own, full_range=True),
            overridden,
        )
        has_blocks = layer.is_matrix and own.is_plain and not recurs
        layers.append(replace(layer, block=block) if has_blocks else layer)
    names = list(dict.fromkeys([*(layer.name for layer in layers), *owners]))
    quantizer.check_all_used(names, is_cut=bool(stubs_in(model)))
    return layers


def shares(program: Program, weight: str) -> Iterator[tuple[Op, float]]:
    """The operators that multiply by the weight, each with the weight's share of its work."""
    for op in program.users[weight]:
        if Ref(weight) in (matrices := recurrent_matrices(op, program)):
            total = sum(matrix.numel() for matrix in program.example(matrices))
            yield op, program.examples[weight].numel() / total
        elif weight_layout(op, program) and op.args[1] == Ref(weight):
            yield op, 1


def layout_of(program: Program, weight: str) -> WeightLayout:
    """That of the first layer to multiply by the weight. A table has a scale for each row."""
    calls = (op for op in program.users[weight] if op.args[1:2] == (Ref(weight),))
    return next(filter(None, (weight_layout(op, program) for op in calls)), WeightLayout(-1))
