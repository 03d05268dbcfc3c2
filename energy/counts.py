"""What each operator computes and moves, recorded by a forward hook."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from energy.macs import count_macs, mac_terms, samples_in
from graphs import (
    ACTIVATIONS,
    COPIES,
    NORMS,
    POOLS,
    REARRANGEMENTS,
    REDUCTIONS,
    RESHAPES,
    Op,
    Program,
    run,
)
from trainloop import Batch, tensors_in

FLOAT_BITS = 32
_FREE = {*ACTIVATIONS, *NORMS, *COPIES, *RESHAPES, *REARRANGEMENTS, "quantize"}
_REDUCTIONS = {*POOLS, *REDUCTIONS}


@dataclass(frozen=True)
class LayerCounts:
    """One operator's work for one sample, attributed to the layer that called it.

    `inputs`, `outputs` and `weights` count values. Biases are among neither.
    """

    layer: str
    kind: str
    macs: int = 0
    additions: int = 0
    multiplications: int = 0
    inputs: int = 0
    outputs: int = 0
    weights: int = 0
    input_bits: int = FLOAT_BITS
    output_bits: int = FLOAT_BITS
    weight_bits: int = FLOAT_BITS


@dataclass(frozen=True)
class Counts:
    """The counted operators in running order, and the kinds that have no counting rule."""

    layers: tuple[LayerCounts, ...]
    uncounted: tuple[str, ...]

    @property
    def macs(self) -> int:
        return sum(layer.macs for layer in self.layers)


@torch.no_grad()
def count_operations(
    program: Program, batch: Batch, bits: Mapping[str, int] | None = None
) -> Counts:
    """Run one batch. `bits` gives the width of the values that are not fp32, by name.

    Norms, activation functions and rearrangements are taken as fused into their neighbours.
    """
    widths = bits or {}
    layers: list[LayerCounts] = []
    uncounted: set[str] = set()

    def record(op: Op, args: tuple[Any, ...], output: Any) -> None:
        matters = op.name in program.activations or mac_terms(op, program)
        if op.kind in _FREE or not matters or not tensors_in(output):
            return
        names = [name for name in op.reads if isinstance(program.examples[name], Tensor)]
        operands = dict(zip(names, tensors_in(args), strict=False))
        inputs = [name for name in operands if name in program.activations]
        weights = [name for name in operands if name not in inputs and operands[name].ndim > 1]
        read = sum(operands[name].numel() for name in inputs)
        written = sum(tensor.numel() for tensor in tensors_in(output))
        shapes = {name: operand.shape for name, operand in operands.items()}
        shapes[op.name] = tensors_in(output)[0].shape
        work = _work(op, count_macs(op, program, shapes.__getitem__), read, written)
        if not work:
            if operands:
                uncounted.add(op.kind)
            return
        per_sample = {**work, "inputs": read, "outputs": written}
        layers.append(
            LayerCounts(
                op.layer,
                op.kind,
                **{
                    name: count // samples_in(op, program, len(batch))
                    for name, count in per_sample.items()
                },
                weights=sum(operands[name].numel() for name in weights),
                input_bits=widest(inputs),
                output_bits=widest([op.name]),
                weight_bits=widest(weights or inputs),
            )
        )

    def widest(names: list[str]) -> int:
        return max((widths.get(name, FLOAT_BITS) for name in names), default=FLOAT_BITS)

    run(program, batch, hook=record)
    return Counts(tuple(layers), tuple(sorted(uncounted)))


def _work(op: Op, macs: int, read: int, written: int) -> dict[str, int]:
    if macs:
        return {"macs": macs}
    if op.kind in ("add", "sub"):
        return {"additions": written}
    if op.kind in ("mul", "div"):
        return {"multiplications": written}
    if op.kind in _REDUCTIONS:
        return {"additions": read}
    return {}
