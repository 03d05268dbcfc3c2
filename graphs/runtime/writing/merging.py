"""Edits of an exported step, for what Optimum assumes of it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnxscript import ir

from graphs.ir.generation.step import PAST, PRESENT

LATER_STEP = "use_cache_branch"
# The runtime maps weights from a file in place if each starts a page.
_PAGE = 2**16


def merge_steps(graph: ir.Graph) -> None:
    """Make it an If over a first step, which gives the source's keys and values, and a later one,
    which takes them as inputs and gives empty ones. The two share the weights."""
    outputs, given = list(graph.outputs), {x.name: x for x in graph.inputs}
    pasts: dict[ir.Value, ir.Value] = {}
    for value in outputs:
        if ".encoder." in (name := str(value.name)):
            batch, heads, _, width = _sizes(value)
            past = ir.val(
                name.replace(PRESENT, PAST), value.dtype, [batch, heads, "source_length", width]
            )
            pasts[value] = given[past.name] = past
    later = ir.val(LATER_STEP, ir.DataType.BOOL, [1])
    # Optimum feeds the cache in the order of the outputs.
    cached = [given.pop(str(x.name).replace(PRESENT, PAST)) for x in outputs[1:]]
    branches = {
        "then_branch": _branch(graph, outputs, pasts, "later"),
        "else_branch": _branch(graph, outputs, {}, "first"),
    }
    choice = ir.node("If", [later], branches, num_outputs=len(outputs))
    for new, old in zip(choice.outputs, outputs, strict=True):
        new.name, new.type, new.shape = old.name, old.type, pasts.get(old, old).shape
    graph.outputs[:] = choice.outputs
    graph.remove(list(graph), safe=True)
    graph.append(choice)
    graph.inputs[:] = [*given.values(), *cached, later]


def _branch(
    graph: ir.Graph, outputs: Sequence[ir.Value], pasts: Mapping[ir.Value, ir.Value], name: str
) -> ir.Graph:
    needed, kept = {x for x in outputs if x not in pasts}, []
    for node in reversed(graph):
        if needed.intersection(node.outputs):
            needed |= {x for x in node.inputs if x is not None and x not in pasts}
            kept.append(node)
    copies, nodes = dict(pasts), []
    for node in reversed(kept):
        inputs = [x and copies.get(x, x) for x in node.inputs]
        count = len(node.outputs)
        nodes.append(
            ir.Node(node.domain, node.op_type, inputs, node.attributes.values(), num_outputs=count)
        )
        for new, old in zip(nodes[-1].outputs, node.outputs, strict=True):
            new.name, new.type, new.shape = old.name and f"{name}/{old.name}", old.type, old.shape
            copies[old] = new
    for value, past in pasts.items():
        _, heads, _, width = _sizes(past)
        empty = np.zeros([0, heads, 1, width], np.float32)
        nodes.append(ir.node("Constant", [], {"value": ir.tensor(empty)}))
        copies[value] = new = nodes[-1].outputs[0]
        new.name, new.type = f"{name}/{value.name}", value.type
    return ir.Graph([], [copies[x] for x in outputs], nodes=nodes, name=name)


def take_any_width(graph: ir.Graph) -> None:
    """Optimum takes a head's width to be the model's over the number of heads, and makes the empty
    cache so. An empty tensor reshapes to the right one."""
    for past in (x for x in graph.inputs if str(x.name).startswith(PAST)):
        *others, width = _sizes(past)
        shape = ir.node("Constant", [], {"value_ints": [0, 0, 0, width]})
        reshape = ir.node("Reshape", [past, shape.outputs[0]])
        for node, place in [use for use in past.uses() if use.node is not reshape]:
            node.replace_input_with(place, reshape.outputs[0])
        graph.insert_before(graph[0], [shape, reshape])
        for value, role in ((shape.outputs[0], "shape"), (reshape.outputs[0], "reshaped")):
            value.name = f"{past.name}:{role}"
        past.shape = ir.Shape([*others, "head_width"])


def share_weights(models: Sequence[ir.Model], location: str) -> bytes:
    """The content of a file at `location`, to which the models now refer for each weight that they
    all hold, such as a table of tokens."""
    stored = [
        {x.const_value.tobytes(): x for x in model.graph.initializers.values() if x.const_value}
        for model in models
    ]
    content = b""
    for data in [x for x in stored[0] if len(x) >= _PAGE and all(x in own for own in stored)]:
        for value in (own[data] for own in stored):
            assert value.const_value is not None
            form = {"shape": value.const_value.shape, "name": str(value.name)}
            place = (location, len(content), len(data), value.const_value.dtype)
            value.const_value = ir.ExternalTensor(*place, **form)  # type: ignore[arg-type]
        content += data + bytes(-len(data) % _PAGE)
    return content


def _sizes(value: ir.Value) -> list[Any]:
    return list(value.shape or ())
