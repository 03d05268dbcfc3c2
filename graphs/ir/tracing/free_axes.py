"""The axes that a model lets vary, whatever sizes its calibration data had."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from graphs.ir.program import Program
from graphs.ir.runner import run
from graphs.ir.signature import Signature
from graphs.ir.tracing.capture import NotCapturable, capture
from trainloop import Batch, clone, feed_copy, float_outputs, seeded

_Axes = Collection[tuple[int, int]]
"""Each is the index of an input tensor, and one of its axes."""
_TOLERANCE = 1e-3


def widen(model: nn.Module, signature: Signature) -> Signature:
    """Free each axis at whose half or double size the model still runs."""
    if signature.seen_axes is not None:
        return signature
    example, found = lifelike(signature.example), set[tuple[int, int]]()
    fixed = [
        (index, axis)
        for index, tensor in enumerate(example.inputs)
        for axis in range(1, tensor.ndim)
        if tensor.shape[axis] > 1 and axis not in signature.free_axes[index]
    ]
    for axes, size in _groups(example, fixed):
        sizes = [other for other in (size // 2, 2 * size) if other > 1]
        tried = (output_if_it_runs(model, _resized(example, axes, other)) for other in sizes)
        if not found.intersection(axes) and any(output is not None for output in tried):
            found.update(axes)
    free = tuple(
        tuple(sorted({*own, *(axis for i, axis in found if i == index)}))
        for index, own in enumerate(signature.free_axes)
    )
    return Signature(signature.example, free, signature.free_axes)


def other_batches(signature: Signature) -> Iterator[Batch]:
    """The example at other sizes of its free axes. The model need not accept them all."""
    example = lifelike(signature.example)
    free = [(i, axis) for i, axes in enumerate(signature.free_axes) for axis in axes if axis]
    sizes = (1, 3) if 0 in signature.free_axes[0] else ()
    yield from map(example.resized, sizes)
    for axes, size in _groups(example, free):
        for other in dict.fromkeys((size - 1, size // 2, 2 * size)):
            if other > 1:
                yield _resized(example, axes, other).resized(min(sizes, default=len(example)))


def capture_freely(model: nn.Module, signature: Signature) -> Program:
    """With every axis free that the model lets vary, if the trace holds at other sizes."""
    wide = widen(model, signature)
    if wide.free_axes != signature.free_axes:
        with suppress(NotCapturable):
            program = capture(model, wide)
            if all(_agrees(model, program, batch) for batch in other_batches(wide)):
                return program
    return capture(model, replace(wide, free_axes=signature.free_axes))


def lifelike(example: Batch) -> Batch:
    """A saved signature holds zeros, which would mask every token and hide most faults."""

    def filled(tensor: Tensor) -> Tensor:
        return torch.rand_like(tensor) if tensor.is_floating_point() else torch.ones_like(tensor)

    if any(tensor.any() for tensor in example.inputs):
        return example
    with seeded(0):
        return example.map(filled)


@torch.no_grad()
def output_if_it_runs(model: nn.Module, batch: Batch) -> Any:
    """None if forward refuses the batch. Whatever forward caches stays on a stand-in."""
    try:
        with seeded(0):
            return feed_copy(clone(model, share_tensors=True), batch)
    except Exception:  # The user's forward may raise anything.
        return None


def difference(actual: Tensor, expected: Tensor) -> float:
    """The norm of the error over that of `expected`. Infinite if the shapes differ."""
    if actual.shape != expected.shape:
        return torch.inf
    actual, expected = (x.cpu().float() for x in (actual, expected))
    # Where the module itself gives no number, the other side need not match it.
    defined = expected.isfinite()
    error = (actual - expected).where(defined, 0).norm().nan_to_num(torch.inf)
    return float(error / expected.where(defined, 0).norm().clamp_min(1e-6))


@torch.no_grad()
def _agrees(model: nn.Module, program: Program, batch: Batch) -> bool:
    if (expected := output_if_it_runs(model, batch)) is None:
        return True
    try:
        with seeded(0):
            actual = float_outputs(run(program, batch))
    except RuntimeError:
        return False
    return all(x <= _TOLERANCE for x in map(difference, actual, float_outputs(expected)))


def _groups(example: Batch, axes: _Axes) -> list[tuple[_Axes, int]]:
    """Axes that may have to change together, with their size: first those at one position, as of
    token ids and their mask, and then all of one size, as in a square."""
    by_position, by_size = defaultdict(list), defaultdict(list)
    for index, axis in axes:
        size = example.inputs[index].shape[axis]
        by_position[size, axis].append((index, axis))
        by_size[size, None].append((index, axis))
    groups = {tuple(own): key[0] for key, own in (*by_position.items(), *by_size.items())}
    return list(groups.items())


def _resized(example: Batch, axes: _Axes, size: int) -> Batch:
    inputs = example.inputs

    def change(tensor: Tensor) -> Tensor:
        for axis in {axis for index, axis in axes if inputs[index] is tensor}:
            places = torch.arange(size, device=tensor.device) % tensor.shape[axis]
            tensor = tensor.index_select(axis, places)
        return tensor

    return example.map(change)
