"""Choosing which items a `DataLoader` gives, with its own collation and workers."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, Subset

from mlbase.batches import Batches, Unpack
from mlbase.data.streams import MOST_UNCOUNTED
from mlbase.devices import seeded

_LOOKS_AT_ONE_SAMPLE = 12


def shuffled_groups(data: Iterable[Any]) -> list[Any] | None:
    """For each batch, what the loader asks its data set for. None if that is not ours to choose."""
    if not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
        return None
    sampler: Any = data.sampler if data.batch_sampler is None else data.batch_sampler
    source: Any = sampler.sampler if type(sampler) is BatchSampler else sampler
    # One without a length may have no end.
    items = list(islice(source, None if hasattr(source, "__len__") else MOST_UNCOUNTED))
    items = [items[place] for place in torch.randperm(len(items)).tolist()]
    if type(sampler) is BatchSampler:
        return list(BatchSampler(items, sampler.batch_size, sampler.drop_last))
    # The user's own groups may be all that can be collated, as with buckets of one length.
    return items


def with_groups(loader: Any, groups: Iterable[Any]) -> DataLoader[Any]:
    """A subclass may change what it gives in `__iter__`, so it is copied and not built anew."""
    loader = copy.copy(loader)
    vars(loader).update(_iterator=None, persistent_workers=False, generator=None)
    vars(loader)["sampler" if loader.batch_sampler is None else "batch_sampler"] = groups
    return loader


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


@dataclass(frozen=True)
class Items:
    """Some `indices` of a data set of this `length`. A loader that augments gives other values for
    an item each time, so only its index tells it. Indices of a `Subset` are those in the whole."""

    length: int
    indices: frozenset[int]

    @classmethod
    def of(cls, loader: Any, groups: Iterable[Iterable[int]]) -> "Items":
        length, whole = _whole(loader.dataset)
        return cls(length, frozenset(whole(index) for group in groups for index in group))

    def can_be_in(self, data: Any) -> bool:
        return has_items(data) and _whole(data.dataset)[0] == self.length

    def left_out_of(self, loader: Any) -> DataLoader[Any]:
        (_, whole), sampler = _whole(loader.dataset), loader.batch_sampler

        def stays(index: int) -> bool:
            return whole(index) not in self.indices

        if type(sampler) is BatchSampler:
            items = Anew(lambda: filter(stays, sampler.sampler))
            return with_groups(loader, BatchSampler(items, sampler.batch_size, sampler.drop_last))
        groups = Anew(lambda: filter(None, (list(filter(stays, group)) for group in sampler)))
        return with_groups(loader, groups)


def has_items(data: Any) -> bool:
    """Whether it is a loader that batches a known number of items, by their whole-number index."""
    if not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
        return False
    sampler: Any = data.batch_sampler
    source = sampler.sampler if type(sampler) is BatchSampler else sampler
    if not (hasattr(source, "__len__") and hasattr(data.dataset, "__len__")):
        return False
    with seeded(0):
        return hasattr(next(iter(sampler), [None])[0], "__index__")


def _whole(dataset: Any) -> tuple[int, Callable[[int], int]]:
    """The length of the data set under any `Subset`s, and an item's index there."""
    if not isinstance(dataset, Subset):
        return len(dataset), int
    length, whole = _whole(dataset.dataset)
    return length, lambda index: whole(dataset.indices[index])


@dataclass(frozen=True)
class Anew:
    """An iterable that calls `start` each time that it is read."""

    start: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.start()

    def __len__(self) -> int:
        with seeded(0):
            return sum(1 for _ in self.start())
