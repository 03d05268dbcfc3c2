"""The first stage: a bounded sample of the data, and what the model is for."""

import warnings
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pruning.recovery.held_out import all_fingerprints, among
from trainloop.batches import Batch, Unpack
from trainloop.errors import InputError
from trainloop.readers import unpack_for
from trainloop.sampling import draw_sample, first_samples
from trainloop.tasks.kinds import check_task, find_task
from trainloop.tasks.task import Task
from trainloop.tasks.trimming import trim_padding

# Enough to see which axes vary between batches.
INSPECTED_SAMPLES = 128
_FEWEST_SET_ASIDE, _SPARED_SHARE = 16, 8
_FEWEST_SAMPLES = 10


@dataclass(frozen=True)
class Calibration:
    """Scores, refit and bits all come from this `sample`. The `spare` samples are others."""

    sample: list[Batch]
    task: Task
    seed: int = 0
    spare: Sequence[Batch] = ()

    @classmethod
    def draw(
        cls,
        model: nn.Module,
        data: Iterable[Any],
        size: int,
        *,
        task: str | Task | None = None,
        unpack: Unpack | None = None,
        seed: int = 0,
        spare: int = 0,
        reserved: Collection[bytes] = (),
    ) -> "Calibration":
        """`data` is iterated once. At most `spare` samples are set aside: from short data, an
        eighth to a quarter. Samples with a `reserved` fingerprint are left out."""
        check_task(task)
        unpack = unpack_for(model, unpack or (task.unpack if isinstance(task, Task) else None))
        more = spare + len(reserved) if size > 0 else 0
        sample = draw_sample(data, size + more, seed=seed, unpack=unpack)
        found = find_task(model, sample, task, unpack)
        if reserved:
            sample = _rows(sample, [~among(batch, found, reserved) for batch in sample], seed)
            if not sample:
                raise InputError("Every sample of the data is one that measures the quality.")
        samples = sum(map(len, sample))
        # Retraining wants the rest of the data, which is unknown if the draw did not reach its end.
        surplus = samples - size if samples >= size + spare else min(samples - size, samples // 4)
        count = min(spare, max(surplus, samples // _SPARED_SHARE))
        sample, aside = _set_aside(sample, count, found, seed)
        sample = first_samples(sample, size)
        return cls(trim_padding(model, sample, found), found, seed, aside)

    def warn_if_few(self) -> None:
        if (count := sum(map(len, self.sample))) < _FEWEST_SAMPLES:
            warnings.warn(
                f"The calibration has only {count} sample(s), too few to choose channels or ranges "
                "by. Give a few hundred, like those that the network will see.",
                stacklevel=4,
            )


def _set_aside(
    sample: list[Batch], count: int, task: Task, seed: int
) -> tuple[list[Batch], list[Batch]]:
    """The rest, and at most `count` others from all over the sample. Copies of them go too."""
    if count < _FEWEST_SET_ASIDE:
        return sample, []
    # In pairs, since a lone sample breaks many a `squeeze()`.
    pairs = (sizes := torch.tensor([len(batch) for batch in sample])).sum() // 2
    chosen = torch.linspace(0, int(pairs) - 1, count // 2).long()
    marks = torch.isin(torch.arange(int(sizes.sum())) // 2, chosen).split(sizes.tolist())
    aside = _rows(sample, marks, seed)
    if len(paired := [batch for batch in aside if len(batch) > 1]) > len(aside) / 2:
        aside = paired
    prints = frozenset(all_fingerprints(aside, task))
    rest = _rows(sample, [~among(batch, task, prints) for batch in sample], seed)
    return (rest, aside) if len(prints) >= _FEWEST_SET_ASIDE and rest else (sample, [])


def _rows(sample: Sequence[Batch], masks: Sequence[Tensor], seed: int) -> list[Batch]:
    """The marked samples, in full batches again."""
    taken = list(filter(len, map(Batch.take, sample, masks)))
    return draw_sample(taken, sum(map(len, taken)), seed=seed) if taken else []
