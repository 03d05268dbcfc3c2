"""The bounded calibration sample that scoring, refit and quantization work from."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol, runtime_checkable

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler

from trainloop.batches import Batch, Batches, Unpack, concatenate, tensors_in
from trainloop.devices import seeded
from trainloop.errors import InputError
from trainloop.ranks import own_rows

BATCH_SIZE = 32
_LOOKS_AT_ONE_SAMPLE = 12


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
    if isinstance(data, _Shuffling):
        data = data.in_random_order(size, seed)
    by_shape: dict[Any, list[Batch]] = defaultdict(list)
    missing = size
    with seeded(seed):
        for batch in Batches(_in_random_order(data), unpack):
            # A loader may reuse its buffers, so the batch is copied.
            batch = batch.take(slice(missing)).map(lambda tensor: tensor.detach().cpu().clone())
            if any(tensor.isnan().any() for tensor in batch.inputs):
                raise InputError("The data holds NaN in an input.")
            if len(batch):
                by_shape[_sample_shapes(batch)].append(batch)
            missing -= len(batch)
            if not missing:
                break
        if not by_shape:
            raise InputError("The data gave no batches. A generator can be read only once.")
        joined = [concatenate(batches) for batches in by_shape.values()]
        return split([batch.take(torch.randperm(len(batch))) for batch in joined], BATCH_SIZE)


def split(batches: Iterable[Batch], size: int) -> list[Batch]:
    """The same samples in batches of at most `size`."""
    return [
        batch.take(slice(start, start + size))
        for batch in batches
        for start in range(0, len(batch), size)
    ]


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
    return max(batches, key=_sample_size)


def with_typical_samples(batches: Sequence[Batch]) -> Batch:
    """The batch that holds the sample of median size."""
    ordered = [batch for batch in sorted(batches, key=_sample_size) for _ in range(len(batch))]
    return ordered[(len(ordered) - 1) // 2]


def _sample_size(batch: Batch) -> int:
    """Of all the inputs, since a collator may put a column of row numbers first."""
    return sum(x.shape[1:].numel() for x in batch.inputs if batch.is_per_sample(x))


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


def varies_at_random(data: Iterable[Any], unpack: Unpack | None = None) -> bool:
    """Whether a loader with random access gives other inputs for the same sample each time."""
    if not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
        return False
    with seeded(0):
        is_batched = data.batch_sampler is not None
        index = (
            next(iter(data.batch_sampler))[0] if data.batch_sampler else next(iter(data.sampler))
        )
        items = (data.dataset[index] for _ in range(_LOOKS_AT_ONE_SAMPLE))
        first, *others = Batches(
            [data.collate_fn([x, x] if is_batched else x) for x in items], unpack
        )
    return not all(all(map(torch.equal, first.inputs, other.inputs)) for other in others)


def _in_random_order(data: Iterable[Any]) -> Iterable[Any]:
    """Data is often sorted by class, so a source with random access is not read from its start."""
    if isinstance(data, list | tuple):
        return [data[index] for index in torch.randperm(len(data)).tolist()]
    if (
        type(data) is DataLoader
        and not isinstance(data.dataset, IterableDataset)
        and data.batch_size is not None
    ):
        indices = list(data.sampler)
        shuffled = [indices[position] for position in torch.randperm(len(indices)).tolist()]
        return DataLoader(
            data.dataset,
            batch_sampler=BatchSampler(shuffled, data.batch_size, data.drop_last),
            collate_fn=data.collate_fn,
            num_workers=data.num_workers,
            worker_init_fn=data.worker_init_fn,
        )
    return data


def _sample_shapes(batch: Batch) -> tuple[Any, ...]:
    """A key that is equal for batches that can be joined."""
    return tuple(
        tensor.shape[1:] if batch.is_per_sample(tensor) else id(tensor)
        for tensor in [*batch.inputs, *tensors_in(batch.target)]
    )
