"""The axes that a model lets vary, whatever sizes its calibration data had."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from torch import nn

from graphs.ir.program import Program
from graphs.ir.signature import Condition, Signature
from graphs.ir.tracing.agreement import agrees, output_if_it_runs
from graphs.ir.tracing.capture import NotCapturable, capture_with_guards, checked_on
from graphs.ir.tracing.decisions import far_probes
from graphs.ir.tracing.limits.conditions import find_conditions
from graphs.ir.tracing.limits.state import describe_state, find_state
from graphs.ir.tracing.resizing import axis_groups, with_size
from mlbase.batches import Batch, Layout


def widen(model: nn.Module, signature: Signature) -> Signature:
    """Free each axis at whose half or double size the model still runs."""
    if signature.seen_axes is not None:
        return signature
    example, found = signature.example, set[tuple[int, int]]()
    fixed = [
        (index, axis)
        for index, tensor in enumerate(example.inputs)
        for axis in range(example.layout == Layout(), tensor.ndim)
        if tensor.shape[axis] > 1 and axis not in signature.free_axes[index]
    ]
    for axes, size in axis_groups(example, fixed):
        sizes = [other for other in (size // 2, 2 * size) if other > 1]
        tried = (output_if_it_runs(model, with_size(example, axes, other)) for other in sizes)
        if not found.intersection(axes) and any(output is not None for output in tried):
            found.update(axes)
    free = tuple(
        tuple(sorted({*own, *(axis for i, axis in found if i == index)}))
        for index, own in enumerate(signature.free_axes)
    )
    return Signature(signature.example, free, signature.free_axes)


def other_batches(signature: Signature) -> Iterator[Batch]:
    """The example at other sizes of its free axes that meet its conditions. The model need not
    accept them all."""
    return (batch for batch in _resized(signature) if not signature.unmet(batch))


def _resized(signature: Signature) -> Iterator[Batch]:
    example = signature.example
    own = example.sample_axes[0]
    sizes = (1, 3) if own in signature.free_axes[0] else ()
    yield from map(example.resized, sizes)
    for axes, size in axis_groups(example, signature.other_free_axes):
        for other in dict.fromkeys((size - 1, size // 2, 2 * size)):
            if other > 1:
                yield with_size(example, axes, other).resized(min(sizes, default=len(example)))


def capture_freely(model: nn.Module, signature: Signature) -> Program:
    """With every axis free that the model lets vary, if the trace holds at other sizes. Its
    signature has the conditions on them."""
    if state := find_state(model, signature.example):
        raise NotCapturable(describe_state(model, state))
    wide = widen(model, signature)
    if wide.free_axes != signature.free_axes:
        with suppress(NotCapturable):
            program = _with_conditions(model, wide)
            batches = other_batches(program.signature)
            if all(agrees(model, program, batch) is not False for batch in batches):
                return program
    return _with_conditions(model, replace(wide, free_axes=signature.free_axes))


def _with_conditions(model: nn.Module, signature: Signature) -> Program:
    program, guards = capture_with_guards(model, signature)
    example, holds = signature.example, partial(agrees, model, program)
    checked_on(far_probes(example), model, program)
    conditions = find_conditions(guards, example, holds)
    # A trace takes a size of 1 for a constant, which a program need not mind.
    ones = [(i, a) for i, x in enumerate(example.inputs) for a in range(x.ndim) if x.shape[a] == 1]
    for axes, _ in axis_groups(example, ones):
        if holds(with_size(example, axes, 3)) is False:
            conditions += tuple(Condition(("==", ("size", *axis), 1)) for axis in axes)
    return replace(program, signature=replace(signature, conditions=conditions))
