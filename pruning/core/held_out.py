"""Samples that neither refit nor retraining fits, so that they can judge both."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mlbase.batches import Batch, digest, tensors_in
from mlbase.loop import EpochBatches
from mlbase.tasks.task import Task

HELD_OUT_SHARE = 8
_FEWEST_JUDGED = 2


def is_held_out(places: Tensor) -> Tensor:
    """Whether refit leaves the samples at these places in the calibration sample to judge it."""
    return places % HELD_OUT_SHARE == 1


def fingerprints(batch: Batch, task: Task) -> list[bytes]:
    """A hash of each sample's inputs, which is the same in any batch and with any padding."""
    tensors = tensors_in((batch.args, [batch.kwargs[name] for name in sorted(batch.kwargs)]))
    if batch.layout.is_whole:
        return [digest(tensors)] * len(batch)
    real = task.padding.real(batch) if task.padding else None

    def own(x: Tensor, axis: int, row: int) -> Tensor:
        if real is None or x.shape[:2] != real.shape:
            return x.select(axis, row)
        return x.select(axis, row)[real.select(axis, row)]

    divided = [(x, axis) for x in tensors if (axis := batch.axis_of(x)) is not None]
    return [digest(own(x, axis, row) for x, axis in divided) for row in range(len(batch))]


def all_fingerprints(batches: Iterable[Batch], task: Task) -> list[bytes]:
    return [one for batch in batches for one in fingerprints(batch, task)]


def fitted_in(sample: Sequence[Batch], task: Task) -> frozenset[bytes]:
    """The fingerprints of what refit fits."""
    prints = all_fingerprints(sample, task)
    held_out = is_held_out(torch.arange(len(prints))).tolist()
    return frozenset(one for one, held in zip(prints, held_out, strict=True) if not held)


def choose_held_out(prints: Sequence[bytes], fitted: Collection[bytes]) -> frozenset[bytes]:
    """An eighth of the distinct samples, first among those not `fitted`. None from too few."""
    ordered = sorted(set(prints), key=lambda one: (one in fitted, one))
    count = len(ordered) // HELD_OUT_SHARE
    return frozenset(ordered[:count] if count >= _FEWEST_JUDGED else ())


def among(batch: Batch, task: Task, prints: Collection[bytes]) -> Tensor:
    """The mask (N,) of the samples with one of these fingerprints."""
    return torch.tensor([one in prints for one in fingerprints(batch, task)], dtype=torch.bool)


@dataclass(frozen=True)
class Without:
    """The batches less some samples. Others of the batch fill their places, since batch norm needs
    its size. One with no others is left empty, since ranks must take equal steps."""

    batches: EpochBatches
    task: Task
    prints: Collection[bytes]

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Batch]:
        for batch in self.batches:
            rest = batch.take(~among(batch, self.task, self.prints))
            yield rest.resized(max(2, len(batch))) if len(rest) else rest
