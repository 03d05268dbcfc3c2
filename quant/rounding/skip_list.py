"""What stays in float because rounding it would do more than add noise."""

import warnings
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from graphs.ir.layers import weight_layout
from graphs.ir.program import Op, Program
from graphs.ir.runner import quickly, run
from mlbase.batches import Batch
from mlbase.data.sampling import both_ends
from quant.network.layers import Layer
from quant.network.quantizer import BIT_KEYS

# A choice that more layers feed is made on a residual stream, and has no router of its own.
_MOST_ROUTERS = 2
# In float, these shares still leave room for the default compression, and for a gain in speed.
_SPARED_MACS, _SPARED_WEIGHTS = 0.25, 0.04
_NOTABLE_SHARE = 0.1


def spared(
    layers: Sequence[Layer], program: Program, sample: Sequence[Batch], count: int
) -> list[Layer]:
    """A router stays in float: a small error there sends a row to another expert. An input that
    holds NaN, which the network masks later, has no grid: so many samples at each end are searched
    for one. The user's overrides come first."""
    routers, undefined = _routers(layers, program), _reading_nan(program, sample, count)

    def in_float(layer: Layer) -> Layer:
        calls = {op.name for op in layer.calls}
        if calls & routers:
            return layer.in_float(BIT_KEYS)
        return layer.in_float(["bits_activations"]) if calls & undefined else layer

    return list(map(in_float, layers))


def _routers(layers: Sequence[Layer], program: Program) -> set[str]:
    """The calls that steer a choice of rows: all before it if they cost little, else the last."""
    last, earlier = set[str](), set[str]()
    for op in map(program.op, program.routed):
        if program.varying.isdisjoint(op.reads):
            choices = [x for x in _tensors_read(op, program) if not _is_float(x, program)]
            nearest = _layers_before(choices or op.reads, program, nearest=True)
            last |= nearest if len(nearest) <= _MOST_ROUTERS else set()
            earlier |= _layers_before(choices or op.reads, program, nearest=False)
    steering = [x for x in layers if any(op.name in earlier for op in x.calls)]
    is_cheap = all(
        sum(map(size, steering)) <= share * sum(map(size, layers))
        for size, share in (
            (attrgetter("macs"), _SPARED_MACS),
            (attrgetter("elements"), _SPARED_WEIGHTS),
        )
    )
    return earlier if is_cheap else last


def _layers_before(names: Sequence[str], program: Program, *, nearest: bool) -> set[str]:
    layers, seen, pending = set[str](), set(names), list(names)
    while pending:
        if (op := program.producer(pending.pop())) and weight_layout(op, program):
            layers.add(op.name)
        if op and not (nearest and op.name in layers):
            pending += (new := set(_tensors_read(op, program)) - seen)
            seen |= new
    return layers


def _tensors_read(op: Op, program: Program) -> list[str]:
    """Not the sizes, which no rounding changes."""
    return [x for x in op.reads if isinstance(program.examples[x], Tensor | tuple | list)]


def _is_float(name: str, program: Program) -> bool:
    return isinstance(value := program.examples[name], Tensor) and value.is_floating_point()


@torch.no_grad()
def _reading_nan(program: Program, sample: Sequence[Batch], count: int) -> set[str]:
    found = set()

    def note(op: Op, args: tuple[Any, ...], _: Any) -> None:
        if weight_layout(op, program) and not args[0].sum().isfinite():
            found.add(op.name)

    for batch in {id(x): x for part in both_ends(sample, count) for x in part}.values():
        run(program, batch, quickly, note)
    return found


def warn_of_float_weights(layers: Sequence[Layer], program: Program) -> None:
    """Of those that are no layer's, as a stack of matrices that `einsum` reads."""
    known = {layer.weight for layer in layers}
    stored = program.tensors.items()
    others = {n: x.numel() for n, x in stored if x.ndim > 1 and x.is_floating_point()}
    total = sum(others.values())
    others = {n: size for n, size in others.items() if n not in known and ":" not in n}
    if sum(others.values()) > _NOTABLE_SHARE * total:
        largest = max(others, key=others.__getitem__)
        warnings.warn(
            f"{sum(others.values()) / total:.0%} of the weights stay in float, and count towards "
            f"no budget. The largest is {largest}, which {program.users[largest][0]} reads. Only "
            "those of convolutions, linear and recurrent layers, and tables are quantized.",
            stacklevel=2,
        )
