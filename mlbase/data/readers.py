"""Reading a user's batches as the model takes them, and finding where their samples lie."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import inf
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from mlbase.batches import (
    QUERY_KEYS,
    SPAN_KEYS,
    Batch,
    Layout,
    Unpack,
    arranged_like,
    as_batch,
    float_outputs,
    tensors_in,
)
from mlbase.data.decoder_inputs import DecoderInputs
from mlbase.devices import full_float32, seeded
from mlbase.graph_inputs import OpenGraph, is_graph
from mlbase.modules import (
    clone,
    device_of,
    feed_copy,
    parameters_of_forward,
    working_copy,
)

_INDEPENDENT, _CLEARLY_MIXED = 1e-3, 0.02


def unpack_for(model: nn.Module, unpack: Unpack | None) -> Unpack:
    """An `unpack` that gives batches for this model. It learns their form from the first one.

    Without the user's own, it also reads a detector's lists of images, a data set's column `label`,
    and graphs whose attributes are forward's arguments.
    """
    return unpack if isinstance(unpack, _Reader) else _Reader(model, unpack)


class _Reader:
    def __init__(self, model: nn.Module, unpack: Unpack | None) -> None:
        parameters = parameters_of_forward(model)
        required = {name: p.kind for name, p in parameters.items() if p.default is p.empty}
        plain = inspect.Parameter.POSITIONAL_OR_KEYWORD
        self._model: nn.Module | None = model
        self._unpack = unpack
        self._required = [name for name, kind in required.items() if kind is plain]
        self._optional = [name for name in parameters if name not in required]
        self._stacks_images = list(required.values()) == [plain]
        self._renames_label = "labels" in parameters and "label" not in parameters
        self._label_keys = [key for key in SPAN_KEYS if key not in required]
        self._label_keys += [key for key in QUERY_KEYS if key not in parameters]
        self._decoder = DecoderInputs.of(model)
        self._form: Any = None
        self._layout = Layout()

    def __call__(self, raw: Any) -> Batch:
        batch = self._with_labels_apart(as_batch(raw, self._unpack or self._respelled))
        batch = self._decoder.completed(batch) if self._decoder else batch
        if self._model is not None and len(batch):
            network, self._model = working_copy(self._model), None
            first = batch.cast(torch.float32)
            if batch.layout.is_whole:
                first = _without_unread(network, first, keywords=is_graph(raw))
            else:
                self._layout = find_layout(network, first)
            self._form = tree_map_only(Tensor, lambda _: None, (first.args, first.kwargs))
            self._optional = list(first.kwargs)
        args, kwargs = arranged_like((batch.args, batch.kwargs), self._form)
        if batch.layout.is_whole:
            return replace(batch, args=args, kwargs=kwargs)
        batch = Batch(args, kwargs, batch.target, self._layout)
        return batch.undivided() if self._layout.is_whole else batch

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_model": None}

    def _with_labels_apart(self, batch: Batch) -> Batch:
        if not (labels := {k: batch.kwargs[k] for k in self._label_keys if k in batch.kwargs}):
            return batch
        kwargs = {key: value for key, value in batch.kwargs.items() if key not in labels}
        labels |= {} if batch.target is None else {"labels": batch.target}
        return replace(batch, kwargs=kwargs, target=labels)

    def _respelled(self, raw: Any) -> Any:
        if is_graph(raw) and self._required and all(name in raw for name in self._required):
            optional = {name: raw[name] for name in self._optional if name in raw}
            args = tuple(raw[name] for name in self._required)
            return Batch(args, optional, OpenGraph.of(raw).labels).undivided()
        if self._renames_label and isinstance(raw, Mapping) and "labels" not in raw:
            # Hugging Face's collators do this, and torch's does not.
            return {"labels" if key == "label" else key: value for key, value in raw.items()}
        return _stack_images(raw) if self._stacks_images else raw


def find_layout(model: nn.Module, batch: Batch) -> Layout:
    """The layout in which a sample's output does not depend on the others in its batch.

    If there is none, samples lie along axis 0, unless the inputs index each other's rows. Then the
    batch has to stay whole, as a graph does. So does one whose samples must stay in order.
    """
    if _needs_order(model, batch):
        return batch.undivided().layout
    if (usual := _dependence(model, batch)) is not None and usual <= _INDEPENDENT:
        return Layout()
    for layout in _other_layouts(batch):
        found = _dependence(model, replace(batch, layout=layout))
        if found is not None and found <= _INDEPENDENT:
            return layout
    has_index = any(x.ndim == 1 and not x.is_floating_point() for x in batch.inputs)
    if usual is not None and not (has_index and usual > _CLEARLY_MIXED):
        return Layout()
    first = _outputs(model, batch)
    if first is None or (usual is not None and not _equal(first, _outputs(model, batch, seed=1))):
        return Layout()
    return batch.undivided().layout


def _needs_order(model: nn.Module, batch: Batch) -> bool:
    """Whether forward packs sequences that it has not sorted itself. A trial in another order
    would not show that, where the batch's lengths are equal."""
    if not any(isinstance(module, nn.RNNBase) for module in model.modules()):
        return False
    with _Reads() as reads:
        _outputs(model, batch)
    return "_pack_padded_sequence" in reads.functions and not {"sort", "argsort"} & reads.functions


def _other_layouts(batch: Batch) -> Iterator[Layout]:
    """A recurrent state has its samples on axis 1, and so does a sequence that has time first."""
    for axis, size in enumerate(batch.inputs[0].shape[:2]):
        axes = tuple(
            next((a for a in (axis, 1 - axis) if x.shape[a : a + 1] == (size,)), None)
            for x in [*batch.inputs, *tensors_in(batch.target)]
        )
        if 1 in axes[: len(batch.inputs)]:
            yield Layout(axes)


def _dependence(model: nn.Module, batch: Batch) -> float | None:
    """How much the second sample's outputs change in other company. None if that fails to run."""
    if not len(batch):
        return None
    three = batch.resized(3)
    before, after = _outputs(model, three), _outputs(model, three.take(torch.tensor([1, 1])))
    if before is None or after is None:
        return None
    changes = []
    for old, new in zip(before, after, strict=False):
        sizes = list(zip(old.shape, new.shape, strict=False))
        if [pair for pair in sizes if pair[0] != pair[1]] == [(3, 2)] and old.ndim == new.ndim:
            axis = sizes.index((3, 2))
            old, new = old.select(axis, 1).nan_to_num(0, 0, 0), new.select(axis, 0)
            changes.append(float((new.nan_to_num(0, 0, 0) - old).norm() / (old.norm() + 1e-12)))
    return max(changes, default=inf)


@torch.no_grad()
def _outputs(model: nn.Module, batch: Batch, seed: int = 0) -> list[Tensor] | None:
    try:
        with seeded(seed), full_float32():
            # No trial may see the state that another left.
            return float_outputs(feed_copy(clone(model, share_tensors=True), batch))
    except Exception:  # Forward refuses these rows. If it refuses all, the task's trial says why.
        return None


def _equal(outputs: list[Tensor], others: list[Tensor] | None) -> bool:
    if others is None or [x.shape for x in outputs] != [x.shape for x in others]:
        return False
    pairs = zip(outputs, others, strict=True)
    return all(torch.allclose(x, y, 1e-3, 1e-5, equal_nan=True) for x, y in pairs)


class _Reads(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()
        self.functions: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.functions.add(getattr(func, "__name__", ""))
        self.ids.update(map(id, tensors_in((args, kwargs))))
        return func(*args, **(kwargs or {}))


@torch.no_grad()
def _without_unread(model: nn.Module, batch: Batch, *, keywords: bool) -> Batch:
    """Less the attributes of graphs, and any `keywords`, that forward never reads. A result then
    asks for no labels or masks."""
    if (expected := _outputs(model, batch)) is None:
        return batch
    fed = batch.to(device_of(model)).map(torch.clone)
    with seeded(0), _Reads() as reads:
        fed.feed(model)
    read = {id(x) for x, own in zip(batch.inputs, fed.inputs, strict=True) if id(own) in reads.ids}

    def trimmed(graph: OpenGraph) -> OpenGraph:
        return graph.only([key for key, value in graph.attributes.items() if id(value) in read])

    kwargs = {k: v for k, v in batch.kwargs.items() if not keywords or id(v) in read}
    args, kwargs = tree_map_only(OpenGraph, trimmed, (batch.args, kwargs), is_leaf=_is_open)
    smaller = replace(batch, args=args, kwargs=kwargs)
    return smaller if _equal(expected, _outputs(model, smaller)) else batch


def _is_open(value: Any) -> bool:
    return isinstance(value, OpenGraph)


def _stack_images(raw: Any) -> Any:
    """Tensors (3, H, W) for a forward that takes one argument are padded to one size and stacked,
    as detectors do themselves."""
    images = raw[0] if isinstance(raw, tuple | list) and len(raw) == 2 else raw
    if isinstance(images, tuple) and len(images) == 1 and isinstance(images[0], list):
        [images] = images
    listed = isinstance(images, tuple | list) and len(images) > 0
    if not listed or not all(_is_image(item) for item in images):
        return raw
    height, width = (max(image.shape[axis] for image in images) for axis in (1, 2))
    padded = [F.pad(x, (0, width - x.shape[2], 0, height - x.shape[1])) for x in images]
    # Padding at the bottom and the right leaves the boxes where they were.
    is_pair = images is not raw and len(raw) == 2
    return torch.stack(padded), raw[1] if is_pair else None


def _is_image(item: Any) -> bool:
    return (
        isinstance(item, Tensor) and item.ndim == 3 and len(item) == 3 and min(item.shape[1:]) >= 32
    )
