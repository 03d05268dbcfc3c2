"""Data that can only be read from its start, which may be sorted, and may have no end."""

import math
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from mlbase.batches import Batch, Batches, Unpack, bytes_held
from mlbase.errors import InputError
from mlbase.progress import track
from mlbase.threads import bound

MOST_UNCOUNTED, _MOST_UNCOUNTED_BYTES = 100_000, 2**33
# In shuffled data of two classes, a run of one label is two samples long on average.
_SORTED_RUN = 50
_DRAWING_SHARE = 0.05
_DRAWN_BY: ContextVar[float] = ContextVar("drawn_by", default=math.inf)


def within(time_limit: float | None) -> AbstractContextManager[None]:
    """In this block, a draw that has its samples reads on for only a small share of the limit."""
    return bound(_DRAWN_BY, time.monotonic() + _DRAWING_SHARE * (time_limit or math.inf))


def to_its_end(data: Iterable[Any], unpack: Unpack | None) -> Iterator[Batch]:
    """All of the batches, or from data without a length, as many as the bound allows."""
    batches = iter(Batches(data, unpack))
    if _has_length(data):
        yield from batches
        return
    samples, size, labels = 0, 0, list[Tensor]()
    for batch in batches:
        if samples >= MOST_UNCOUNTED or size >= _MOST_UNCOUNTED_BYTES:
            _stop_early(samples, labels)
            return
        yield batch
        samples, size = samples + len(batch), size + bytes_held(batch.inputs)
        target = batch.target
        if isinstance(target, Tensor) and target.numel() == len(batch):
            labels.append(target.flatten().cpu().clone())


def in_memory(data: Iterable[Any], unpack: Unpack | None) -> Iterable[Any]:
    """Data that can be read again. A generator is read into a list."""
    return list(map(own_copy, to_its_end(data, unpack))) if isinstance(data, Iterator) else data


def _has_length(data: Any) -> bool:
    try:
        return len(data) >= 0
    except TypeError:
        return False


def _stop_early(samples: int, labels: list[Tensor]) -> None:
    advice = "Shuffle it, or give it a __len__ so that all of it is read."
    runs = torch.cat(labels).unique_consecutive() if labels else torch.empty(0)
    if 1 < len(runs) == len(runs.unique()) and len(runs) * _SORTED_RUN < samples:
        raise InputError(
            f"The data is sorted by its labels, and has not ended after {samples:,} samples, which "
            f"hold only {len(runs)} of them. {advice}"
        )
    warnings.warn(
        f"The data has no length and has not ended after {samples:,} samples, so only those are "
        f"used. They must be like the rest. {advice}",
        stacklevel=2,
    )


def reservoir(batches: Iterable[Batch], size: int, seed: int) -> list[tuple[int, Batch]]:
    """About `size` samples, each as likely as any other, with the number of the batch of each.

    Every sample gets a random key, and the lowest keys stay. Neighbours share theirs in pairs,
    since a lone sample breaks many a `squeeze()`.
    """
    generator, limit, held = torch.Generator().manual_seed(seed), math.inf, 0
    kept: list[tuple[int, Batch, Tensor]] = []

    def thin() -> float:
        last = float(torch.cat([keys for *_, keys in kept]).kthvalue(size).values)
        rest = ((n, batch, keys, keys <= last) for n, batch, keys in kept)
        kept[:] = [(n, b if x.all() else b.take(x), keys[x]) for n, b, keys, x in rest if x.any()]
        return last

    for number, batch in enumerate(track(batches, "drawing the sample")):
        keys = torch.rand(len(batch) // 2 or 1, generator=generator, dtype=torch.float64)
        last = 0 if batch.layout.is_whole else len(keys) - 1
        keys = keys[(torch.arange(len(batch)) // 2).clamp_max(last)]
        if (stays := keys < limit).any():
            kept.append(
                (number, own_copy(batch if stays.all() else batch.take(stays)), keys[stays])
            )
            if (held := held + int(stays.sum())) > 1.5 * size:
                limit, held = thin(), size
        if held >= size and time.monotonic() > _DRAWN_BY.get():
            break
    if held > size:
        thin()
    return [(number, batch) for number, batch, _ in kept]


def own_copy(batch: Batch) -> Batch:
    """On the CPU. A loader may reuse its buffers."""
    return batch.map(lambda tensor: tensor.detach().cpu().clone())
