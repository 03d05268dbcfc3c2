"""Tokenized texts, and batches of them with little padding."""

import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import torch
from torch import Tensor

from gnnprune.data.rows import RowBatches, shuffled
from mlbase.batches import Batch
from mlbase.ranks import own_rows

NO_TAG = -100
# Training sorts only this many batches' worth at a time, so that each epoch mixes them anew.
_SORTED_BATCHES = 32


@dataclass(frozen=True)
class Sequences:
    """Texts of these `lengths`. Each input holds their values end to end, and has its `padding`."""

    inputs: Mapping[str, Tensor]
    lengths: Tensor
    padding: Mapping[str, int]
    pad_left: bool = False

    @cached_property
    def starts(self) -> Tensor:
        return self.lengths.cumsum(0) - self.lengths

    def padded(self, values: Tensor, rows: Tensor, padding: int) -> Tensor:
        """(N, T), from a value for each token of all the texts. T is the longest of `rows`."""
        lengths = self.lengths[rows, None]
        steps = torch.arange(longest := int(lengths.max()))
        steps = steps - (longest - lengths) if self.pad_left else steps
        real = (steps >= 0) & (steps < lengths)
        return values[self.starts[rows, None] + steps * real].long().masked_fill(~real, padding)


@dataclass(frozen=True)
class TextBatches(RowBatches):
    """A batch holds texts of like length, and at most `largest_batch` of them, whatever
    `batch_size` asks. There are `labels` for each text or, if `tagged`, for each token. Pairs
    that are ranked have the number of their query in `queries`."""

    unit: ClassVar[str] = "texts"

    sequences: Sequences
    labels: Tensor | None
    rows: Tensor
    tagged: bool = False
    queries: Tensor | None = None
    largest_batch: float = math.inf
    batch_size: int = 32
    training: bool = False

    def __len__(self) -> int:
        return math.ceil(len(self.rows) / self._size)

    def __iter__(self) -> Iterator[Batch]:
        batches = self._by_length() if len(self.rows) else []
        # Whoever reads only the first batches must not get only the shortest texts.
        order = torch.randperm(len(batches)) if self.training else shuffled(len(batches), 0)
        for rows in (batches[index] for index in order):
            yield self.batch(rows[own_rows(len(rows), at_least=2)] if self.training else rows)

    def apart(self, size: int, seed: int) -> Self:
        if self.queries is None:
            return self.sample(size, seed)
        _, queries, sizes = self.queries[self.rows].unique(return_inverse=True, return_counts=True)
        order = shuffled(len(sizes), seed)
        chosen = order[sizes[order].cumsum(0) - sizes[order] < size]
        return self._with(rows=self.rows[torch.isin(queries, chosen)])

    def batch(self, rows: Tensor) -> Batch:
        texts, labels = self.sequences, self.labels
        inputs = {n: texts.padded(x, rows, texts.padding[n]) for n, x in texts.inputs.items()}
        if labels is not None:
            labels = texts.padded(labels, rows, NO_TAG) if self.tagged else labels[rows]
        return Batch((), inputs, labels)

    @cached_property
    def _size(self) -> float:
        if self.training and self.largest_batch < self.batch_size:
            warnings.warn(
                f"A training batch holds {self.largest_batch} samples and not {self.batch_size}, "
                "so that the model's outputs for all their tokens fit in memory.",
                stacklevel=2,
            )
        return min(self.batch_size, self.largest_batch)

    def _by_length(self) -> list[Tensor]:
        rows = self.rows[torch.randperm(len(self.rows))] if self.training else self.rows
        even, step = rows.tensor_split(len(self)), _SORTED_BATCHES if self.training else len(self)
        batches: list[Tensor] = []
        for start in range(0, len(even), step):
            pool = torch.cat(together := even[start : start + step])
            batches += pool[self.sequences.lengths[pool].argsort(stable=True)].tensor_split(
                len(together)
            )
        return batches
