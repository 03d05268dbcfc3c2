"""One form for the many ways in which users spell a batch."""

import copy
import hashlib
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from itertools import chain
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from mlbase.errors import InputError
from mlbase.graph_inputs import OpenGraph, is_graph
from mlbase.progress import track

SPAN_KEYS = ("start_positions", "end_positions")
QUERY_KEYS = ("query_id", "query_ids", "qid")
"""Beside `labels`, these keys of a batch say what is right, and are no input of the model."""

Unpack = Callable[[Any], Any]
"""Turns a user's batch into `inputs` or `(inputs, target)`."""


@dataclass(frozen=True)
class Layout:
    """Where a batch's samples lie: along axis 0, unless `axes` gives the axis of each tensor of the
    inputs and the target, or None for one that all samples share.

    A batch that states its number of `samples` stays whole, since its rows refer to each other.
    One that `is_packed` was joined from the user's samples, so no shape or count goes by it.
    Batches of one `run` were neighbours in the data, and may be more alike than others.
    """

    axes: tuple[int | None, ...] = ()
    samples: int | None = None
    is_packed: bool = field(default=False, compare=False)
    run: int | None = field(default=None, compare=False)

    @property
    def is_whole(self) -> bool:
        return self.samples is not None


@dataclass(frozen=True)
class Batch:
    """A network's arguments, and the target if there is one."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    target: Any = None
    layout: Layout = Layout()

    def __len__(self) -> int:
        if self.layout.samples is not None:
            return self.layout.samples
        return self.inputs[0].shape[self.layout.axes[0] or 0 if self.layout.axes else 0]

    @property
    def inputs(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    @property
    def arguments(self) -> dict[str, Any]:
        """By the names that messages give them."""
        return {f"argument {i + 1}": x for i, x in enumerate(self.args)} | self.kwargs

    @property
    def sample_axes(self) -> list[int | None]:
        return [self.axis_of(tensor) for tensor in self.inputs]

    def feed(self, network: Callable[..., Any]) -> Any:
        args, kwargs = self.args, self.kwargs
        if self.layout.is_whole:
            args, kwargs = tree_map_only(
                OpenGraph, OpenGraph.closed, (args, kwargs), lambda x: isinstance(x, OpenGraph)
            )
        return network(*args, **kwargs)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        args, kwargs, target = tree_map_only(Tensor, change, (self.args, self.kwargs, self.target))
        return Batch(args, kwargs, target, self.layout)

    def to(self, device: torch.device) -> "Batch":
        return self.map(lambda tensor: tensor.to(device))

    def cast(self, dtype: torch.dtype) -> "Batch":
        """Convert the floating-point tensors. Labels, token ids and masks stay as they are."""
        return self.map(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)

    def take(self, rows: Tensor | slice) -> "Batch":
        """A batch that stays whole goes with its first row: it gives all of itself, or nothing."""
        places = torch.arange(len(self))[rows.cpu() if isinstance(rows, Tensor) else rows]
        if self.layout.is_whole:
            return self if (places == 0).any() else replace(self, layout=Layout(samples=0))

        def taken(item: Any) -> Any:
            if isinstance(item, Tensor) and (axis := self.axis_of(item)) is not None:
                return item[(*[slice(None)] * axis, rows if isinstance(rows, slice) else places)]
            if not self.lists_samples(item):
                return item
            if isinstance(item, np.ndarray):
                return item[places.numpy()]
            return type(item)(item[place] for place in places.tolist())

        args, kwargs = tree_map_only(Tensor, taken, (self.args, self.kwargs))
        target = tree_map(taken, self.target, is_leaf=self.lists_samples)
        return Batch(args, kwargs, target, self.layout)

    def resized(self, size: int) -> "Batch":
        """The first `size` samples, repeated if there are too few."""
        return self.take(torch.arange(size) % len(self))

    def undivided(self) -> "Batch":
        """As one that stays whole. Its samples are the graphs, if a vector gives the graph of each
        node; the bags, if offsets divide its first input; and else the rows."""
        first, samples = self.inputs[0], len(self.inputs[0])
        for x in self.inputs:
            is_vector = x.shape == first.shape[:1] and x.dtype == torch.long and len(x)
            if is_vector and x[0] == 0 and set(x.diff().tolist()) <= {0, 1}:
                samples = int(x[-1]) + 1
                break
            if first.ndim == 1 and are_offsets(x):
                samples = len(x) - int(x[-1] == len(first))
        return replace(self, layout=Layout(samples=samples))

    def axis_of(self, tensor: Tensor) -> int | None:
        """The axis along which one of its tensors can be divided into samples."""
        if self.layout.is_whole:
            return None
        own = tensors_in((self.args, self.kwargs, self.target)) if self.layout.axes else []
        stated = (axis for x, axis in zip(own, self.layout.axes, strict=False) if x is tensor)
        return next(stated, 0 if tensor.shape[:1] == (len(self),) else None)

    def is_per_sample(self, tensor: Tensor) -> bool:
        return self.axis_of(tensor) == 0

    def lists_samples(self, target: Any) -> bool:
        """Whether it is an array, or a list with an item for each sample. A list of tensors that
        each have a row for every sample is several targets."""
        if isinstance(target, np.ndarray):
            return target.shape[:1] == (len(self),)
        if type(target) not in (list, tuple) or len(target) != len(self):
            return False
        tensors, are_dicts = tensors_in(target), all(isinstance(x, Mapping) for x in target)
        return are_dicts or not (tensors and all(map(self.is_per_sample, tensors)))


def are_offsets(tensor: Tensor) -> bool:
    """Whether it may say where each bag starts in a list of ids: integers that rise from 0."""
    if tensor.ndim != 1 or len(tensor) < 3 or tensor.dtype not in (torch.int32, torch.int64):
        return False
    return bool(tensor[0] == 0 < tensor[-1] and (tensor.diff() >= 0).all())


def tensors_in(nested: Any) -> list[Tensor]:
    """Every tensor in nested tuples, lists, dicts and dataclasses, in a fixed order."""
    found = []
    for leaf in tree_leaves(nested):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif is_dataclass(leaf) and not isinstance(leaf, type):
            found += tensors_in([getattr(leaf, item.name) for item in fields(leaf)])
    return found


def bytes_held(value: Any, seen: set[int] | None = None) -> int:
    """Of every tensor that it keeps alive, also inside objects such as a key-value cache."""
    seen, size = set() if seen is None else seen, 0
    for leaf in tree_leaves(value):
        if id(leaf) not in seen and not isinstance(leaf, type | ModuleType | nn.Module):
            seen.add(id(leaf))
            if isinstance(leaf, Tensor):
                size += leaf.numel() * leaf.element_size()
            elif hasattr(leaf, "__dict__"):
                size += bytes_held(vars(leaf), seen)
    return size


def digest(tensors: Iterable[Tensor]) -> bytes:
    """A hash of their values."""
    hashed = hashlib.blake2b(digest_size=8)
    for tensor in tensors:
        hashed.update(tensor.detach().cpu().to_dense().numpy().tobytes())
    return hashed.digest()


def squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def with_tensors(nested: Any, tensors: Sequence[Tensor]) -> Any:
    """A copy that has these in the places of `tensors_in`."""
    pairs = zip(tensors_in(nested), tensors, strict=True)
    return copy.deepcopy(nested, {id(old): new for old, new in pairs})


def float_outputs(output: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(output) if tensor.is_floating_point()]


def concatenate(batches: Sequence[Batch]) -> Batch:
    """Join batches whose samples have the same shapes."""

    def join(first: Any, *others: Any) -> Any:
        axis = batches[0].axis_of(first) if isinstance(first, Tensor) else None
        return first if axis is None else torch.cat([first, *others], axis)

    def join_targets(first: Any, *others: Any) -> Any:
        if not batches[0].lists_samples(first):
            return join(first, *others)
        if isinstance(first, np.ndarray):
            return np.concatenate([first, *others])
        return type(first)(chain(first, *others))

    args, kwargs = tree_map(join, *[(batch.args, batch.kwargs) for batch in batches])
    targets = [batch.target for batch in batches]
    target = tree_map(join_targets, *targets, is_leaf=batches[0].lists_samples)
    return Batch(args, kwargs, target, batches[0].layout)


def arranged_like(inputs: Any, form: Any) -> Any:
    """With the keys of each mapping in the order of `form`'s, and only its graphs' attributes."""
    if isinstance(form, OpenGraph) and (is_graph(inputs) or isinstance(inputs, OpenGraph)):
        return (OpenGraph.of(inputs) if is_graph(inputs) else inputs).only(form.attributes)
    if isinstance(inputs, Mapping) and isinstance(form, dict) and inputs.keys() == form.keys():
        arranged = copy.copy(inputs) if isinstance(inputs, dict) else dict(inputs)
        for key in form:
            arranged[key] = arranged_like(arranged.pop(key), form[key])
        return arranged
    if type(inputs) in (tuple, list) and type(form) is type(inputs) and len(inputs) == len(form):
        return type(inputs)(map(arranged_like, inputs, form))
    return inputs


def as_batch(raw: Any, unpack: Unpack | None = None) -> Batch:
    """Read `inputs` or `(inputs, target)`. A two-item tuple or list is always the latter."""
    if unpack and not isinstance(raw, Batch):
        raw = unpack(raw)
    if isinstance(raw, Batch):
        return raw
    inputs, target = raw if isinstance(raw, tuple | list) and len(raw) == 2 else (raw, None)
    if isinstance(inputs := _plain(inputs), Mapping):
        kwargs = dict(inputs)
        labels = kwargs.pop("labels", None)
        batch = Batch((), kwargs, _plain(labels if target is None else target))
    else:
        batch = Batch(
            tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}, _plain(target)
        )
    if graphs := [x for x in tree_leaves((batch.args, batch.kwargs)) if is_graph(x)]:
        args, kwargs = tree_map_only(is_graph, OpenGraph.of, (batch.args, batch.kwargs))
        first = OpenGraph.of(graphs[0])
        batch = Batch(args, kwargs, first.labels if batch.target is None else batch.target)
        if batch.inputs:
            whole = Layout(samples=graphs[0].num_graphs if first.batched else graphs[0].num_nodes)
            return replace(batch, layout=whole)
    if not batch.inputs or batch.inputs[0].ndim == 0:
        raise InputError(
            f"A batch's inputs are a {type(inputs).__name__} with no tensor of samples. A batch is "
            "`inputs` or `(inputs, target)`; pass `unpack=` for any other form."
        )
    return batch


def _plain(value: Any) -> Any:
    """Hugging Face gives tokens, and each image's labels, in mappings that hide their tensors."""
    return tree_map_only(UserDict, dict, value)


class Batches:
    """A user's iterable, read as fp32 batches each time it is iterated."""

    def __init__(self, data: Iterable[Any], unpack: Unpack | None = None) -> None:
        check_iterable(data)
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


def check_iterable(data: Any) -> None:
    one_batch = Tensor | np.ndarray | Mapping | str
    if isinstance(data, one_batch) or is_graph(data) or not isinstance(data, Iterable):
        raise InputError(
            f"`data` is a {type(data).__name__}, and must be an iterable of batches, such as "
            "a DataLoader or a list. For a single batch, pass `[batch]`."
        )
    if isinstance(data, tuple | list) and len(data) == 2 and _are_inputs_and_targets(*data):
        raise InputError(
            "`data` is one pair of inputs and targets, and must be an iterable of batches. Pass "
            "`[(inputs, targets)]`, or a DataLoader."
        )


def _are_inputs_and_targets(first: Any, second: Any) -> bool:
    """Two batches of inputs have one rank and type, and as rows of features one width."""
    if not all(isinstance(x, Tensor | np.ndarray) and x.ndim for x in (first, second)):
        return False
    x, y = (torch.as_tensor(one[:1]) for one in (first, second))
    unlike = (x.ndim, x.is_floating_point()) != (y.ndim, y.is_floating_point())
    return len(first) == len(second) and (unlike or (y.shape[1:] == (1,) != x.shape[1:]))
