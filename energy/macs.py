"""Multiply-accumulates of one operator."""

import math
from collections.abc import Callable

from graphs import (
    CONVOLUTIONS,
    RECURRENCES,
    TRANSPOSED_CONVOLUTIONS,
    Op,
    Program,
    Ref,
    contraction_of,
)

# As in a spectral norm. torch's own counter leaves them out too.
_VECTOR_PRODUCTS = ("mv", "dot", "vdot")

Factor = tuple[str, int]
"""A value's name, and one of its axes."""


def mac_terms(op: Op, program: Program) -> list[list[Factor]]:
    """The MACs for a whole batch are a sum of terms, each the product of some axes' sizes."""

    def axes(value: Ref | Op, part: slice = slice(None)) -> list[Factor]:
        return [(value.name, axis) for axis in range(program.examples[value.name].ndim)[part]]

    last, leading = slice(-1, None), slice(-1)
    if op.kind in CONVOLUTIONS:
        return [axes(op) + axes(op.args[1], slice(1, None))]
    if op.kind in TRANSPOSED_CONVOLUTIONS:
        return [axes(op.args[0]) + axes(op.args[1], slice(1, None))]
    if op.kind in ("linear", "linear_t"):
        return [axes(op) + axes(op.args[0], last)]
    if op.kind == "scaled_dot_product_attention":
        keys = axes(op.args[1], slice(-2, -1))
        return [axes(op, leading) + axes(op.args[0], last) + keys, axes(op) + keys]
    if op.kind.removesuffix("_cell") in RECURRENCES:
        stored = op.argument("params") or op.args[2:4]
        weights = [weight for weight in stored if program.example(weight).ndim == 2]
        return [axes(op.args[0], leading) + axes(weight) for weight in weights]
    if op.kind not in _VECTOR_PRODUCTS and (product := contraction_of(op, program)):
        summed = {
            label: (operand.name, axis)
            for operand, labels in product.operands
            for axis, label in enumerate(labels)
            if label not in product.result and program.example(operand).shape[axis] > 1
        }
        return [axes(op) + list(summed.values())] if len(product.operands) > 1 else []
    return []


def count_macs(op: Op, program: Program, shape_of: Callable[[str], tuple[int, ...]]) -> int:
    """MACs for the batch at which `shape_of` gives each value's shape."""
    terms = mac_terms(op, program)
    return sum(math.prod(shape_of(name)[axis] for name, axis in term) for term in terms)


def samples_in(op: Op, program: Program, batch_size: int) -> int:
    """How many samples share the operator's work. One that reads no input costs a lone sample as
    much as a batch, and is counted so."""
    return batch_size if op.name in program.activations else 1
