"""Reductions and norms across channels. `gating.py` takes them over the kept ones only."""

from graphs.channels.rules.channelwise import elementwise
from graphs.channels.rules.weighted import removes_whole_groups
from graphs.channels.stated import first_stated, stated_numbers
from graphs.channels.tracker import Axes, NoRule, Rule, Tracker
from graphs.ir.kinds import REDUCTIONS, SOFTMAXES
from graphs.ir.program import Op


def reduction(op: Op, tracker: Tracker) -> Axes | list[Axes]:
    axes = tracker.axes(op.args[0])
    if op.argument("other") is not None:
        return elementwise(op, tracker)
    if not axes:
        raise NoRule
    reduced = op.reduced_axes(len(axes))
    order = op.argument("ord", op.argument("p"))
    if op.kind in ("argmax", "argmin", "prod") or (order is not None and order <= 0):
        tracker.pin(f"{op} mixes them", *(axes[axis] for axis in reduced))
    else:
        tracker.mix(op, op.args[0], *reduced)
    if op.argument("keepdim"):
        result = [None if axis in reduced else ids for axis, ids in enumerate(axes)]
    else:
        result = [ids for axis, ids in enumerate(axes) if axis not in reduced]
    return result if tracker.is_tensor_name(op.name) else [result, result]


def softmax(op: Op, tracker: Tracker) -> Axes:
    tracker.mix(op, op.args[0], op.argument("dim"))
    return tracker.axes(op.args[0])


def layer_norm(op: Op, tracker: Tracker) -> Axes:
    axes, sizes = tracker.axes(op.args[0]), tracker.program.example(op.args[1])
    for axis, number in enumerate(stated_numbers(op, list(sizes)), -len(sizes)):
        affine = [tracker.axes(item)[axis] for item in op.args[2:] if tracker.is_tensor(item)]
        tracker.tie(op, axes[axis], *affine)
        tracker.claim(op, number, axes[axis], sizes[axis])
        tracker.mix(op, op.args[0], axis)
    return axes


def group_norm(op: Op, tracker: Tracker) -> Axes:
    """Whole groups go, or else each group loses the same number of channels."""
    axes, groups = tracker.axes(op.args[0]), op.argument("num_groups")
    for vector in filter(tracker.is_tensor, op.args[2:]):
        tracker.tie(op, axes[1], *tracker.axes(vector))
    tracker.pin(f"{op} mixes them", *axes[2:])
    number, per_group = first_stated(op, groups), tracker.shape(op)[1] // groups
    if removes_whole_groups(tracker, number, groups, per_group):
        tracker.claim(op, number, tracker.tie_runs(op, axes[1], per_group), groups)
    else:
        tracker.claim(op, number, None, groups)
        tracker.keep_equal(op, axes[1], groups)
        tracker.mix(op, op.args[0], 1)
    return axes


def weight_norm(op: Op, tracker: Tracker) -> Axes:
    """w = g v / |v|, with the norm over every axis but `dim`."""
    direction, length, kept_axis = op.args
    axes = tracker.axes(direction)
    if kept_axis != -1:
        tracker.tie(op, axes[kept_axis], tracker.axes(length)[kept_axis])
    tracker.mix(op, direction, *(axis for axis in range(len(axes)) if axis != kept_axis))
    return axes


def gated_linear_unit(op: Op, tracker: Tracker) -> Axes:
    axes, axis = tracker.axes(op.args[0]), op.argument("dim")
    axes[axis] = tracker.tie_parts(op, axes[axis], 2)
    return axes


RULES: dict[str, Rule] = {
    **dict.fromkeys({*REDUCTIONS, "argmax", "argmin", "prod"}, reduction),
    **dict.fromkeys(SOFTMAXES, softmax),
    **dict.fromkeys({"layer_norm", "rms_norm"}, layer_norm),
    "group_norm": group_norm,
    "_weight_norm": weight_norm,
    "glu": gated_linear_unit,
}
