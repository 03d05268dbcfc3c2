"""Multiply-accumulates of one operator."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from graphs.ir.contractions import contraction_of
from graphs.ir.kinds import CONVOLUTIONS, RECURRENCES, TRANSPOSED_CONVOLUTIONS
from graphs.ir.program import Op, Program, Ref
from graphs.ir.runner import run
from mlbase.batches import Batch, tensors_in

# As in a spectral norm. torch's own counter leaves them out too.
_VECTOR_PRODUCTS = ("mv", "dot", "vdot")
_OTHER_PRODUCTS = re.compile(r"mm($|_)|matmul|conv(olution|_)|linear$|_dot$|[cp]dist|attention|rnn")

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
    if op.kind == "bilinear":
        return [axes(op) + axes(op.args[2], slice(1, None))]
    if op.kind == "scaled_dot_product_attention":
        keys = axes(op.args[1], slice(-2, -1))
        return [axes(op, leading) + axes(op.args[0], last) + keys, axes(op) + keys]
    if weights := recurrent_matrices(op, program):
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


def recurrent_matrices(op: Op, program: Program) -> list[Ref]:
    """The matrices of a recurrent layer or cell. Any other operator has none."""
    if op.kind.removesuffix("_cell") not in RECURRENCES:
        return []
    stored = op.argument("params") or op.args[2:4]
    return [weight for weight in stored if program.example(weight).ndim == 2]


def count_macs(op: Op, program: Program, shape_of: Callable[[str], tuple[int, ...]]) -> int:
    """MACs for the batch at which `shape_of` gives each value's shape."""
    terms = mac_terms(op, program)
    return sum(math.prod(shape_of(name)[axis] for name, axis in term) for term in terms)


def samples_in(op: Op, program: Program, batch_size: int) -> int:
    """How many samples share the operator's work. One that reads no input costs a lone sample as
    much as a batch, and is counted so."""
    return batch_size if op.name in program.activations else 1


def example_macs(op: Op, program: Program) -> int:
    """MACs for the example's batch, with as many rows as the data sends to the operator."""
    macs = count_macs(op, program, lambda name: program.examples[name].shape)
    return round(macs * program.loads.get(op.name, 1))


def macs_per_sample(program: Program) -> float:
    return sum(example_macs(op, program) for op in program.ops) / len(program.signature.example)


@torch.no_grad()
def with_loads(program: Program, sample: Sequence[Batch]) -> Program:
    """The program that knows the mean work of each operator whose rows depend on the data. It is
    taken beside the work of the others, since the example has the sample's largest sizes."""
    priced = {op.name: example_macs(op, program) for op in program.ops}
    varying = {op.name for op in program.ops if program.varying.intersection([op.name, *op.reads])}
    if not any(map(priced.get, varying)):
        return program
    spent: Counter[str] = Counter()

    def count(op: Op, args: tuple[Any, ...], output: Any) -> None:
        if priced[op.name]:
            names = [name for name in op.reads if tensors_in(program.examples[name])]
            values = dict(zip(names, tensors_in(args), strict=False))
            values[op.name] = tensors_in(output)[0]
            spent[op.name] += count_macs(op, program, lambda name: values[name].shape)

    for batch in sample:
        run(program, batch, hook=count)
    steady = priced.keys() - varying
    if real := sum(spent[name] for name in steady):
        share = sum(map(priced.__getitem__, steady)) / real
    else:
        share = len(program.signature.example) / sum(map(len, sample))
    return replace(program, loads={x: share * spent[x] / priced[x] for x in varying if priced[x]})


def unpriced_products(program: Program) -> list[Op]:
    """The operators that may multiply, by a count that we do not know. One that is not torch's own
    may, if it reads a stored matrix."""

    def may_multiply(op: Op) -> bool:
        if getattr(op.target, "namespace", "aten") == "aten":
            return bool(_OTHER_PRODUCTS.search(op.kind))
        stored = (program.tensors[name] for name in op.reads if name in program.tensors)
        return bool(_OTHER_PRODUCTS.search(op.kind)) or any(x.ndim > 1 for x in stored)

    return [op for op in program.ops if may_multiply(op) and not mac_terms(op, program)]
