"""Making a file fail on inputs of sizes at which it would be wrong."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from onnxscript import ir

from graphs.ir.signature import Condition

CONDITIONS = "size_conditions"
_ARITHMETIC = {
    **{"+": "Add", "*": "Mul", "/": "Div", "**": "Pow"},
    **{"max": "Max", "min": "Min", "or": "Max", "and": "Min"},
}
_COMPARISONS = {
    **{"==": "Equal", "<": "Less", "<=": "LessOrEqual"},
    **{">": "Greater", ">=": "GreaterOrEqual"},
}


def refuse_unless(
    model: ir.Model, conditions: Sequence[Condition], outputs: int | None = None
) -> None:
    """ONNX has no assertion. A lookup past the end of a table fails, and the runtime's message has
    the node's name. Every output, or so many of them, waits for that lookup, so no optimizer drops
    it."""
    graph = model.graph

    def add(operator: str, *inputs: ir.Value, name: str | None = None, **attributes: Any) -> Any:
        graph.append(node := ir.node(operator, inputs, attributes, name=name))
        node.outputs[0].name = f"sizes:{len(graph)}"
        return node.outputs[0]

    def constant(value: Any, dtype: type = np.float64) -> Any:
        return add("Constant", value=ir.tensor(np.array(value, dtype)))

    def size(index: int, axis: int) -> Any:
        own = add("Gather", add("Shape", graph.inputs[index]), constant(axis, np.int64))
        return add("Cast", own, to=ir.DataType.DOUBLE)

    def compare(operator: str, left: Any, right: Any) -> Any:
        return add("Cast", add(operator, left, right), to=ir.DataType.DOUBLE)

    operators: dict[str, Callable[[Any, Any], Any]] = {
        **{symbol: partial(add, name) for symbol, name in _ARITHMETIC.items()},
        **{symbol: partial(compare, name) for symbol, name in _COMPARISONS.items()},
        "!=": lambda a, b: add("Sub", constant(1), compare("Equal", a, b)),
        "//": lambda a, b: add("Floor", add("Div", a, b)),
        "%": lambda a, b: add("Sub", a, add("Mul", b, operators["//"](a, b))),
    }
    names = [str(value.name) for value in graph.inputs]
    by_text = {condition.spelled(names): condition for condition in conditions}
    model.metadata_props[CONDITIONS] = json.dumps(list(by_text))
    for text, condition in by_text.items():
        fails = add("Sub", constant(1), condition.fold(size, constant, operators))
        place = add("Cast", fails, to=ir.DataType.INT64)
        zero = add("Gather", constant([0], np.int64), place, name=f"This file needs {text}")
        for index, old in enumerate(graph.outputs[:outputs]):
            new = add("Reshape", old, add("Add", add("Shape", old), zero), allowzero=1)
            new.type, new.shape = old.type, old.shape
            graph.outputs[index] = new
            new.name, old.name = old.name, f"{new.name}:unchecked"
