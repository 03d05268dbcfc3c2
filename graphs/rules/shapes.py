"""Operators that move values about.

A size read from `x.shape` and a literal look the same in a trace. These rules assume that sizes
follow a cut, and `pruning` tries a cut on the real module to pin the channels where they do not.
"""

import math
from collections.abc import Iterator

import numpy as np

from graphs.kinds import RESHAPES
from graphs.program import Op
from graphs.tracker import Axes, NoRule, Rule, Tracker


def reshape(op: Op, tracker: Tracker) -> Axes:
    """Merged axes repeat their ids. A split axis hands its ids to one of its parts."""
    axes = tracker.axes(op.args[0])
    before, after = tracker.shape(op.args[0]), tracker.shape(op)
    if math.prod(before) != math.prod(after) or 0 in before:
        raise NoRule
    result: Axes = [None] * len(after)
    for sources, targets in _matching_runs(before, after):
        tracked = [(axis, ids) for axis in sources if (ids := axes[axis]) is not None]
        if not tracked:
            continue
        (axis, ids), *others = tracked
        tracker.pin(f"{op} merges them with other channels", *(other for _, other in others))
        spread = ids.reshape([-1 if source == axis else 1 for source in sources])
        grid = np.broadcast_to(spread, [before[source] for source in sources])
        grid = grid.reshape([after[target] for target in targets])
        carrier = _carrier(grid, [op.argument("shape", after)[target] == -1 for target in targets])
        copies = np.moveaxis(grid, carrier, -1).reshape(-1, grid.shape[carrier])
        result[targets[carrier]] = tracker.tie(op, *np.unique(copies, axis=0))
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


def _carrier(grid: np.ndarray, inferred: list[bool]) -> int:
    """The axis that shrinks: the only one along which ids differ, else the -1, else the last."""
    varying = [axis for axis in range(grid.ndim) if np.diff(grid, axis=axis).any()]
    return next((axis for axis in varying if inferred[axis]), varying[-1] if varying else 0)


def permute(op: Op, tracker: Tracker) -> Axes:
    axes = tracker.axes(op.args[0])
    return [axes[axis] for axis in op.argument("dims")]


def transpose(op: Op, tracker: Tracker) -> Axes:
    axes = tracker.axes(op.args[0])
    first, second = op.argument("dim0", 0), op.argument("dim1", -1)
    axes[first], axes[second] = axes[second], axes[first]
    return axes


def expand(op: Op, tracker: Tracker) -> Axes:
    axes = tracker.axes(op.args[0])
    return [*[None] * (len(tracker.shape(op)) - len(axes)), *axes]


def concatenate(op: Op, tracker: Tracker) -> Axes:
    parts, rank = op.args[0], len(tracker.shape(op))
    if any(len(tracker.shape(part)) != rank for part in parts):
        raise NoRule
    joined = op.argument("dim") % rank
    result: Axes = []
    for axis in range(rank):
        pieces = [tracker.axes(part)[axis] for part in parts]
        if axis != joined:
            result.append(tracker.tie(op, *pieces))
        elif all(ids is None for ids in pieces):
            result.append(None)
        else:
            sizes = [tracker.shape(part)[axis] for part in parts]
            filled = zip(pieces, sizes, strict=True)
            result.append(
                np.concatenate([tracker.fixed(op, n) if ids is None else ids for ids, n in filled])
            )
    return result


def pad(op: Op, tracker: Tracker) -> Axes:
    """Constant padding stays as wide as it is, and the channels between it can go."""
    axes = tracker.axes(op.args[0])
    amounts = tracker.program.example(op.argument("pad"))
    for pair, (left, right) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        ids = axes[-1 - pair]
        if ids is None or left == right == 0:
            continue
        if min(left, right) < 0 or op.argument("mode", "constant") != "constant":
            raise NoRule
        axes[-1 - pair] = np.concatenate([tracker.fixed(op, left), ids, tracker.fixed(op, right)])
    return axes


def subscript(op: Op, tracker: Tracker) -> Axes:
    """A slice or an index names positions, so the axis that it picks from cannot shrink."""
    axes, axis = tracker.axes(op.args[0]), op.argument("dim")
    if tracker.shape(op) == tracker.shape(op.args[0]):
        return axes
    tracker.pin(f"{op} picks among them by position", axes[axis])
    axes[axis] = None
    if op.kind == "select":
        del axes[axis]
    return axes


def split(op: Op, tracker: Tracker) -> list[Axes]:
    """Equal parts must stay equal, so each loses the same positions."""
    axes, axis = tracker.axes(op.args[0]), op.argument("dim")
    sizes = [part.shape[axis] for part in tracker.program.examples[op.name]]
    ids = axes[axis]
    if ids is not None:
        if len(set(sizes)) > 1:
            raise NoRule
        tied = tracker.tie(op, *np.split(ids, len(sizes)))
        if sizes[0] == 1:
            tracker.pin(f"{op} picks among them by position", tied)
        axes[axis] = tied if sizes[0] > 1 else None
    return [axes] * len(sizes)


def pick_result(op: Op, tracker: Tracker) -> Axes:
    source, index = op.args
    if source.name not in tracker.values:
        raise NoRule
    return tracker.values[source.name][index]


RULES: dict[str, Rule] = {
    **dict.fromkeys(RESHAPES, reshape),
    **dict.fromkeys({"transpose", "t"}, transpose),
    **dict.fromkeys({"pad", "constant_pad_nd"}, pad),
    **dict.fromkeys({"slice", "select"}, subscript),
    **dict.fromkeys({"split", "split_with_sizes"}, split),
    "permute": permute,
    "expand": expand,
    "cat": concatenate,
    "getitem": pick_result,
}
