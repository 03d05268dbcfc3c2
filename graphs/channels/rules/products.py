"""Matrix products, einsum and attention."""

from collections import defaultdict

from graphs.channels.rules.channelwise import broadcast
from graphs.channels.stated import first_stated
from graphs.channels.tracker import Axes, NoRule, Rule, Tracker
from graphs.channels.widths import Width
from graphs.ir.contractions import PRODUCTS, contraction_of
from graphs.ir.program import Op
from graphs.ir.sizes import origin_of


def contraction(op: Op, tracker: Tracker) -> Axes:
    """Axes with the same label are tied, and those that the result lacks are summed over."""
    found = contraction_of(op, tracker.program)
    if found is None:
        raise NoRule
    places = defaultdict(list)
    for operand, labels in found.operands:
        for axis, label in enumerate(labels):
            if tracker.shape(operand)[axis] > 1:
                places[label].append((operand, axis))
    ids = {
        label: tracker.tie(op, *(tracker.axes(operand)[axis] for operand, axis in group))
        for label, group in places.items()
    }
    activations = tracker.program.activations
    for label, group in places.items():
        operand, axis = group[0]
        if label not in found.result:
            tracker.mix(op, operand, axis)
        elif op.name in activations and len(group) == 1 and operand.name not in activations:
            tracker.write(op, operand, axis, ids[label])
    result = [ids.get(label) for label in found.result]
    if found.addend:
        added = broadcast(op, tracker, tracker.shape(op), [found.addend])
        for axis, size in enumerate(tracker.shape(found.addend), -len(tracker.shape(found.addend))):
            if size > 1:
                tracker.tie(op, result[axis], added[axis])
    return result


def attention(op: Op, tracker: Tracker) -> Axes:
    """softmax(scale q k^T + mask) v. Heads lie on the leading axes, which all four share."""
    query, key, value, mask = op.args[:4]
    q, k, v = map(tracker.axes, (query, key, value))
    operands = [query, key, value, *([mask] if mask else [])]
    leading = broadcast(op, tracker, tracker.shape(op), operands, trailing=2)
    if op.argument("enable_gqa") and (shared := tracker.shape(key)[-3]) < tracker.shape(op)[-3]:
        runs = tracker.tie_runs(op, q[-3], tracker.shape(op)[-3] // shared)
        if shared > 1:
            tracker.tie(op, runs, k[-3], v[-3])
    tokens = [q[-2], k[-2], v[-2], *(tracker.axes(mask)[-2:] if mask else [])]
    tracker.pin(f"{op} takes them for tokens", *tokens)
    tracker.tie(op, q[-1], k[-1])
    tracker.mix(op, query, -1)
    if op.argument("scale") is None:
        tracker.scales.append((op, Width.of(q[-1], tracker.shape(query)[-1]), -0.5))
    elif origin_of(scale := first_stated(op, op.argument("scale"))):
        tracker.scales.append((op, scale, 1))
    return [*leading, None, v[-1]]


RULES: dict[str, Rule] = {
    **dict.fromkeys(PRODUCTS, contraction),
    "scaled_dot_product_attention": attention,
}
