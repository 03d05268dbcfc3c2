"""One form for the many ways in which users spell a batch."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from trainloop.errors import InputError
from trainloop.progress import track

Unpack = Callable[[Any], Any]
"""Turns a user's batch into `inputs` or `(inputs, target)`."""


@dataclass(frozen=True)
class Batch:
    """A network's arguments, and the target if there is one. Samples lie along axis 0."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    target: Any = None

    def __len__(self) -> int:
        return len(self.inputs[0])

    @property
    def inputs(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    def feed(self, network: Callable[..., Any]) -> Any:
        return network(*self.args, **self.kwargs)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(*tree_map_only(Tensor, change, (self.args, self.kwargs, self.target)))

    def to(self, device: torch.device) -> "Batch":
        return self.map(lambda tensor: tensor.to(device))

    def cast(self, dtype: torch.dtype) -> "Batch":
        """Convert the floating-point tensors. Labels, token ids and masks stay as they are."""
        return self.map(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)

    def take(self, rows: Tensor | slice) -> "Batch":
        def taken(item: Any) -> Any:
            if self.lists_samples(item):
                places = torch.arange(len(self))[rows.cpu() if isinstance(rows, Tensor) else rows]
                if isinstance(item, np.ndarray):
                    return item[places.numpy()]
                return type(item)(item[place] for place in places.tolist())
            return item[rows] if isinstance(item, Tensor) and self.is_per_sample(item) else item

        args, kwargs = tree_map_only(Tensor, taken, (self.args, self.kwargs))
        return Batch(args, kwargs, tree_map(taken, self.target, is_leaf=self.lists_samples))

    def resized(self, size: int) -> "Batch":
        """The first `size` samples, repeated if there are too few."""
        return self.take(torch.arange(size) % len(self))

    def is_per_sample(self, tensor: Tensor) -> bool:
        return tensor.ndim > 0 and len(tensor) == len(self)

    def lists_samples(self, target: Any) -> bool:
        """Whether it is an array, or a list with an item for each sample. A list of tensors that
        each have a row for every sample is several targets."""
        if isinstance(target, np.ndarray):
            return target.shape[:1] == (len(self),)
        if type(target) not in (list, tuple) or len(target) != len(self):
            return False
        tensors = tensors_in(target)
        return not (tensors and all(map(self.is_per_sample, tensors)))


def tensors_in(nested: Any) -> list[Tensor]:
    """Every tensor in nested tuples, lists, dicts and dataclasses, in a fixed order."""
    found = []
    for leaf in tree_leaves(nested):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif is_dataclass(leaf) and not isinstance(leaf, type):
            found += tensors_in([getattr(leaf, item.name) for item in fields(leaf)])
    return found


def with_tensors(nested: Any, tensors: Sequence[Tensor]) -> Any:
    """A copy that has these in the places of `tensors_in`."""
    pairs = zip(tensors_in(nested), tensors, strict=True)
    return copy.deepcopy(nested, {id(old): new for old, new in pairs})


def float_outputs(output: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(output) if tensor.is_floating_point()]


def concatenate(batches: Sequence[Batch]) -> Batch:
    """Join batches whose samples have the same shapes."""

    def join(first: Any, *others: Any) -> Any:
        stacks = isinstance(first, Tensor) and batches[0].is_per_sample(first)
        return torch.cat([first, *others]) if stacks else first

    def join_targets(first: Any, *others: Any) -> Any:
        if not batches[0].lists_samples(first):
            return join(first, *others)
        if isinstance(first, np.ndarray):
            return np.concatenate([first, *others])
        return type(first)(chain(first, *others))

    args, kwargs = tree_map(join, *[(batch.args, batch.kwargs) for batch in batches])
    targets = [batch.target for batch in batches]
    return Batch(args, kwargs, tree_map(join_targets, *targets, is_leaf=batches[0].lists_samples))


def as_batch(raw: Any, unpack: Unpack | None = None) -> Batch:
    """Read `inputs` or `(inputs, target)`. A two-item tuple or list is always the latter."""
    if isinstance(raw, Batch):
        return raw
    if unpack:
        raw = unpack(raw)
    inputs, target = raw if isinstance(raw, tuple | list) and len(raw) == 2 else (raw, None)
    if isinstance(inputs, Mapping):
        kwargs = dict(inputs)
        labels = kwargs.pop("labels", None)
        batch = Batch((), kwargs, labels if target is None else target)
    else:
        batch = Batch(tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}, target)
    if not batch.inputs or batch.inputs[0].ndim == 0:
        raise InputError(
            f"A batch's inputs are a {type(inputs).__name__} with no tensor of samples. A batch is "
            "`inputs` or `(inputs, target)`; pass `unpack=` for any other form."
        )
    return batch


class Batches:
    """A user's iterable, read as fp32 batches each time it is iterated."""

    def __init__(self, data: Iterable[Any], unpack: Unpack | None = None) -> None:
        if isinstance(data, Tensor | Mapping | str) or not isinstance(data, Iterable):
            raise InputError(
                f"`data` is a {type(data).__name__}, and must be an iterable of batches, such as "
                "a DataLoader or a list. For a single batch, pass `[batch]`."
            )
        self.data = data
        self.unpack = unpack

    def __iter__(self) -> Iterator[Batch]:
        return (as_batch(raw, self.unpack).cast(torch.float32) for raw in self.data)

    def __len__(self) -> int:
        """The number of batches. An iterable with no length of its own is read through once."""
        try:
            return len(self.data)  # type: ignore[arg-type]
        except TypeError:
            return sum(1 for _ in track((x for x in self.data), "counting the batches"))


def unpack_for(model: nn.Module, unpack: Unpack | None) -> Unpack | None:
    """The user's `unpack`, or else one that also reads a detector's lists of images, or a data
    set's column `label`.

    Tensors (3, H, W) for a forward that takes one argument are taken as such a list. They
    are padded to one size and stacked, as detectors do themselves.
    """
    parameters = inspect.signature(model.forward).parameters
    required = [p.kind for p in parameters.values() if p.default is p.empty]
    stacks = required == [inspect.Parameter.POSITIONAL_OR_KEYWORD]
    renames = "labels" in parameters and "label" not in parameters
    if unpack or not (stacks or renames):
        return unpack
    return _Unpacking(stacks, renames)


@dataclass(frozen=True)
class _Unpacking:
    stacks_images: bool
    renames_label: bool

    def __call__(self, raw: Any) -> Any:
        if self.renames_label and isinstance(raw, Mapping) and "labels" not in raw:
            # Hugging Face's collators do this, and torch's does not.
            return {"labels" if key == "label" else key: value for key, value in raw.items()}
        return _stack_images(raw) if self.stacks_images else raw


def _stack_images(raw: Any) -> Any:
    images = raw[0] if isinstance(raw, tuple | list) and len(raw) == 2 else raw
    if isinstance(images, tuple) and len(images) == 1 and isinstance(images[0], list):
        [images] = images
    listed = isinstance(images, tuple | list) and len(images) > 0
    if not listed or not all(_is_image(item) for item in images):
        return raw
    height, width = (max(image.shape[axis] for image in images) for axis in (1, 2))
    return torch.stack([F.pad(x, (0, width - x.shape[2], 0, height - x.shape[1])) for x in images])


def _is_image(item: Any) -> bool:
    return (
        isinstance(item, Tensor) and item.ndim == 3 and len(item) == 3 and min(item.shape[1:]) >= 32
    )
