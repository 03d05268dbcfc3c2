"""Operators that take, or overwrite, part of an axis."""

import numpy as np

from graphs.channels.stated import first_stated, stated_numbers
from graphs.channels.tracker import Axes, Claim, Ids, NoRule, Rule, Tracker
from graphs.channels.widths import Width
from graphs.ir.program import Op
from graphs.ir.sizes import plain

_SUBSCRIPTS = ("__getitem__", "__setitem__", "narrow", "tensor_split")


def take_slice(op: Op, tracker: Tracker) -> Axes:
    """A bound is a claim on the number of channels before it, or after it if it is negative."""
    axes, axis = tracker.axes(op.args[0]), op.argument("dim")
    ids, span = axes[axis], _span(op, tracker)
    if ids is None:
        return axes
    if span.step > 1:
        if len(ids) % span.step or (span.start or 0) not in range(span.step):
            return _by_position(op, tracker, axes, axis)
        tracker.tie_runs(op, ids, span.step)
    bounds = [span.start if span.step == 1 else None, span.stop]
    for bound, written in zip(bounds, (op.argument("start"), op.argument("end")), strict=True):
        if bound and abs(bound) <= len(ids):
            number = first_stated(op, bound, *_SUBSCRIPTS)
            if bound < 0:
                tracker.claim(op, None if number is None else -number, ids[bound:], -bound)
            elif number is not None or not isinstance(written, int):
                tracker.claim(op, bound if number is None else number, ids[:bound], bound)
            elif op.call and op.call.function == "tensor_split":
                share = Width.of(ids, len(ids)) * (bound / len(ids))
                tracker.claims.append(Claim(op, share, Width.of(ids[:bound], bound)))
    axes[axis] = part = ids[span]
    if op.call and op.call.function == "narrow":
        tracker.claim(op, stated_numbers(op, [len(part)])[0], part, len(part))
    return axes


def _span(op: Op, tracker: Tracker) -> slice:
    return slice(*tracker.program.example([op.argument(n) for n in ("start", "end", "step")]))


def _by_position(op: Op, tracker: Tracker, axes: Axes, axis: int) -> Axes:
    tracker.pin(f"{op} picks among them by position", axes[axis])
    axes[axis] = None
    return axes


def select(op: Op, tracker: Tracker) -> Axes:
    """An index names a position, so the channels up to it stay."""
    axes, index = tracker.axes(op.args[0]), tracker.program.example(op.argument("index"))
    if (ids := axes.pop(op.argument("dim"))) is not None:
        reach = ids[index:] if index < 0 else ids[: index + 1]
        tracker.pin(f"{op} picks among them by position", reach)
    return axes


def overwrite(op: Op, tracker: Tracker) -> Axes:
    """`x[..., a:b] = y`. The slice that was written to has made the claims on its bounds."""
    axes, axis = tracker.axes(op.args[0]), op.argument("dim")
    target = list(axes)
    if op.kind == "select_scatter":
        del target[axis]
    elif (ids := axes[axis]) is not None:
        target[axis] = ids[_span(op, tracker)]
    for old, new, size in zip(
        target, tracker.axes(op.args[1]), tracker.shape(op.args[1]), strict=True
    ):
        if size > 1:
            tracker.tie(op, old, new)
    return axes


def split(op: Op, tracker: Tracker) -> list[Axes]:
    axes, axis = tracker.axes(op.args[0]), op.argument("dim")
    sizes = [part.shape[axis] for part in tracker.program.examples[op.name]]
    ids = axes[axis]
    parts: list[Ids] = [None] * len(sizes)
    equal = op.kind != "split_with_sizes"
    if ids is not None and equal and (len(set(sizes)) > 1 or sizes[0] == 1):
        tracker.pin(f"{op} picks among them by position", ids)
    elif ids is not None:
        parts = list(np.split(ids, np.cumsum(sizes)[:-1]))
        if equal:
            tracker.keep_equal(op, ids, len(sizes))
    functions = ("split", "split_with_sizes")
    if equal:
        stated = [first_stated(op, sizes[0], *functions)] * len(sizes)
    else:
        stated = stated_numbers(op, sizes, *functions)
    for number, part, size in zip(stated, parts, sizes, strict=True):
        if plain(number) == size:
            tracker.claim(op, number, part, size)
    axis %= len(axes)
    return [[*axes[:axis], part, *axes[axis + 1 :]] for part in parts]


def unbind(op: Op, tracker: Tracker) -> list[Axes]:
    axes = tracker.axes(op.args[0])
    tracker.pin(f"{op} picks among them by position", axes.pop(op.argument("dim")))
    return [axes] * len(tracker.program.examples[op.name])


def index(op: Op, tracker: Tracker) -> Axes:
    """Indexing by tensors. The axes that it does not touch pass through."""
    before, after = _around_indices(op, tracker)
    return [*before, *[None] * (len(tracker.shape(op)) - len(before) - len(after)), *after]


def put(op: Op, tracker: Tracker) -> Axes:
    """`x[indices] = values`. The axes that the indices do not touch line up with the values'."""
    before, after = _around_indices(op, tracker)
    shape, values = tracker.shape(op), tracker.axes(op.args[2])
    indices = [x for x in tracker.program.example(op.args[1]) if x is not None]
    picked = max(1 if x.dtype.itemsize == 1 else x.ndim for x in indices)
    written = [*before, *[None] * picked, *after]
    sizes = [*shape[: len(before)], *[0] * picked, *shape[len(shape) - len(after) :]]
    for axis, size in enumerate(tracker.shape(op.args[2]), -len(values)):
        if size > 1:
            lines_up = -axis <= len(sizes) and sizes[axis] == size
            tracker.tie(op, values[axis], written[axis] if lines_up else None)
    return tracker.axes(op.args[0])


def _around_indices(op: Op, tracker: Tracker) -> tuple[Axes, Axes]:
    """The axes before and after those that the indices pick from. A mask picks from several."""
    axes, indices = tracker.axes(op.args[0]), op.args[1]
    used = [place for place, item in enumerate(indices) if item is not None]
    if used != list(range(used[0], used[-1] + 1)):
        raise NoRule
    examples = [tracker.program.example(indices[place]) for place in used]
    stop = used[0] + sum(x.ndim if x.dtype.itemsize == 1 else 1 for x in examples)
    tracker.pin(f"{op} picks among them by position", *axes[used[0] : stop])
    for place in used:
        tracker.pin_value(f"they steer {op}", indices[place].name)
    return axes[: used[0]], axes[stop:]


def scatter(op: Op, tracker: Tracker) -> Axes:
    """Values move along `dim`, as in message passing. Each other axis lines up."""
    shape = tracker.shape(op)
    moved = op.argument("dim") % max(1, len(shape))
    operands = list(filter(tracker.is_tensor, op.args))
    if op.kind.startswith("index_"):
        tracker.pin_value(f"they steer {op}", operands.pop(1).name)
    if any(len(tracker.shape(operand)) != len(shape) for operand in operands):
        raise NoRule
    result: Axes = []
    for axis, size in enumerate(shape):
        lined_up = [tracker.axes(operand)[axis] for operand in operands]
        if axis != moved and all(tracker.shape(operand)[axis] == size for operand in operands):
            result.append(tracker.tie(op, *lined_up))
        else:
            tracker.pin(f"{op} works on them by position", *lined_up)
            result.append(None)
    return result


RULES: dict[str, Rule] = {
    **dict.fromkeys({"slice_scatter", "select_scatter"}, overwrite),
    **dict.fromkeys({"split", "split_with_sizes", "chunk"}, split),
    **dict.fromkeys({"scatter", "scatter_add", "scatter_reduce"}, scatter),
    **dict.fromkeys({"index_add", "index_copy"}, scatter),
    "index_put": put,
    "slice": take_slice,
    "select": select,
    "unbind": unbind,
    "index": index,
}
