"""The shape of a network's inputs, with no data in it."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from mlbase.batches import Batch, Layout, are_offsets, arranged_like
from mlbase.data.sampling import with_largest_samples
from mlbase.errors import InputError
from mlbase.graph_inputs import OpenGraph

# Export takes a size of 1 for a constant.
EXAMPLE_BATCH_SIZE = 2
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    **{"+": operator.add, "*": operator.mul, "/": operator.truediv, "**": operator.pow},
    **{"//": operator.floordiv, "%": operator.mod, "max": torch.sym_max, "min": torch.sym_min},
    **{"==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le},
    **{">": operator.gt, ">=": operator.ge, "and": operator.and_, "or": operator.or_},
}


@dataclass(frozen=True)
class Condition:
    """A test of the inputs' sizes, as plain data. A term is a number, `("size", input, axis)`, or
    an operator and its terms, as in `("<=", ("size", 0, 1), 128)`."""

    term: Any

    def fold(
        self,
        size: Callable[[int, int], Any],
        number: Callable[[float], Any],
        operators: Mapping[str, Callable[[Any, Any], Any]],
    ) -> Any:
        """Its value, where sizes, numbers and operators mean these."""

        def value(term: Any) -> Any:
            if isinstance(term, int | float):
                return number(term)
            name, *terms = term
            return size(*terms) if name == "size" else reduce(operators[name], map(value, terms))

        return value(self.term)

    def holds(self, shapes: Sequence[Sequence[int]]) -> bool:
        try:
            return bool(self.fold(lambda index, axis: shapes[index][axis], lambda n: n, _OPERATORS))
        except ZeroDivisionError:
            return False

    def spelled(self, inputs: Sequence[str]) -> str:
        """As Python, with these names for the inputs."""
        forms = {x: f"{x}({{}}, {{}})" if x[0] == "m" else f"({{}} {x} {{}})" for x in _OPERATORS}
        operators = {name: form.format for name, form in forms.items()}
        return str(self.fold(lambda i, axis: f"{inputs[i]}.shape[{axis}]", str, operators))[1:-1]

    def of_input(self, index: int) -> "Condition":
        """The same test, with every size read from one input."""
        operators = {name: partial(_term, name) for name in _OPERATORS}
        return Condition(self.fold(lambda _, axis: ("size", index, axis), lambda n: n, operators))

    @property
    def axes(self) -> set[tuple[int, int]]:
        return {(x[1], x[2]) for x in _leaves(self.term) if not isinstance(x, int | float)}

    @property
    def numbers(self) -> list[float]:
        return [abs(x) for x in _leaves(self.term) if isinstance(x, int | float)]


def _term(*parts: Any) -> Any:
    return parts


def _leaves(term: Any) -> Iterator[Any]:
    if isinstance(term, int | float) or term[0] == "size":
        yield term
    else:
        yield from (leaf for inner in term[1:] for leaf in _leaves(inner))


@dataclass(frozen=True)
class Signature:
    """An example batch, and for each of its tensors the axes whose size is free.

    Once the model has been tried at other sizes, `seen_axes` are those that the data itself varied.
    A capture holds only at the sizes that meet its `conditions`.
    """

    example: Batch
    free_axes: tuple[tuple[int, ...], ...]
    seen_axes: tuple[tuple[int, ...], ...] | None = None
    conditions: tuple[Condition, ...] = ()

    @classmethod
    def of(cls, sample: Sequence[Batch]) -> "Signature":
        """The batch axis is free, and so is any axis whose size differs within the sample."""
        largest = with_largest_samples(sample)
        free_axes = []
        for index, own in enumerate(largest.sample_axes):
            shapes = zip(*(batch.inputs[index].shape for batch in sample), strict=True)
            varying = {axis for axis, sizes in enumerate(shapes) if len(set(sizes)) > 1}
            free_axes.append(tuple(sorted(varying if own is None else {own, *varying})))
        example = replace(largest, target=None).resized(EXAMPLE_BATCH_SIZE)
        return cls(example, tuple(free_axes))

    @property
    def other_free_axes(self) -> list[tuple[int, int]]:
        """Those that hold no samples, each as the index of an input and one of its axes."""
        pairs = enumerate(zip(self.free_axes, self.example.sample_axes, strict=True))
        return [(index, axis) for index, (axes, own) in pairs for axis in axes if axis != own]

    @property
    def as_seen(self) -> "Signature":
        """With only the axes that the data needs free."""
        return replace(self, free_axes=self.seen_axes or self.free_axes)

    @property
    def can_narrow(self) -> bool:
        return self.free_axes != self.as_seen.free_axes

    def unmet(self, call: Batch) -> str | None:
        """The first of the conditions that the call's sizes do not meet."""
        shapes = [tensor.shape for tensor in call.inputs]
        names = [f"input_{index}" for index in range(len(shapes))]
        return next((x.spelled(names) for x in self.conditions if not x.holds(shapes)), None)

    def arrange(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        """A call's arguments, with the keywords in the example's order."""
        expected = self.example
        if len(args) != len(expected.args) or kwargs.keys() != expected.kwargs.keys():
            raise InputError(
                f"The network was captured with {len(expected.args)} positional arguments and the "
                f"keywords {list(expected.kwargs)}, not with {len(args)} and {list(kwargs)}."
            )
        args, kwargs = arranged_like((args, kwargs), (expected.args, expected.kwargs))
        return Batch(args, kwargs, layout=expected.layout)

    def check_constants(self, call: Batch) -> None:
        """A capture holds every flag and number at the value that it had."""
        given = call.arguments
        for name, value in self.example.arguments.items():
            if (old := _constants(value)) != (new := _constants(given[name])):
                raise InputError(
                    f"The network was captured with {name} = {old}, and cannot take {new}. Pass "
                    "what varies as a tensor, or make a result for each value."
                )

    def check_sizes(self, call: Batch) -> None:
        """A capture may hold the size of any axis that was tried and found not to be free."""
        if unmet := self.unmet(call):
            raise InputError(
                f"The network was captured where {unmet}, and its forward does something else at "
                "these sizes. Make a result for each side."
            )
        inputs = zip(call.inputs, self.example.inputs, self.free_axes, strict=False)
        for index, (given, example, free) in enumerate(inputs if self.seen_axes else ()):
            for axis, (new, old) in enumerate(zip(given.shape, example.shape, strict=False)):
                if axis not in free and given.ndim == example.ndim and new != old > 1:
                    raise InputError(
                        f"The network was captured with a size of {old} on axis {axis} of input "
                        f"{index + 1}, and does not hold at {new}. Make a result for each size."
                    )

    def to_json(self) -> dict[str, Any]:
        return {
            "args": describe_value(self.example.args),
            "kwargs": describe_value(self.example.kwargs),
            "free_axes": self.free_axes,
            "seen_axes": self.seen_axes,
            "layout": {"axes": self.example.layout.axes, "samples": self.example.layout.samples},
            "conditions": [condition.term for condition in self.conditions],
        }

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Signature":
        stated = content.get("layout", {})
        layout = Layout(tuple(stated.get("axes", ())), stated.get("samples"))
        example = Batch(
            rebuild_value(content["args"]), rebuild_value(content["kwargs"]), layout=layout
        )
        seen = tuple(map(tuple, content.get("seen_axes") or ())) or None
        conditions = tuple(map(Condition, content.get("conditions", ())))
        return cls(example, tuple(map(tuple, content["free_axes"])), seen, conditions)


def _constants(value: Any) -> str:
    """The value, less what a capture does not hold: tensors, and lists of names."""
    if isinstance(value, OpenGraph | dict):
        items = value.attributes if isinstance(value, OpenGraph) else value
        return "{" + ", ".join(f"{key}: {_constants(item)}" for key, item in items.items()) + "}"
    if isinstance(value, tuple | list):
        return f"[{', '.join(_constants(item) for item in value if not isinstance(item, str))}]"
    if isinstance(value, int | float):
        return str(value if isinstance(value, bool) or value % 1 else int(value))
    return repr(value) if value is None or isinstance(value, str | Enum) else "a tensor"


def describe_value(value: Any) -> Any:
    """As JSON, with the shape and type of each tensor in place of its values."""
    if isinstance(value, OpenGraph):
        return {"graph": describe_value(list(value.attributes.items())), "batched": value.batched}
    if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
        return {"items": describe_value(list(value.items()))}
    if isinstance(value, Tensor):
        described = {"shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
        return described | ({"last_offset": int(value[-1])} if are_offsets(value) else {})
    if isinstance(value, dict):
        return {"dict": {key: describe_value(item) for key, item in value.items()}}
    if isinstance(value, tuple | list):
        return {"tuple" if isinstance(value, tuple) else "list": [describe_value(x) for x in value]}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise InputError(f"An input of type {type(value).__name__} cannot be described in a file.")


def rebuild_value(described: Any) -> Any:
    match described:
        case {"shape": [count], "dtype": dtype, "last_offset": last}:
            return (torch.arange(count) * last // (count - 1)).to(getattr(torch, dtype))
        case {"shape": shape, "dtype": dtype}:
            return torch.zeros(shape, dtype=getattr(torch, dtype))
        case {"graph": items, "batched": batched}:
            return OpenGraph.stock(dict(rebuild_value(items)), batched)
        case {"items": items}:
            return dict(rebuild_value(items))
        case {"dict": items}:
            return {key: rebuild_value(item) for key, item in items.items()}
        case {"tuple": items}:
            return tuple(rebuild_value(item) for item in items)
        case {"list": items}:
            return [rebuild_value(item) for item in items]
    return described
