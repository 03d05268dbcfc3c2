"""The shape of a network's inputs, with no data in it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from trainloop import Batch, InputError, with_largest_samples

# Export takes a size of 1 for a constant.
EXAMPLE_BATCH_SIZE = 2


@dataclass(frozen=True)
class Signature:
    """An example batch, and for each of its tensors the axes whose size is free.

    Once the model has been tried at other sizes, `seen_axes` are those that the data itself varied.
    """

    example: Batch
    free_axes: tuple[tuple[int, ...], ...]
    seen_axes: tuple[tuple[int, ...], ...] | None = None

    @classmethod
    def of(cls, sample: Sequence[Batch]) -> "Signature":
        """The batch axis is free, and so is any axis whose size differs within the sample."""
        largest = with_largest_samples(sample)
        free_axes = []
        for index, tensor in enumerate(largest.inputs):
            shapes = [batch.inputs[index].shape for batch in sample]
            varying = [axis for axis in range(1, tensor.ndim) if len({s[axis] for s in shapes}) > 1]
            free_axes.append((0, *varying) if largest.is_per_sample(tensor) else tuple(varying))
        example = Batch(largest.args, largest.kwargs).resized(EXAMPLE_BATCH_SIZE)
        return cls(example, tuple(free_axes))

    @property
    def as_seen(self) -> "Signature":
        """With only the axes that the data needs free."""
        return replace(self, free_axes=self.seen_axes or self.free_axes)

    def arrange(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        """A call's arguments, with the keywords in the example's order."""
        expected = self.example
        if len(args) != len(expected.args) or kwargs.keys() != expected.kwargs.keys():
            raise InputError(
                f"The network was captured with {len(expected.args)} positional arguments and the "
                f"keywords {list(expected.kwargs)}, not with {len(args)} and {list(kwargs)}."
            )
        return Batch(args, {name: kwargs[name] for name in expected.kwargs})

    def to_json(self) -> dict[str, Any]:
        return {
            "args": _describe(self.example.args),
            "kwargs": _describe(self.example.kwargs),
            "free_axes": self.free_axes,
            "seen_axes": self.seen_axes,
        }

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Signature":
        example = Batch(_rebuild(content["args"]), _rebuild(content["kwargs"]))
        seen = tuple(map(tuple, content.get("seen_axes") or ())) or None
        return cls(example, tuple(map(tuple, content["free_axes"])), seen)


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        return {"shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
    if isinstance(value, dict):
        return {"dict": {key: _describe(item) for key, item in value.items()}}
    if isinstance(value, tuple | list):
        return {"tuple" if isinstance(value, tuple) else "list": [_describe(x) for x in value]}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise InputError(f"An input of type {type(value).__name__} cannot be described in a file.")


def _rebuild(described: Any) -> Any:
    match described:
        case {"shape": shape, "dtype": dtype}:
            return torch.zeros(shape, dtype=getattr(torch, dtype))
        case {"dict": items}:
            return {key: _rebuild(item) for key, item in items.items()}
        case {"tuple": items}:
            return tuple(_rebuild(item) for item in items)
        case {"list": items}:
            return [_rebuild(item) for item in items]
    return described
