"""Convolutions, linear layers and embeddings: they write new channels from stored weights."""

import math
from typing import Any

import numpy as np

from graphs.channels.rules.products import contraction
from graphs.channels.stated import stated_numbers
from graphs.channels.tracker import Axes, Ids, NoRule, Rule, Tracker, untracked
from graphs.ir.kinds import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS
from graphs.ir.layers import weight_layout
from graphs.ir.program import Op
from graphs.ir.sizes import origin_of


def weighted(op: Op, tracker: Tracker) -> Axes:
    layout = weight_layout(op, tracker.program)
    if layout is None:
        if op.kind == "linear":
            return contraction(op, tracker)
        raise NoRule
    source, weight, bias = op.args[:3]
    inputs, weights, groups = tracker.axes(source), tracker.axes(weight), layout.groups
    axis = len(inputs) + layout.channel_axis
    read, shape = inputs[axis], tracker.shape(weight)
    tracker.pin(f"they lie along a spatial axis of {op}", *inputs[axis + 1 :], *weights[2:])

    # A weight's axis 0 spans all groups, and its axis 1 is the same for each.
    sizes = (tracker.shape(source)[axis], tracker.shape(op)[axis])
    per_group = min(sizes) // groups
    [number] = stated_numbers(op, [groups]) if len(shape) > 2 else [None]
    whole_groups = read is not None and removes_whole_groups(tracker, number, groups, per_group)
    if not layout.transposed:
        written = weights[0]
    elif whole_groups:
        written = tracker.fresh(sizes[1])
    else:
        written = None if weights[1] is None else np.tile(weights[1], groups)
    if written is None and shape[layout.filter_axis] > 1:
        written = tracker.fresh(sizes[1])
        tracker.pin(f"the weight of {op} is not a parameter that can be cut", written)
    if layout.transposed:
        tracker.tie(op, read, weights[0])

    if whole_groups:
        # As in a depthwise convolution: a group passes through, and nothing mixes it.
        tracker.pin(f"{op} has groups of a fixed width", weights[1])
        ends = zip((read, written), sizes, strict=True)
        runs = [tracker.tie_runs(op, ids, size // groups) for ids, size in ends]
        tracker.claim(op, number, tracker.tie(op, *runs), groups)
    else:
        tracker.claim(op, number, None, groups)
        _keep_groups_equal(op, tracker, weights, read, groups, layout.transposed)
        if read is not None:
            tracker.readers.append((op, source.name, axis, read))
    if bias is not None and tracker.shape(bias)[-1:] == sizes[1:]:
        tracker.tie(op, written, tracker.axes(bias)[-1])
    for ids, size in zip((read, written), sizes, strict=True) if op.multiple > 1 else ():
        tracker.tie_runs(op, ids, math.gcd(size, op.multiple))
    tracker.write(op, weight, layout.filter_axis, written)
    return [*inputs[:axis], written, *[None] * len(inputs[axis + 1 :])]


def removes_whole_groups(tracker: Tracker, number: Any, groups: int, per_group: int) -> bool:
    """Whether to cut groups, and not within them: the finer choice, if their count can change."""
    if groups == 1:
        return False
    if per_group == 1 or tracker.follows_channels(number):
        return True
    return origin_of(number) is not None and groups > per_group


def _keep_groups_equal(
    op: Op, tracker: Tracker, weights: Axes, read: Ids, groups: int, transposed: bool
) -> None:
    if not transposed:
        tracker.tie(op, weights[1], tracker.tie_parts(op, read, groups))
    tracker.keep_equal(op, weights[0], groups)


def embedding(op: Op, tracker: Tracker) -> Axes:
    table, tokens = op.args[:2]
    rows, width = tracker.axes(table)
    tracker.pin(f"{op} looks them up by position", rows)
    tracker.write(op, table, 1, width)
    return [*tracker.axes(tokens), width]


def embedding_bag(op: Op, tracker: Tracker) -> list[Axes]:
    bags: Axes = [None, embedding(op, tracker)[-1]]
    return [bags] + [untracked(x.shape) for x in tracker.program.examples[op.name][1:]]


RULES: dict[str, Rule] = {
    **dict.fromkeys({"linear", "linear_t", *CONVOLUTIONS, *TRANSPOSED_CONVOLUTIONS}, weighted),
    "embedding": embedding,
    "embedding_bag": embedding_bag,
}
