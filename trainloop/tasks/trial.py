"""One run of a model on two samples: the evidence for what the model is for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import keystr, tree_leaves_with_path

from trainloop.batches import Batch, float_outputs, tensors_in
from trainloop.errors import InputError, explain
from trainloop.modules import device_of, parameters_of_forward
from trainloop.sampling import with_largest_samples


@dataclass(frozen=True)
class InputPlace:
    """The `index`-th tensor in the argument that has this position or keyword."""

    argument: int | str
    index: int = 0

    def of(self, batch: Batch) -> Tensor:
        if self.argument not in (arguments := _arguments(batch)):
            raise InputError(f"A batch lacks the argument {self.argument!r}, which others have.")
        return tensors_in(arguments[self.argument])[self.index]


@dataclass(frozen=True)
class Padding:
    """The input at `place` is (N, T), and equals `value` exactly at the padding."""

    place: InputPlace
    value: int

    def real(self, batch: Batch) -> Tensor:
        return self.place.of(batch) != self.value


@dataclass(frozen=True)
class Lookup:
    """An input of token ids, and the embedding table that reads it."""

    place: InputPlace
    vocabulary: int
    padding_id: int | None


class Trial:
    """`outputs` are the floating-point ones for `batch`, and `names` their keys, if any."""

    def __init__(self, model: nn.Module, sample: Sequence[Batch]) -> None:
        self.model, self.sample = model, sample
        self.batch = with_largest_samples(sample).resized(2).to(device_of(model))
        if broken := [name for name, x in model.named_parameters() if x.isnan().any()]:
            raise InputError(f"{type(model).__name__} holds NaN in its weight {broken[0]}.")
        with _Lookups(fed := self.batch.map(torch.clone)) as lookups:
            output = run_or_explain(model, fed)
        self.lookups, self.outputs = lookups.found, float_outputs(output)
        self.names = [
            keystr(path)
            for path, leaf in tree_leaves_with_path(output)
            for _ in float_outputs(leaf)
        ]

    @property
    def has_time_first(self) -> bool:
        return self.batch.sample_axes[0] == 1

    def output_called(self, *words: str) -> int | None:
        """The index of the first output whose key holds one of these words."""
        hits = (any(word in name.lower() for word in words) for name in self.names)
        return next((index for index, hit in enumerate(hits) if hit), None)

    def is_causal(self, tokens: Lookup, output: int) -> bool:
        """Whether other tokens from the middle on leave the outputs before them as they were."""
        changed = self.batch.map(torch.clone)
        ids = tokens.place.of(changed)
        middle = ids.shape[1] // 2
        ids[:, middle:] = (ids[:, middle:] + 1) % tokens.vocabulary
        before, after = self.outputs[output], float_outputs(run_or_explain(self.model, changed))
        return torch.allclose(before[:, :middle], after[output][:, :middle], 1e-4, 1e-5)

    def find_padding(self) -> Padding | None:
        """An (N, T) argument called `*mask*` marks padding by 0, or by 1 if it is called `*pad*`.
        Failing that, padding is an embedding's `padding_idx`."""
        batch, parameters = self.batch, parameters_of_forward(self.model)
        named = {**dict(zip(parameters, batch.args, strict=False)), **batch.kwargs}
        for name, value in named.items():
            is_mask = isinstance(value, Tensor) and value.ndim == 2 and "mask" in name.lower()
            if (
                is_mask
                and batch.is_per_sample(value)
                and torch.equal(value, value.bool().to(value))
            ):
                return self._as_marked(
                    Padding(_places(batch)[id(value)], int("pad" in name.lower()))
                )
        padded = (Padding(x.place, x.padding_id) for x in self.lookups if x.padding_id is not None)
        return next(padded, None)

    def _as_marked(self, padding: Padding) -> Padding:
        """A mask means the reverse of its name if, read by its name, it leaves some sample empty
        and starts every sample with padding."""
        masks = [padding.real(batch) for batch in self.sample]
        if any(mask[:, 0].any() for mask in masks) or all(mask.any(1).all() for mask in masks):
            return padding
        return Padding(padding.place, 1 - padding.value)


@torch.no_grad()
def run_or_explain(model: nn.Module, batch: Batch) -> Any:
    """The output, which has floating-point values. Forward may overwrite the batch."""
    name, shapes = type(model).__name__, ", ".join(str(tuple(x.shape)) for x in batch.inputs)
    try:
        output = batch.feed(model)
    except Exception as error:  # The user's forward may raise anything.
        raise InputError(f"{name} fails on inputs of shape {shapes}: {explain(error)}") from error
    if not float_outputs(output):
        raise InputError(f"{name} returns no floating-point tensor.")
    return output


def _arguments(batch: Batch) -> dict[Any, Any]:
    return {**dict(enumerate(batch.args)), **batch.kwargs}


def _places(batch: Batch) -> dict[int, InputPlace]:
    return {
        id(tensor): InputPlace(argument, index)
        for argument, value in _arguments(batch).items()
        for index, tensor in enumerate(tensors_in(value))
    }


class _Lookups(TorchFunctionMode):
    """Finds the (N, T) inputs that go into an embedding table, whole or as a view."""

    def __init__(self, batch: Batch) -> None:
        super().__init__()
        self._places = _places(batch)
        self.found: list[Lookup] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.embedding:
            ids, table = args[0] if args[0]._base is None else args[0]._base, args[1]
            if id(ids) in self._places and ids.ndim == 2:
                padding = kwargs.get("padding_idx")
                padding = None if padding is None else padding % len(table)
                self.found.append(Lookup(self._places[id(ids)], len(table), padding))
        return func(*args, **(kwargs or {}))
