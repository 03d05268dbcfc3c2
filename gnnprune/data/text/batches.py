"""Tokenized texts, and batches of them with little padding."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Self

import torch
from torch import Tensor

from gnnprune.data.rows import HELD_OUT, RowBatches, shuffled
from mlbase.batches import Batch, Layout
from mlbase.data.decoder_inputs import DecoderInputs

NO_TAG = -100
# Training sorts only this many batches' worth at a time, so that each epoch mixes them anew.
_SORTED_BATCHES = 32
_RUNS = 8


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
    that are ranked have the number of their query in `queries`. An encoder-decoder has its
    `targets`, from which its `decoder`'s inputs follow."""

    unit: ClassVar[str] = "texts"

    samples: Sequences
    tagged: bool = False
    queries: Tensor | None = None
    targets: Sequences | None = None
    decoder: DecoderInputs | None = None
    batch_size: int = field(default=32, kw_only=True)

    def __len__(self) -> int:
        return math.ceil(len(self.rows) / min(self.batch_size, self.largest_batch))

    @property
    def longest(self) -> int:
        return int(self.samples.lengths.max())

    def apart(self, size: int, seed: int) -> Self:
        if self.queries is None:
            return self.sample(size, seed)
        _, queries, sizes = self.queries[self.rows].unique(return_inverse=True, return_counts=True)
        order = shuffled(len(sizes), seed)
        chosen = order[sizes[order].cumsum(0) - sizes[order] < size]
        return replace(self, rows=self.rows[torch.isin(queries, chosen)])

    @property
    def is_plain(self) -> bool:
        return self.labels is None and self.queries is None

    def set_aside(self, size: int, seed: int) -> Self:
        """Plain texts go in runs. Neighbours often come from one document, and a network that was
        fitted on some of them loses less on the others than on a new one."""
        if not self.is_plain:
            return self.apart(size, seed)
        count = len(self.rows)
        places = (torch.arange(count) - shuffled(count, seed)[0]) * _RUNS % count
        return replace(self, rows=self.rows[places.argsort(stable=True)[:size].sort().values])

    def in_runs(self) -> list[Batch]:
        """To measure on. The batches of plain texts say which run they are from."""
        if not self.is_plain or len(self.rows) < 2 * _RUNS:
            return list(self.as_stored())
        return [
            replace(batch, layout=Layout(run=run))
            for run, rows in enumerate(self.rows.sort().values.tensor_split(_RUNS))
            for batch in replace(self.as_stored(), rows=rows)
        ]

    def hold_out(self, seed: int, where: str, unit: str = "") -> tuple[Self, Self]:
        size = int(HELD_OUT * len(self.rows))
        if not (size and (self.is_plain if self.queries is None else self.queries.any())):
            return super().hold_out(seed, where, unit)
        return self.without(test := self.set_aside(size, seed)), test

    def batch(self, rows: Tensor) -> Batch:
        texts, labels = self.samples, self.labels
        inputs = {n: texts.padded(x, rows, texts.padding[n]) for n, x in texts.inputs.items()}
        if labels is not None:
            labels = texts.padded(labels, rows, NO_TAG) if self.tagged else labels[rows]
        if self.targets and self.decoder:
            labels = self.targets.padded(self.targets.inputs["input_ids"], rows, NO_TAG)
            return self.decoder.completed(Batch((), inputs, labels))
        return Batch((), inputs, labels)

    def _arranged(self, batches: Sequence[Tensor]) -> Sequence[Tensor]:
        if self.training and self.largest_batch < self.batch_size:
            warnings.warn(
                f"A training batch holds {self.largest_batch} samples and not {self.batch_size}, "
                "so that the model's outputs for all their tokens fit in memory.",
                stacklevel=2,
            )
        step, alike = _SORTED_BATCHES if self.training else len(batches), list[Tensor]()
        for start in range(0, len(batches), step):
            pool = torch.cat(together := list(batches[start : start + step]))
            order = self.samples.lengths[pool].argsort(stable=True)
            alike += pool[order].tensor_split(len(together))
        # Whoever reads only the first batches must not get only the shortest texts.
        order = torch.randperm(len(alike)) if self.training else shuffled(len(alike), 0)
        return [alike[index] for index in order]
