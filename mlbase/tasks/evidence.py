"""Runs of a model on a few samples: the evidence for what the model is for."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from mlbase.batches import Batch, float_outputs, tensors_in
from mlbase.data.sampling import with_largest_samples
from mlbase.errors import InputError, explain
from mlbase.modules import device_of, feed_copy, parameters_of_forward

_SURVEYED_SAMPLES, _SURVEYED_BYTES = 64, 2**28
_STATES = ("hidden_state", "attentions", "past_key_values", "cache")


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


class Evidence:
    """`outputs` are the floating-point ones for `batch`, and `names` their keys, if any."""

    def __init__(self, model: nn.Module, sample: Sequence[Batch]) -> None:
        self.model, self.sample = model, sample
        self.batch = with_largest_samples(sample).resized(2).to(device_of(model))
        if broken := [name for name, x in model.named_parameters() if x.isnan().any()]:
            raise InputError(f"{type(model).__name__} holds NaN in its weight {broken[0]}.")
        with _Lookups(fed := self.batch.map(torch.clone)) as lookups:
            output = run_or_explain(model, fed)
        self.lookups, self.outputs = lookups.found, float_outputs(output)
        self.output, keys = output, dict(reversed(list(keyed_tensors(output))))
        self.names = [keys.get(id(x), "").lower() for x in self.outputs]

    @cached_property
    def survey(self) -> list[tuple[Batch, Any]]:
        """Some batches from all over the sample, each with its output."""
        found, samples, size = [], 0, 0
        each = max(2, math.ceil(_SURVEYED_SAMPLES / len(self.sample)))
        for batch in self.sample:
            batch = batch.resized(max(2, min(each, len(batch))))
            found.append((batch, output := self.run(batch)))
            samples, size = samples + len(batch), size + sum(x.nbytes for x in tensors_in(output))
            if samples >= _SURVEYED_SAMPLES or size > _SURVEYED_BYTES:
                break
        return found

    def run(self, batch: Batch) -> Any:
        return run_or_explain(self.model, batch.to(device_of(self.model)).map(torch.clone))

    def setting(self, name: str) -> Any:
        """From the config of the model, or of the first part that has one. None if it is unset."""
        configs = (part.config for part in self.model.modules() if hasattr(part, "config"))
        return getattr(next(configs, None), name, None)

    def argument_called(self, word: str) -> InputPlace | None:
        named = self._named_arguments.items()
        hits = (x for name, x in named if word in name.lower() and isinstance(x, Tensor))
        return next((_places(self.batch)[id(x)] for x in hits), None)

    @cached_property
    def heads(self) -> list[int]:
        """The outputs that are not named as a hidden state, attention weights or a cache."""
        named = enumerate(self.names)
        return [index for index, name in named if not any(word in name for word in _STATES)]

    @cached_property
    def final_heads(self) -> list[int]:
        """The `heads` that no other is computed from, as class scores are from features."""
        if len(self.heads) < 2:
            return self.heads
        try:
            with torch.enable_grad():
                outputs = float_outputs(feed_copy(self.model.requires_grad_(), self.batch))
        except RuntimeError:  # This forward runs only without gradients.
            return self.heads
        nodes, earlier = [outputs[index].grad_fn for index in self.heads], set[Any]()
        while nodes:
            if node := nodes.pop():
                nodes += (new := {x for x, _ in node.next_functions if x} - earlier)
                earlier |= new
        return [index for index in self.heads if outputs[index].grad_fn not in earlier]

    def are_probabilities(self, output: int) -> bool:
        if not is_in_unit_range(self.outputs[output]):
            return False
        return all(is_in_unit_range(float_outputs(one)[output]) for _, one in self.survey)

    @property
    def has_time_first(self) -> bool:
        return self.batch.sample_axes[0] == 1

    def output_called(self, *words: str) -> int | None:
        """The index of the first output whose key holds one of these words."""
        hits = (any(word in name for word in words) for name in self.names)
        return next((index for index, hit in enumerate(hits) if hit), None)

    def is_named_as_vectors(self, output: int) -> bool:
        return any(word in self.names[output] for word in ("embed", "hidden_state", "pooler"))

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
        batch = self.batch
        for name, value in self._named_arguments.items():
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

    @cached_property
    def _named_arguments(self) -> dict[str, Any]:
        """An argument that is a dict, as a tokenizer's output is, counts as its items."""
        parameters, batch = parameters_of_forward(self.model), self.batch
        named = {**dict(zip(parameters, batch.args, strict=False)), **batch.kwargs}
        inner = (x.items() for x in (*batch.args, *batch.kwargs.values()) if isinstance(x, dict))
        return {str(key): value for items in inner for key, value in items} | named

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


def is_in_unit_range(values: Tensor) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def keyed_tensors(nested: Any, key: str = "") -> Iterator[tuple[int, str]]:
    """The id of each tensor in dicts, tuples and dataclasses, and the keys that lead to it."""
    if isinstance(nested, Tensor):
        yield id(nested), key
        return
    if hasattr(nested, "_asdict"):
        nested = nested._asdict()
    elif is_dataclass(nested) and not isinstance(nested, Mapping):
        nested = {item.name: getattr(nested, item.name) for item in fields(nested)}
    if isinstance(nested, Mapping):
        for name, value in nested.items():
            yield from keyed_tensors(value, f"{key}.{name}".lstrip("."))
    elif isinstance(nested, tuple | list):
        for value in nested:
            yield from keyed_tensors(value, key)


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
