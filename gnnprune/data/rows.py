"""What batches of images and of text share: choosing among the samples."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from mlbase.batches import Batch
from mlbase.data.sampling import BATCH_SIZE
from mlbase.errors import InputError
from mlbase.ranks import own_rows

HELD_OUT = 0.2


@dataclass(frozen=True)
class RowBatches(ABC):
    """Re-iterable batches of the samples `rows`, which messages call `unit`.

    Shuffling for training uses torch's seed. Under `torchrun`, ranks share each training batch.
    """

    unit: ClassVar[str]

    samples: Any
    labels: Tensor | None
    rows: Tensor
    batch_size: int = field(default=64, kw_only=True)
    training: bool = field(default=False, kw_only=True)
    largest_batch: float = field(default=math.inf, kw_only=True)

    @abstractmethod
    def batch(self, rows: Tensor) -> Batch: ...

    def __len__(self) -> int:
        return math.ceil(len(self.rows) / self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        rows = self.rows[torch.randperm(len(self.rows))] if self.training else self.rows
        # Even sizes, because batch norm cannot train on a last batch of one.
        for chosen in self._arranged(rows.tensor_split(len(self))) if len(rows) else ():
            yield self.batch(chosen[own_rows(len(chosen), at_least=2)] if self.training else chosen)

    def _arranged(self, batches: Sequence[Tensor]) -> Sequence[Tensor]:
        """The rows of each batch, after any regrouping."""
        return batches

    def own_share(self) -> Self:
        """This rank's samples. Each belongs to exactly one rank."""
        return replace(self, rows=self.rows[own_rows(len(self.rows))])

    def without(self, others: "RowBatches") -> Self:
        return replace(self, rows=self.rows[~torch.isin(self.rows, others.rows)])

    def joined(self, others: "RowBatches") -> Self:
        """With the others, if they were held out of the same samples."""
        is_same = others.samples is self.samples
        return replace(self, rows=torch.cat([self.rows, others.rows]).unique()) if is_same else self

    def for_training(self, batch_size: int | None = None) -> Self:
        size = batch_size or int(min(BATCH_SIZE, self.largest_batch))
        return replace(self, batch_size=size, training=True)

    def as_stored(self) -> Self:
        """Whole batches in a fixed order, with no augmentation."""
        return replace(self, training=False)

    def sample(self, size: int, seed: int) -> Self:
        """At most `size` samples, drawn at random, since files are often sorted by class."""
        return replace(self, rows=self.rows[shuffled(len(self.rows), seed)[:size]])

    in_random_order = sample

    def hold_out(self, seed: int, where: str, unit: str = "") -> tuple[Self, Self]:
        """A whole file as a training split, and a test split of a fifth of each class."""
        count, order = len(self.rows), shuffled(len(self.rows), seed)
        if self.labels is not None and len(self.labels) == count:
            order = order[self.labels[order].argsort(stable=True)]
        tested = order[round(1 / HELD_OUT) - 1 :: round(1 / HELD_OUT)]
        if not len(tested):
            unit = unit or self.unit
            raise InputError(f"{where} has only {count} {unit}, too few to hold some out.")
        return self.without(test := replace(self, rows=tested.sort().values)), test

    def apart(self, size: int, seed: int) -> Self:
        """As `sample`, to measure on: samples that are measured together stay together."""
        return self.sample(size, seed)

    def set_aside(self, size: int, seed: int) -> Self:
        """As `apart`, where the other samples will be fitted."""
        return self.apart(size, seed)


def shuffled(count: int, seed: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))
