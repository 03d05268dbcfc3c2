"""What the original network does on the calibration sample. Every stage asks here."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphs.ir.memory import Store, cacheable, pausable
from graphs.ir.padding import real_rows
from graphs.ir.program import Program, Ref
from graphs.ir.runner import quickly, run
from mlbase.batches import Batch
from mlbase.data.sampling import both_ends
from mlbase.devices import seeded
from mlbase.least_squares import NormalEquations
from mlbase.tasks.task import Task
from pruning.core.held_out import HELD_OUT_SHARE
from pruning.core.patches import most_rows, random_places
from pruning.core.walk import Walk

_WIDEST_BLOCK, _USUAL_BLOCK = 8192, 1024
# A language model's first token may be a thousand times larger than the others. The next norm
# evens that out, but it would rule a least-squares fit.
_HUGE_ROW = 4


@dataclass(frozen=True)
class Activation:
    """A value of the program, as rows along its channel `axis`, which counts from the end.

    With a number of `rows`, it stands for so many of them, and without for their covariance.
    """

    name: str
    axis: int
    rows: int | None = None


class SampledRows(NamedTuple):
    """One batch's `values` (n, C) at random `places` on its other axes, of this `shape`."""

    shape: tuple[int, ...]
    places: tuple[Tensor, ...]
    values: Tensor

    def first(self, count: int) -> "SampledRows":
        return SampledRows(self.shape, tuple(x[:count] for x in self.places), self.values[:count])


class Covariance(NamedTuple):
    """Of `rows` rows: each channel's `mean` (C,), how often it is `active` (C,), and the covariance
    within `blocks` of neighbouring channels, which bounds its memory."""

    rows: int
    mean: Tensor
    active: Tensor
    blocks: list[Tensor]

    def by_block(self) -> Iterator[tuple[slice, Tensor]]:
        ends = pairwise(accumulate(map(len, self.blocks), initial=0))
        return ((slice(*own), block) for own, block in zip(ends, self.blocks, strict=True))


class Calibration:
    """A `program`, the `task` that it is for, and a `sample` of its inputs.

    Each statistic is measured at its first use and then kept, on disk if memory is short. Those
    that are announced through `expect` all come from one pass over the sample.
    """

    def __init__(
        self,
        program: Program,
        sample: Sequence[Batch],
        task: Task,
        seed: int = 0,
        most_walked: float = math.inf,
    ) -> None:
        self._most_walked = most_walked
        self.program, self.sample, self.task, self.seed = program, sample, task, seed
        self._pending: set[Activation] = set()
        self._known: set[Activation] = set()
        self._store, self._walk = Store(1 / 16), Walk(())

    def first(self, count: int) -> "Calibration":
        """On fewer samples, to fit a trial on. They are none of those that `last` gives."""
        return Calibration(self.program, both_ends(self.sample, count)[0], self.task, self.seed)

    def last(self, count: int) -> "Calibration":
        """On fewer samples, to judge on: at most half, and as many as fit in memory."""
        batches = cacheable(self.program, both_ends(self.sample, count)[1])
        return Calibration(self.program, batches, self.task, self.seed)

    @cached_property
    def outputs(self) -> list[Any]:
        """The original's, for each batch."""
        with torch.no_grad(), seeded(self.seed):
            return [run(self.program, batch, quickly) for batch in self.sample]

    @cached_property
    def walked(self) -> Sequence[Batch]:
        """The first batches, which layers are fitted on: all that are allowed and fit the disk."""
        widths = (
            self.program.examples[x.name].shape[x.axis] * (x.rows or 0) for x in self._pending
        )
        count = bisect_left(list(accumulate(map(len, self.sample))), self._most_walked) + 1
        return pausable(self.program, self.sample[:count], 4 * sum(widths))

    def expect(self, values: Iterable[Activation]) -> None:
        self._pending |= set(values) - self._known

    def forget(self, value: Activation) -> None:
        """To free the memory of one that is needed only once."""
        self._known.discard(value)
        for index in range(len(self.sample)):
            self._store.discard((value, index))

    def rows(self, value: Activation) -> Iterator[SampledRows]:
        """For each of the `walked` batches. Padding gives none."""
        self._reach(value)
        return (self._store[value, index] for index in range(len(self.walked)))

    def covariance(self, value: Activation) -> Covariance:
        """The layers that read one value share it. It leaves out the last eighth of the sample,
        which is the first to be judged on."""
        self._reach(value)
        return self._store[value, 0]

    @torch.no_grad()
    def _reach(self, wanted: Activation) -> None:
        """Walk on to this value, and measure the pending ones on the way."""
        if wanted in self._known:
            return

        def place(value: Activation) -> tuple[int, str, int, int]:
            stop = self.program.position.get(value.name, -1) + 1
            return stop, value.name, value.axis, value.rows or 0

        self._pending.add(wanted)
        self._walk = self._walk if self._walk.sample else Walk(self.walked)
        for value in sorted((x for x in self._pending if place(x) <= place(wanted)), key=place):
            with seeded(self.seed + place(value)[0]):
                drawn = self._draw(value, place(value)[0])
                for index, found in enumerate(
                    drawn if value.rows else [self._summarise(value, drawn)]
                ):
                    self._store[value, index] = found
            self._pending.remove(value)
            self._known.add(value)
        if not self._pending:
            self._walk = Walk(())

    def _draw(self, value: Activation, stop: int) -> Iterator[SampledRows]:
        width = self.program.examples[value.name].shape[value.axis]
        share = (value.rows or most_rows(width)) / sum(map(len, self.walked))
        for batch, execution in zip(self.walked, self._walk.at(self.program, stop), strict=True):
            x = torch.atleast_2d(
                execution.resolve(self.program, Ref(value.name)).movedim(value.axis, -1)
            )
            real = real_rows(self.program, batch, value.name, value.axis, x)
            places = random_places(x.shape[:-1], math.ceil(share * len(batch)), real)
            yield SampledRows(tuple(x.shape[:-1]), places, x[places])

    def _summarise(self, value: Activation, drawn: Iterable[SampledRows]) -> Covariance:
        example, samples = self.program.examples[value.name], sum(map(len, self.sample))
        width = example.shape[value.axis]
        # Only what a matrix reads for each token has the rows to fill a wide block.
        has_tokens = value.axis == -1 and example.numel() > width * len(
            self.program.signature.example
        )
        parts = math.ceil(width / (_WIDEST_BLOCK if has_tokens else _USUAL_BLOCK))
        sums, active, seen = (
            defaultdict[int, NormalEquations](partial(NormalEquations, centred=True)),
            torch.zeros(width),
            0,
        )
        for batch, (_, _, x) in zip(self.walked, drawn, strict=True):
            if len(x) and (not seen or seen + len(batch) <= samples - samples // HELD_OUT_SHARE):
                active += (x > 0).sum(0).cpu()
                x = x * huge_row_scales(x) if self.task.shrinks_huge_tokens else x
                for number, part in enumerate(x.tensor_split(parts, 1)):
                    sums[number].add(part, part[:, :0])
            seen += len(batch)
        if not sums:
            # No row chose this expert.
            sizes = map(len, active.tensor_split(parts))
            return Covariance(0, active, active, [torch.zeros(size, size) for size in sizes])
        mean = torch.cat([own.means()[0][0] for own in sums.values()])
        count = sums[0].count
        return Covariance(count, mean, active / count, [own.mean_gram() for own in sums.values()])


def shrunk_to(sizes: Tensor, largest: Tensor) -> Tensor:
    """Factors (n, 1) that bring rows of these `sizes` (n,) down to the `largest`."""
    return torch.where((sizes > largest) & (largest > 0), largest / sizes, 1)[:, None]


def huge_row_scales(rows: Tensor) -> Tensor:
    """Factors (n, 1) that bring rows (n, C) down to a few times the median's size."""
    sizes = rows.norm(dim=1)
    return shrunk_to(sizes, _HUGE_ROW * sizes.median())
