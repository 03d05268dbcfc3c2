"""The layers of a folded program that can be quantized, and what the quantizer says of each."""

import warnings
from collections import defaultdict
from dataclasses import dataclass

from torch import nn

from energy import count_macs
from graphs import Op, Program, WeightLayout, layer_of, weight_layout
from quant.network.quantizer import LayerQuantizer, Quantizer


@dataclass(frozen=True, eq=False)
class Layer:
    """One stored `weight`, and the `calls` that use it. Overrides fix the bits in `overridden`."""

    name: str
    weight: str
    calls: tuple[Op, ...]
    layout: WeightLayout
    elements: int
    macs: int
    quantizer: LayerQuantizer
    overridden: frozenset[str]

    def bias(self, program: Program) -> str | None:
        """The stored bias, if this layer alone reads it."""
        bias = self.calls[0].args[2]
        if bias is None or bias.name not in program.tensors:
            return None
        return bias.name if len(program.users[bias.name]) == len(self.calls) else None


def find_layers(program: Program, model: nn.Module, quantizer: Quantizer) -> list[Layer]:
    """In the order of their first use."""
    calls = defaultdict(list)
    for op in program.ops:
        if weight_layout(op, program) and op.args[1].name in program.tensors:
            calls[op.args[1].name].append(op)
    modules = dict(model.named_modules(remove_duplicate=False))
    owners = [layer_of(ops[0], weight) for weight, ops in calls.items()]
    layers = []
    for owner, (weight, ops) in zip(owners, calls.items(), strict=True):
        # A module with several weights, such as an attention layer, gives each a name of its own.
        name = owner if owner and owners.count(owner) == 1 else weight
        if len(ops) > 1:
            message = f"{name} is used {len(ops)} times. It is quantized once, for all of them."
            warnings.warn(message, stacklevel=2)
        matched = name if quantizer.override_for(name) else owner
        macs = sum(count_macs(op, program, lambda n: program.examples[n].shape) for op in ops)
        layout = weight_layout(ops[0], program)
        assert layout
        layers.append(
            Layer(
                name,
                weight,
                tuple(ops),
                layout,
                program.tensors[weight].numel(),
                macs // len(program.signature.example),
                quantizer.for_layer(modules.get(owner, model), matched),
                frozenset(quantizer.override_for(matched)),
            )
        )
    quantizer.report_unused(list(dict.fromkeys([*(layer.name for layer in layers), *owners])))
    return layers
