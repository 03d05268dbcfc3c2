"""Operators that treat each channel on its own."""

from graphs.kinds import ACTIVATIONS, COPIES, POOLS
from graphs.program import Op
from graphs.tracker import Axes, Rule, Tracker


def elementwise(op: Op, tracker: Tracker) -> Axes:
    """Operands are aligned on their last axis. One that is broadcast ties nothing."""
    shape = tracker.shape(op)
    operands = [item for item in (*op.args, *op.kwargs.values()) if tracker.is_tensor(item)]
    result = []
    for axis in range(-len(shape), 0):
        lined_up = [
            tracker.axes(operand)[axis]
            for operand in operands
            if len(tracker.shape(operand)) >= -axis and tracker.shape(operand)[axis] == shape[axis]
        ]
        result.append(tracker.tie(op, *lined_up))
    return result


def per_channel(op: Op, tracker: Tracker) -> Axes:
    """Batch norm and PReLU: each further tensor holds one value per index of axis 1."""
    axes = tracker.axes(op.args[0])
    for vector in filter(tracker.is_tensor, op.args[1:]):
        if tracker.shape(vector) not in ((), (1,)):
            tracker.tie(op, axes[1], *tracker.axes(vector))
    return axes


def spatial(op: Op, tracker: Tracker) -> Axes | list[Axes]:
    """Pooling and resizing mix the last one, two or three axes."""
    axes = tracker.axes(op.args[0])
    rank = int(op.kind[-2])
    tracker.pin(f"{op} mixes them", *axes[-rank:])
    result = [*axes[:-rank], *[None] * rank]
    returns_indices = isinstance(tracker.program.examples[op.name], tuple | list)
    return [result, result] if returns_indices else result


def reduction(op: Op, tracker: Tracker) -> Axes:
    axes = tracker.axes(op.args[0])
    reduced = {axis % len(axes) for axis in op.argument("dim") or range(len(axes))}
    tracker.pin(f"{op} mixes them", *(axes[axis] for axis in reduced))
    if op.argument("keepdim"):
        return [None if axis in reduced else ids for axis, ids in enumerate(axes)]
    return [ids for axis, ids in enumerate(axes) if axis not in reduced]


def softmax(op: Op, tracker: Tracker) -> Axes:
    axes = tracker.axes(op.args[0])
    tracker.pin(f"{op} mixes them", axes[op.argument("dim")])
    return axes


_RESIZES = {
    *("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "upsample_linear1d"),
    *("upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"),
}

RULES: dict[str, Rule] = {
    **dict.fromkeys({*ACTIVATIONS, *COPIES, "where", "masked_fill"}, elementwise),
    **dict.fromkeys({"batch_norm", "prelu"}, per_channel),
    **dict.fromkeys(POOLS | _RESIZES, spatial),
    **dict.fromkeys({"mean", "sum", "amax", "amin"}, reduction),
    **dict.fromkeys({"softmax", "log_softmax"}, softmax),
}
