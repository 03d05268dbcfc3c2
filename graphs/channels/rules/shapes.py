"""Operators that regroup, reorder or repeat values."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from graphs.channels.stated import first_stated, stated_numbers, stated_shape
from graphs.channels.tracker import Axes, NoRule, Rule, Tracker
from graphs.ir.contractions import PRODUCTS
from graphs.ir.kinds import COPIES, NORMS, REARRANGEMENTS, RESHAPES
from graphs.ir.program import Op, Program

_BEFORE_ATTENTION = {*RESHAPES, *REARRANGEMENTS, *NORMS, *COPIES, "mul", "div", "add"}


def reshape(op: Op, tracker: Tracker) -> Axes:
    """Merged axes repeat their ids. A split axis hands its ids to one of its parts."""
    axes = tracker.axes(op.args[0])
    before, after = tracker.shape(op.args[0]), tracker.shape(op)
    if math.prod(before) != math.prod(after) or 0 in before:
        raise NoRule
    stated = stated_shape(op, after)
    result: Axes = [None] * len(after)
    for sources, targets in _matching_runs(before, after):
        tracked = [(axis, ids) for axis in sources if (ids := axes[axis]) is not None]
        if not tracked:
            continue
        (axis, ids), *others = sorted(tracked, key=lambda pair: not tracker.is_written(pair[1]))
        tracker.pin(f"{op} merges them with other channels", *(other for _, other in others))
        if (
            len(targets) > 1
            and not tracker.is_written(ids)
            and op.name in tracker.program.activations
        ):
            tracker.pin(f"{op} splits them", ids)
            continue
        spread = ids.reshape([-1 if source == axis else 1 for source in sources])
        grid = np.broadcast_to(spread, [before[source] for source in sources])
        grid = grid.reshape([after[target] for target in targets])
        varying = [t for index, t in enumerate(targets) if np.diff(grid, axis=index).any()]
        carrier = _carrier(op, tracker, varying or targets, stated)
        copies = np.moveaxis(grid, targets.index(carrier), -1).reshape(-1, after[carrier])
        result[carrier] = tracker.tie(op, *{row.tobytes(): row for row in copies}.values())
    _claim_shape(op, tracker, stated, result)
    return result


def _matching_runs(
    before: tuple[int, ...], after: tuple[int, ...]
) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements on both sides. Sizes of 1 drop out."""
    sources = [axis for axis, size in enumerate(before) if size > 1]
    targets = [axis for axis, size in enumerate(after) if size > 1]
    while sources:
        left, right = [sources.pop(0)], [targets.pop(0)]
        while excess := math.prod(before[i] for i in left) - math.prod(after[i] for i in right):
            if excess > 0:
                right.append(targets.pop(0))
            else:
                left.append(sources.pop(0))
        yield left, right


def _carrier(op: Op, tracker: Tracker, candidates: list[int], stated: list[Any]) -> int:
    """The part of a split axis that shrinks.

    Before attention it is the heads, if their number can change on its own. Otherwise it is a
    size that follows by itself, else an attribute. A literal is the last resort, and gets pinned.
    """

    def freedom(axis: int) -> int:
        if stated[axis] is None or tracker.follows_channels(stated[axis]):
            return 2
        return int(tracker.reads_attribute(stated[axis]))

    if len(candidates) > 1:
        heads, within = candidates[-2:]
        independent = freedom(heads) and not tracker.follows_channels(stated[within])
        if independent and _feeds_attention(op, tracker.program):
            return heads
    return max(candidates, key=lambda axis: (freedom(axis), tracker.shape(op)[axis], axis))


def _feeds_attention(op: Op, program: Program, depth: int = 8) -> bool:
    return any(
        user.kind in (*PRODUCTS, "scaled_dot_product_attention")
        or (depth and user.kind in _BEFORE_ATTENTION and _feeds_attention(user, program, depth - 1))
        for user in program.users[op.name]
    )


def _claim_shape(op: Op, tracker: Tracker, stated: list[Any], axes: Axes) -> None:
    for number, ids, size in zip(stated, axes, tracker.shape(op), strict=True):
        tracker.claim(op, number, ids, size)


def permute(op: Op, tracker: Tracker) -> Axes:
    axes = tracker.axes(op.args[0])
    return [axes[axis] for axis in op.argument("dims")]


def transpose(op: Op, tracker: Tracker) -> Axes:
    axes = tracker.axes(op.args[0])
    if axes:
        first, second = op.argument("dim0", 0), op.argument("dim1", -1)
        axes[first], axes[second] = axes[second], axes[first]
    return axes


def expand(op: Op, tracker: Tracker) -> Axes:
    """Expanding, or filling a new tensor. A new axis can shrink if forward computes its size."""
    shape = tracker.shape(op)
    stated = stated_shape(op, shape)
    source = tracker.axes(op.args[0]) if op.kind == "expand" else []
    axes: Axes = [*[None] * (len(shape) - len(source)), *source]
    before = (0,) * (len(shape) - len(source)) + (tracker.shape(op.args[0]) if source else ())
    for axis, number in enumerate(stated):
        if before[axis] < shape[axis] > 1 and (number is None or tracker.may_change(number)):
            axes[axis] = ids = tracker.fresh(shape[axis])
            if tracker.follows_channels(number):
                tracker.sized_alike.update(ids.tolist())
    _claim_shape(op, tracker, stated, axes)
    return axes


def repeat(op: Op, tracker: Tracker) -> Axes:
    counts, source = tracker.program.example(op.args[1]), tracker.axes(op.args[0])
    axes: Axes = [*[None] * (len(counts) - len(source)), *source]
    stated = stated_numbers(op, list(counts))
    for axis, (ids, count, number) in enumerate(zip(axes, counts, stated, strict=True)):
        if ids is not None:
            axes[axis] = np.tile(ids, count)
        elif tracker.shape(op)[axis] == count > 1 and tracker.may_change(number):
            axes[axis] = tracker.fresh(count)
        tracker.claim(op, number, axes[axis] if ids is None else None, count)
    return axes


def repeat_interleave(op: Op, tracker: Tracker) -> Axes:
    count, axis = op.argument("repeats"), op.argument("dim")
    if not isinstance(count, int) or axis is None:
        raise NoRule
    axes = tracker.axes(op.args[0])
    axes[axis] = None if (ids := axes[axis]) is None else ids.repeat(count)
    return axes


def pixel_shuffle(op: Op, tracker: Tracker) -> Axes:
    """Each run of r^2 channels is one channel of a larger map, or the reverse."""
    *leading, channels, height, width = tracker.axes(op.args[0])
    tracker.pin(f"they lie along a spatial axis of {op}", height, width)
    if op.kind == "pixel_shuffle":
        channels = tracker.tie_runs(op, channels, op.args[1] ** 2)
    elif channels is not None:
        channels = channels.repeat(op.args[1] ** 2)
    return [*leading, channels, None, None]


def channel_shuffle(op: Op, tracker: Tracker) -> Axes:
    axes, groups = tracker.axes(op.args[0]), op.args[1]
    tracker.claim(op, first_stated(op, groups), None, groups)
    part = tracker.tie_parts(op, axes[1], groups)
    axes[1] = None if part is None else part.repeat(groups)
    return axes


def patches(op: Op, tracker: Tracker) -> Axes:
    """`F.unfold` gives each channel a run of rows, and `F.fold` takes such runs back."""
    axes, area = tracker.axes(op.args[0]), math.prod(op.argument("kernel_size"))
    if op.kind == "col2im":
        tracker.pin(f"they lie along a spatial axis of {op}", axes[-1])
        return [*axes[:-2], tracker.tie_runs(op, axes[-2], area), None, None]
    tracker.pin(f"they lie along a spatial axis of {op}", *axes[-2:])
    return [*axes[:-3], None if axes[-3] is None else axes[-3].repeat(area), None]


def windows(op: Op, tracker: Tracker) -> Axes:
    axes, axis = tracker.axes(op.args[0]), op.args[1]
    tracker.pin(f"{op} works on them by position", axes[axis])
    axes[axis] = None
    return [*axes, None]


_FILLS = {"zeros", "ones", "empty", "full"}

RULES: dict[str, Rule] = {
    **dict.fromkeys(RESHAPES, reshape),
    **dict.fromkeys({"transpose", "t"}, transpose),
    **dict.fromkeys({"expand", "rand", "randn", *_FILLS, *(f"new_{f}" for f in _FILLS)}, expand),
    **dict.fromkeys({"pixel_shuffle", "pixel_unshuffle"}, pixel_shuffle),
    **dict.fromkeys({"channel_shuffle", "native_channel_shuffle"}, channel_shuffle),
    **dict.fromkeys({"im2col", "col2im"}, patches),
    "permute": permute,
    "repeat": repeat,
    "repeat_interleave": repeat_interleave,
    "unfold": windows,
}
