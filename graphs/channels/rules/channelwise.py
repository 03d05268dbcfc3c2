"""Operators that treat each channel on its own."""

from collections.abc import Sequence

from graphs.channels.stated import first_stated
from graphs.channels.tracker import Axes, NoRule, Rule, Tracker, untracked
from graphs.ir.kinds import ACTIVATIONS, COPIES, POOLS, RESIZES, UNTAGGED_POINTWISE
from graphs.ir.program import Op, Ref
from graphs.ir.sizes import origin_of


def elementwise(op: Op, tracker: Tracker) -> Axes:
    if not tracker.is_tensor_name(op.name):
        raise NoRule
    operands = [item for item in (*op.args, *op.kwargs.values()) if tracker.is_tensor(item)]
    return broadcast(op, tracker, tracker.shape(op), operands)


def broadcast(
    op: Op, tracker: Tracker, shape: Sequence[int], operands: Sequence[Ref], trailing: int = 0
) -> Axes:
    """Line operands up from their last axis but `trailing`. A broadcast axis ties nothing."""
    result = []
    for axis in range(-len(shape), -trailing):
        lined_up = [
            tracker.axes(operand)[axis]
            for operand in operands
            if len(tracker.shape(operand)) >= -axis and tracker.shape(operand)[axis] == shape[axis]
        ]
        result.append(tracker.tie(op, *lined_up))
    return result


def unchanged(op: Op, tracker: Tracker) -> Axes:
    return tracker.axes(op.args[0])


def scaling(op: Op, tracker: Tracker) -> Axes:
    """A factor such as `q.shape[-1] ** -0.5` changes with the cut."""
    if isinstance(op.args[1], int | float) and origin_of(factor := first_stated(op, op.args[1])):
        tracker.scales.append((op, factor, 1 if op.kind == "mul" else -1))
    return elementwise(op, tracker)


def per_channel(op: Op, tracker: Tracker) -> Axes | list[Axes]:
    """Batch norm, instance norm and PReLU: each further tensor has one value per index of axis 1.

    Statistics, where they are taken, span the other axes. That is how weights are standardised.
    """
    axes = tracker.axes(op.args[0])
    for vector in filter(tracker.is_tensor, op.args[1:]):
        if tracker.shape(vector) not in ((), (1,)):
            tracker.tie(op, axes[1], *tracker.axes(vector))
    if op.argument("training"):
        tracker.mix(op, op.args[0], 0, *range(2, len(axes)))
    elif op.argument("use_input_stats"):
        tracker.pin(f"{op} mixes them", *axes[2:])
    return _first_result(op, tracker, axes)


def per_channel_map(op: Op, tracker: Tracker) -> Axes:
    """Channel c of the result comes from channel c of the first operand, in a map of any size."""
    axes = tracker.axes(op.args[0])
    tracker.pin(f"{op} mixes them", *axes[2:])
    for name in op.reads[1:]:
        tracker.pin_value(f"they steer {op}", name)
    return [None, axes[1], *[None] * (len(tracker.shape(op)) - 2)]


def spatial(op: Op, tracker: Tracker) -> Axes | list[Axes]:
    """Pooling and resizing mix the last one, two or three axes."""
    axes = tracker.axes(op.args[0])
    rank = next(int(letter) for letter in op.kind if letter.isdigit())
    tracker.pin(f"{op} mixes them", *axes[-rank:])
    result = [*axes[:-rank], *[None] * rank]
    return result if tracker.is_tensor_name(op.name) else [result, result]


def unpool(op: Op, tracker: Tracker) -> Axes:
    tracker.tie(op, *(tracker.axes(operand)[1] for operand in op.args[:2]))
    axes = tracker.axes(op.args[0])
    tracker.pin(f"{op} mixes them", *axes[2:])
    return [*axes[:2], *untracked(tracker.shape(op)[2:])]


def along(op: Op, tracker: Tracker) -> Axes | list[Axes]:
    """Operators that work by position along `dim`, and leave the other axes alone."""
    axes = tracker.axes(op.args[0])
    named = (-2, -1) if op.kind in ("tril", "triu") else op.argument("dims", op.argument("dim"))
    if named is None or named == []:
        tracker.pin(f"{op} works on them by position", *axes)
        return untracked(tracker.shape(op))
    for axis in [named] if isinstance(named, int) else named:
        tracker.pin(f"{op} works on them by position", axes[axis])
        axes[axis] = None
    if op.kind == "gather":
        picks = tracker.axes(op.argument("index"))
        same = zip(tracker.shape(op), tracker.shape(op.args[0]), strict=True)
        for axis, (after, before) in enumerate(same):
            axes[axis] = tracker.tie(op, picks[axis], axes[axis] if after == before else None)
        tracker.pin(f"{op} works on them by position", *_lost(tracker.axes(op.args[0]), axes))
    else:
        for name in op.reads[1:]:
            tracker.pin_value(f"they steer {op}", name)
    return axes if tracker.is_tensor_name(op.name) else [axes, axes]


def _lost(before: Axes, after: Axes) -> Axes:
    return [old for old, new in zip(before, after, strict=True) if new is None]


def _first_result(op: Op, tracker: Tracker, axes: Axes) -> Axes | list[Axes]:
    if tracker.is_tensor_name(op.name):
        return axes
    return [axes] + [untracked(x.shape) for x in tracker.program.examples[op.name][1:]]


_LIKE = {f"{start}_like" for start in ("zeros", "ones", "empty", "full", "rand", "randn")}

RULES: dict[str, Rule] = {
    **dict.fromkeys({*ACTIVATIONS, *_LIKE, *UNTAGGED_POINTWISE}, elementwise),
    **dict.fromkeys(COPIES, unchanged),
    **dict.fromkeys({"mul", "div"}, scaling),
    **dict.fromkeys({"batch_norm", "_native_batch_norm_legit", "instance_norm"}, per_channel),
    **dict.fromkeys(
        {*POOLS, *(f"{pool}_with_indices" for pool in POOLS), *RESIZES},
        spatial,
    ),
    **dict.fromkeys({"roll", "flip", "cumsum", "cumprod", "sort", "topk", "tril", "triu"}, along),
    **dict.fromkeys({"index_select", "gather"}, along),
    **dict.fromkeys({"max_unpool2d", "max_unpool3d"}, unpool),
    "prelu": per_channel,
    "grid_sampler": per_channel_map,
}
