"""What batches of images and of text share: choosing among the samples."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, Self, cast

import torch
from torch import Tensor

from mlbase.batches import Batch
from mlbase.errors import InputError
from mlbase.ranks import own_rows

HELD_OUT = 0.2


class RowBatches(ABC):
    """A dataclass of re-iterable batches of the samples `rows`, which messages call `unit`.

    Shuffling for training uses torch's seed. Under `torchrun`, ranks share each training batch.
    """

    unit: ClassVar[str]
    rows: Tensor
    labels: Tensor | None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __iter__(self) -> Iterator[Batch]: ...

    def own_share(self) -> Self:
        """This rank's samples. Each belongs to exactly one rank."""
        return self._with(rows=self.rows[own_rows(len(self.rows))])

    def without(self, others: "RowBatches") -> Self:
        return self._with(rows=self.rows[~torch.isin(self.rows, others.rows)])

    def for_training(self, batch_size: int) -> Self:
        return self._with(batch_size=batch_size, training=True)

    def as_stored(self) -> Self:
        """Whole batches in a fixed order, with no augmentation."""
        return self._with(training=False)

    def sample(self, size: int, seed: int) -> Self:
        """At most `size` samples, drawn at random, since files are often sorted by class."""
        return self._with(rows=self.rows[shuffled(len(self.rows), seed)[:size]])

    in_random_order = sample

    def apart(self, size: int, seed: int) -> Self:
        """As `sample`, to measure on: samples that are measured together stay together."""
        return self.sample(size, seed)

    def _with(self, **changes: Any) -> Self:
        return replace(cast(Any, self), **changes)


def shuffled(count: int, seed: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def split_rows(
    count: int, classes: Tensor | None, seed: int, where: str, unit: str
) -> tuple[Tensor, Tensor]:
    """The rows to train on, and a fifth of each class to test on."""
    order = shuffled(count, seed)
    if classes is not None:
        order = order[classes[order].argsort(stable=True)]
    tested = torch.arange(1, count + 1) % round(1 / HELD_OUT) == 0
    if not tested.any():
        raise InputError(f"{where} has only {count} {unit}, too few to hold some out.")
    return order[~tested].sort().values, order[tested].sort().values
