"""Convolutions and linear layers: they read one set of channels and write another."""

import numpy as np

from graphs.kinds import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS
from graphs.layers import weight_layout
from graphs.program import Op
from graphs.tracker import Axes, Ids, NoRule, Rule, Tracker


def weighted(op: Op, tracker: Tracker) -> Axes:
    layout = weight_layout(op, tracker.program)
    if layout is None or (layout.transposed and layout.groups > 1):
        raise NoRule
    source, weight, bias = op.args[:3]
    inputs, weights = tracker.axes(source), tracker.axes(weight)
    axis = len(inputs) + layout.channel_axis
    read, written = inputs[axis], weights[layout.filter_axis]
    if written is None and (filters := tracker.shape(weight)[layout.filter_axis]) > 1:
        written = tracker.fresh(filters)
        tracker.pin(f"the weight of {op} is not a parameter that can be cut", written)
    tracker.pin(f"they lie along a spatial axis of {op}", *inputs[axis + 1 :], *weights[2:])

    if layout.groups > 1 and tracker.shape(weight)[1] == 1:
        # Depthwise: a channel passes through to its own filters, and nothing mixes it.
        multiplier = tracker.shape(weight)[0] // layout.groups
        tracker.tie(op, written, None if read is None else np.repeat(read, multiplier))
    else:
        tracker.tie(op, weights[1 - layout.filter_axis], *_parts(read, layout.groups))
        tracker.tie(op, *_parts(written, layout.groups))
        if read is not None:
            tracker.readers.append((op, axis, read))
    if bias is not None:
        tracker.tie(op, written, tracker.axes(bias)[-1])
    if written is not None:
        tracker.writers.append((op, axis, written))
    return [*inputs[:axis], written, *[None] * len(inputs[axis + 1 :])]


def _parts(ids: Ids, groups: int) -> list[Ids]:
    """Groups must stay equal in size, so each loses the same positions."""
    return [None] if ids is None else list(np.split(ids, groups))


RULES: dict[str, Rule] = dict.fromkeys(
    {"linear", *CONVOLUTIONS, *TRANSPOSED_CONVOLUTIONS}, weighted
)
