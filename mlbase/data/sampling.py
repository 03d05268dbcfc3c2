"""The bounded calibration sample that scoring, refit and quantization work from."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import RandomSampler

from mlbase.batches import Batch, Batches, Unpack, check_iterable, concatenate, tensors_in
from mlbase.data.loaders import shuffled_groups, with_groups
from mlbase.data.streams import own_copy, reservoir, to_its_end
from mlbase.devices import seeded
from mlbase.errors import InputError
from mlbase.ranks import own_rows

BATCH_SIZE = 32


@runtime_checkable
class _Shuffling(Protocol):
    def in_random_order(self, size: int, seed: int) -> Iterable[Batch]:
        """At most `size` of its samples."""


def draw_sample(
    data: Iterable[Any], size: int, *, seed: int = 0, unpack: Unpack | None = None
) -> list[Batch]:
    """At most `size` samples, shuffled into small CPU batches. `data` is iterated once."""
    if size < 1:
        raise InputError(f"The calibration sample needs at least 1 sample, not {size}.")
    by_shape: dict[Any, list[Batch]] = defaultdict(list)
    missing = size
    check_iterable(data)
    with seeded(seed):
        for place, batch in _drawn(data, size, seed, unpack):
            batch = batch.take(slice(missing))
            if problem := _what_is_no_number(batch):
                raise InputError(f"The data holds {problem} in an input, in {place}.")
            if len(batch):
                by_shape[_sample_shapes(batch)].append(batch)
            if (missing := missing - len(batch)) <= 0:
                break
        if not by_shape:
            raise InputError("The data gave no batches. A generator can be read only once.")
        _refuse_varying_numbers(by_shape.values())
        joined = [concatenate(batches) for batches in by_shape.values()]
        return split([batch.take(torch.randperm(len(batch))) for batch in joined], BATCH_SIZE)


def _refuse_varying_numbers(groups: Iterable[Sequence[Batch]]) -> None:
    def numbers(value: Any) -> list[float]:
        return [leaf for leaf in tree_leaves(value) if isinstance(leaf, int | float)]

    first, *others = (batch.arguments for group in groups for batch in group)
    for name, value in first.items():
        if any(numbers(other.get(name)) != numbers(value) for other in others):
            raise InputError(
                f"The value of {name} differs between batches, and a result holds for one value. "
                "Pass what varies as a tensor, or make a result for each value."
            )


def _what_is_no_number(batch: Batch) -> str | None:
    for tensor in batch.inputs:
        if tensor.is_floating_point() and not tensor.is_sparse and not tensor.isfinite().all():
            if tensor.isnan().any():
                return "NaN"
            is_mask = (tensor.isneginf() | (tensor == 0)).all()
            if not is_mask:
                return "infinity"
    return None


def split(batches: Iterable[Batch], size: int) -> list[Batch]:
    """The same samples in batches of at most `size`, but for those that stay whole."""
    pieces = (
        batch.take(slice(start, start + size))
        for batch in batches
        for start in range(0, len(batch), size)
    )
    return list(filter(len, pieces))


def first_samples(batches: Iterable[Batch], count: int) -> list[Batch]:
    taken = []
    for batch in batches:
        if count <= 0:
            break
        taken.append(batch.take(slice(count)))
        count -= len(batch)
    return taken


def both_ends(
    batches: Sequence[Batch], count: int, judged_per_fitted: int = 1
) -> tuple[list[Batch], list[Batch]]:
    """At most `count` samples to fit on, and `judged_per_fitted` times as many others to judge on.

    A lone sample has to serve both.
    """
    samples = sum(map(len, batches))
    count = max(1, min(count, samples // (1 + judged_per_fitted)))
    judged = max(1, min(count * judged_per_fitted, samples - count))
    backwards = (batch.take(torch.arange(len(batch)).flip(0)) for batch in reversed(batches))
    return first_samples(batches, count), first_samples(backwards, judged)


def with_largest_samples(batches: Iterable[Batch]) -> Batch:
    return max(batches, key=lambda batch: (not batch.layout.is_packed, _sample_size(batch)))


def with_typical_samples(batches: Sequence[Batch]) -> Batch:
    """The batch that holds the sample of median size."""
    ordered = [batch for batch in sorted(batches, key=_sample_size) for _ in range(len(batch))]
    return ordered[(len(ordered) - 1) // 2]


def _sample_size(batch: Batch) -> int:
    """Of all the inputs, since a collator may put a column of row numbers first."""
    if batch.layout.is_whole:
        return sum(x.numel() for x in batch.inputs)
    pairs = zip(batch.inputs, batch.sample_axes, strict=True)
    return sum(_shape_without(x, axis).numel() for x, axis in pairs if axis is not None)


def _shape_without(tensor: Tensor, axis: int) -> torch.Size:
    return tensor.movedim(axis, 0).shape[1:]


class RandomBatches:
    """An epoch of `steps` batches from a sample, picked with torch's seed. Ranks share each."""

    def __init__(self, sample: Sequence[Batch], steps: int) -> None:
        self.sample = sample
        self.steps = steps

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[Batch]:
        for index in RandomSampler(self.sample, num_samples=self.steps):
            yield self.sample[index].take(own_rows(len(self.sample[index]), at_least=2))


def _drawn(
    data: Iterable[Any], size: int, seed: int, unpack: Unpack | None
) -> Iterator[tuple[str, Batch]]:
    """Batches whose first `size` samples are a random draw, each with its place in the user's own
    order. Data is often sorted by class, so it is never just read from its start."""
    if isinstance(data, _Shuffling):
        for number, batch in enumerate(Batches(data.in_random_order(size, seed), unpack)):
            yield f"batch {number}", own_copy(batch)
    elif (groups := shuffled_groups(data)) is not None:
        for group, batch in zip(groups, Batches(with_groups(data, groups), unpack), strict=False):
            yield f"a batch of the data set's items {group}", own_copy(batch)
    else:
        kept = reservoir(to_its_end(data, unpack), size, seed)
        for place in torch.randperm(len(kept)).tolist():
            number, batch = kept[place]
            yield f"batch {number}", batch


def _sample_shapes(batch: Batch) -> tuple[Any, ...]:
    """A key that is equal for batches that can be joined."""
    tensors = [*batch.inputs, *tensors_in(batch.target)]
    return tuple(
        id(tensor) if (axis := batch.axis_of(tensor)) is None else _shape_without(tensor, axis)
        for tensor in tensors
    )
