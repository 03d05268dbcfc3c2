"""Operators that join tensors, or pad them."""

import numpy as np

from graphs.channels.stated import stated_numbers
from graphs.channels.tracker import Axes, NoRule, Rule, Tracker
from graphs.ir.program import Op


def concatenate(op: Op, tracker: Tracker) -> Axes:
    rank = len(tracker.shape(op))
    # torch lets an empty vector join tensors of any rank.
    parts = [part for part in op.args[0] if tracker.shape(part) != (0,)]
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


def stack(op: Op, tracker: Tracker) -> Axes:
    axes = [tracker.tie(op, *ids) for ids in zip(*map(tracker.axes, op.args[0]), strict=True)]
    axes.insert(op.argument("dim") % (len(axes) + 1), None)
    return axes


def pad(op: Op, tracker: Tracker) -> Axes:
    """Channels between constant padding can go. So can the padding, unless it is a literal."""
    axes = tracker.axes(op.args[0])
    amounts = list(tracker.program.example(op.argument("pad")))
    stated = stated_numbers(op, amounts)
    for pair in range(len(amounts) // 2):
        ids, sides = axes[-1 - pair], slice(2 * pair, 2 * pair + 2)
        if ids is None or not any(amounts[sides]):
            continue
        if min(amounts[sides]) < 0 or op.argument("mode", "constant") != "constant":
            tracker.pin(f"{op} works on them by position", ids)
            axes[-1 - pair] = None
            continue
        left, right = (tracker.fresh(amount) for amount in amounts[sides])
        for number, padding in zip(stated[sides], (left, right), strict=True):
            tracker.claim(op, len(padding) if number is None else number, padding, len(padding))
        axes[-1 - pair] = np.concatenate([left, ids, right])
    return axes


def pick_result(op: Op, tracker: Tracker) -> Axes:
    source, index = op.args
    if source.name not in tracker.values:
        raise NoRule
    return tracker.values[source.name][index]


RULES: dict[str, Rule] = {
    **dict.fromkeys({"pad", "constant_pad_nd"}, pad),
    **dict.fromkeys({"cat", "concat", "concatenate"}, concatenate),
    "stack": stack,
    "getitem": pick_result,
}
