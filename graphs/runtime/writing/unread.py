"""Leaving out work that no output reads, such as all but one token in a classifier's last block.

Where a value is read at one index of an axis alone, and its operator treats that axis's entries
apart, the operator needs only that index of its inputs. So the need passes back through the graph,
until it meets a value that is read whole. The outputs stay the same.
"""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from onnxscript import ir, optimizer

_POINTWISE = {
    *("Add", "Sub", "Mul", "Div", "Sum", "Pow", "Max", "Min", "Where", "Clip", "Neg", "Abs"),
    *("Relu", "LeakyRelu", "Elu", "Gelu", "Erf", "Tanh", "Sigmoid", "HardSigmoid", "HardSwish"),
    *("Softplus", "Mish", "Exp", "Log", "Sqrt", "Reciprocal", "Round", "IsNaN", "Cast", "Identity"),
}


class Need(NamedTuple):
    """Only this `entry` of the `axis` is read. The axis counts from the end."""

    axis: int
    entry: int


Axes = dict[int, int] | None
"""By the place of each input that has an output's axis, which of its own that is. None if the
operator mixes that axis's entries."""


def leave_out_unread(graph: ir.Graph) -> None:
    """A narrowed value keeps its axis, at size 1."""
    _read_sizes_from_inputs(graph)
    needs: dict[tuple[ir.Node, int], Need] = {}
    narrowed: dict[ir.Value, Need] = {}
    picks = []
    for node in reversed(graph):
        if (picked := _picked(node)) is not None:
            needs[node, 0] = picked
            picks.append(node)
        elif len(node.outputs) == 1 and not (value := node.outputs[0]).is_graph_output():
            read = {needs.get((use.node, use.idx)) for use in value.uses()}
            need = read.pop() if len(read) == 1 else None
            if need and (axes := _input_axes(node, need.axis)):
                narrowed[value] = need
                needs |= {(node, place): Need(axis, need.entry) for place, axis in axes.items()}

    for node in picks:
        if node.inputs[0] in narrowed:
            for place, x in enumerate((0, 1) if node.op_type == "Slice" else (0,), 1):
                old = _constant(node.inputs[place])
                assert old is not None
                node.replace_input_with(place, _stored(graph, node, np.full_like(old, x)))
    for value, (axis, _) in narrowed.items():
        producer = value.producer()
        assert producer and value.shape is not None
        node = producer
        for place, source in enumerate(node.inputs):
            if source is not None and source not in narrowed and (node, place) in needs:
                node.replace_input_with(place, _taken(graph, node, source, needs[node, place]))
        if node.op_type == "Reshape":
            stays = np.arange(-len(value.shape), 0) != axis
            others = [_stored(graph, node, stays), node.inputs[1], _stored(graph, node, 1)]
            node.replace_input_with(1, _inserted(graph, node, ir.node("Where", others)))
        value.shape = _at_one(value.shape, axis)


def skip_undone_reshapes(model: ir.Model) -> None:
    """Such as splitting into heads and joining them again, around fused attention. The runtime
    sees that only where sizes are fixed."""
    for node in model.graph:
        source = result = node.outputs[0]
        if node.op_type != "Reshape" or result.is_graph_output():
            continue
        while (maker := source.producer()) and maker.op_type in ("Reshape", "Identity"):
            assert maker.inputs[0] is not None
            source = maker.inputs[0]
        if result.shape and not result.shape.has_unknown_dim() and source.shape == result.shape:
            result.replace_all_uses_with(source)
    optimizer.remove_unused_nodes(model)


def _read_sizes_from_inputs(graph: ir.Graph) -> None:
    """A value whose size is asked for would count as read whole."""
    known = {size: (x, axis) for x in graph.inputs for axis, size in enumerate(x.shape or ())}
    for node in graph:
        if node.op_type == "Shape" and (shape := _shape(node, 0)):
            sizes = shape[node.attributes.get_int("start", 0) : node.attributes.get_int("end")]
            if len(sizes) == 1 and sizes[0] in known and _is_same(sizes[0], sizes[0]):
                source, axis = known[sizes[0]]
                node.replace_input_with(0, source)
                node.attributes.add(ir.AttrInt64("start", axis))
                node.attributes.add(ir.AttrInt64("end", axis + 1))


def _picked(node: ir.Node) -> Need | None:
    """What a Gather or Slice of one fixed index reads."""
    if node.op_type not in ("Gather", "Slice") or (shape := _shape(node, 0)) is None:
        return None
    fixed = [x for x in map(_constant, node.inputs[1:]) if x is not None and x.size == 1]
    if len(fixed) < len(node.inputs) - 1:
        return None
    index, *others = (int(x.item()) for x in fixed)
    if node.op_type == "Gather":
        return Need(node.attributes.get_int("axis", 0) % len(shape) - len(shape), index)
    stop, axis, step = (*others, *(0, 1)[len(others) - 1 :])
    is_one = stop >= np.iinfo(np.int32).max if index == -1 else stop == index + 1
    # Past the end a slice is empty, where a Gather fails.
    exists = index in (0, -1)
    return Need(axis % len(shape) - len(shape), index) if is_one and exists and step == 1 else None


def _input_axes(node: ir.Node, axis: int) -> Axes:
    """Those at size 1 are broadcast, and stay as they are."""
    rule, result = _RULES.get(node.op_type), node.outputs[0].shape
    if not rule or result is None or result[axis] == 1:
        return None
    if any(x is not None and x.shape is None for x in node.inputs):
        return None
    sizes = {
        (place, own): shape[own]
        for place, own in (rule(node, axis) or {}).items()
        if (shape := _shape(node, place)) is not None and len(shape) >= -own and shape[own] != 1
    }
    # Another free size may turn out to be 1.
    return dict(sizes.keys()) if all(_is_same(x, result[axis]) for x in sizes.values()) else None


def _pointwise(node: ir.Node, axis: int) -> Axes:
    return dict.fromkeys(range(len(node.inputs)), axis)


def _rounding(node: ir.Node, axis: int) -> Axes:
    return {0: axis} if _shape(node, 1) == () else None


def _norm(node: ir.Node, axis: int) -> Axes:
    rank = len(_shape(node, 0) or ())
    first = node.attributes.get_int("axis", -1) % rank - rank
    return _pointwise(node, axis) if axis < first else None


def _reduction(node: ir.Node, axis: int) -> Axes:
    axes = _constant(node.inputs[1]) if len(node.inputs) > 1 else None
    if axes is None or not axes.size or not node.attributes.get_int("keepdims", 1):
        return None
    return {0: axis} if ((axes - axis) % len(_shape(node, 0) or ())).all() else None


def _product(node: ir.Node, axis: int) -> Axes:
    if axis == -1 or len(_shape(node, 0) or ()) < 2 or len(_shape(node, 1) or ()) < 2:
        return None
    return {0: axis} if axis == -2 else {0: axis, 1: axis}


def _weighted(node: ir.Node, axis: int) -> Axes:
    return None if axis == -1 else {0: axis}


def _attention(node: ir.Node, axis: int) -> Axes:
    """The queries, and their rows of the bias."""
    return {0: -2, 5: -2} if axis == -2 and not node.attributes.get_int("unidirectional") else None


def _transpose(node: ir.Node, axis: int) -> Axes:
    order = node.attributes.get_ints("perm")
    return {0: order[axis] - len(order)} if order else None


def _reshape(node: ir.Node, axis: int) -> Axes:
    """The axis survives whole if the same sizes stand before it."""
    old, new = tuple(_shape(node, 0) or ()), tuple(node.outputs[0].shape or ())
    before = Counter(x for x in new[:axis] if x != 1)
    for own in range(-len(old), 0):
        if _is_same(old[own], new[axis]) and Counter(x for x in old[:own] if x != 1) == before:
            return {0: own} if all(_is_same(x, x) for x in before) else None
    return None


_RULES: dict[str, Callable[[ir.Node, int], Axes]] = {
    **dict.fromkeys(_POINTWISE, _pointwise),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _rounding),
    **dict.fromkeys(("LayerNormalization", "Softmax", "LogSoftmax"), _norm),
    **dict.fromkeys(("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2"), _reduction),
    **dict.fromkeys(("MatMulIntegerToFloat", "MatMulNBits"), _weighted),
    "MatMul": _product,
    "MultiHeadAttention": _attention,
    "Transpose": _transpose,
    "Reshape": _reshape,
}


def _taken(graph: ir.Graph, reader: ir.Node, value: ir.Value, need: Need) -> ir.Value:
    """The runtime finds an integer kernel only if DequantizeLinear comes last."""
    maker = value.producer()
    if maker and maker.op_type == "DequantizeLinear" and _rounding(maker, need.axis):
        assert maker.inputs[0] is not None
        codes = _taken(graph, reader, maker.inputs[0], need)
        node = ir.node(maker.op_type, [codes, *maker.inputs[1:]])
    else:
        index = _stored(graph, reader, [need.entry])
        node = ir.node("Gather", [value, index], {"axis": need.axis})
    taken = _inserted(graph, reader, node)
    taken.type, taken.shape = value.type, value.shape and _at_one(value.shape, need.axis)
    return taken


def _inserted(graph: ir.Graph, reader: ir.Node, node: ir.Node) -> ir.Value:
    node.name = node.outputs[0].name = f"unread_{len(graph)}"
    graph.insert_before(reader, node)
    return node.outputs[0]


def _stored(graph: ir.Graph, reader: ir.Node, values: np.typing.ArrayLike) -> ir.Value:
    constant = ir.node("Constant", [], {"value": ir.tensor(np.asarray(values))})
    return _inserted(graph, reader, constant)


def _constant(value: ir.Value | None) -> np.ndarray | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def _shape(node: ir.Node, place: int) -> ir.Shape | None:
    value = node.inputs[place] if place < len(node.inputs) else None
    return None if value is None else value.shape


def _is_same(size: int | ir.SymbolicDim, other: int | ir.SymbolicDim) -> bool:
    """Free sizes with no name may differ."""
    return size == other and (isinstance(size, int) or size.value is not None)


def _at_one(shape: ir.Shape, axis: int) -> ir.Shape:
    return ir.Shape([1 if own == axis else size for own, size in enumerate(shape, -len(shape))])
