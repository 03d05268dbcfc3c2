"""The first stage: a bounded sample of the data, and what the model is for."""

import warnings
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from gnnprune.data.text.batches import TextBatches
from gnnprune.settings.common import DEFAULT_CALIBRATION
from mlbase.batches import Batch, Batches, Unpack
from mlbase.data.loaders import Items
from mlbase.data.readers import unpack_for
from mlbase.data.sampling import draw_sample, first_samples
from mlbase.data.streams import own_copy
from mlbase.devices import seeded
from mlbase.errors import InputError
from mlbase.tasks.finding import check_task, find_task
from mlbase.tasks.kinds.language import NextToken
from mlbase.tasks.packing import with_packed_texts
from mlbase.tasks.task import AmbiguousTask, Task
from mlbase.tasks.trimming import trim_padding
from pruning.core.held_out import among
from pruning.core.set_aside import marked, set_aside, set_items_aside, spare_count

# Enough to see which axes vary between batches.
INSPECTED_SAMPLES = 128
_FEWEST_SAMPLES, _SHOWN_SAMPLES = 10, 256
_ENOUGH_TOKENS, _FEWEST_TEXTS = 8192, 32


@dataclass(frozen=True)
class Sample:
    """Scores, refit and bits all come from these `batches`. The `spare` samples are others, and
    from a loader they are its `items`. It `is_all` of the data, if that had no more to give."""

    batches: list[Batch]
    task: Task
    seed: int = 0
    spare: Sequence[Batch] = ()
    items: Items | None = None
    is_all: bool = False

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
        validation: Iterable[Any] | None = None,
    ) -> "Sample":
        """At most `spare` samples are set aside. Samples with a `reserved` fingerprint are left
        out. The task is the one that any `validation` data shows, unless only `data` has labels."""
        check_task(task)
        unpack = unpack_for(model, unpack or (task.unpack if isinstance(task, Task) else None))
        rest, aside, items = set_items_aside(data, size, spare, seed, unpack)
        if isinstance(rest, TextBatches) and rest.is_plain:
            runs = rest.set_aside(spare_count(len(rest.rows), size, spare), seed)
            rest, aside = rest.without(runs), runs.in_runs()
        more = (0 if aside else spare) + len(reserved) if size > 0 else 0
        sample = draw_sample(rest, size + more, seed=seed, unpack=unpack)
        shown = first_batches(validation, unpack, _SHOWN_SAMPLES) if validation is not None else []
        if task is None and shown and (shown[0].target is not None or sample[0].target is None):
            task = _shown_task(model, shown)
        found = find_task(model, sample, task, unpack, refit=True)
        if reserved:
            sample = marked(sample, [~among(batch, found, reserved) for batch in sample], seed)
            if not sample:
                raise InputError("Every sample of the data is one that measures the quality.")
        sample, aside = set_aside(sample, aside, data, found, size, spare, seed)
        sample = trim_padding(model, first_samples(sample, size), found)
        is_all = sum(map(len, sample)) < size
        if aside and aside[0].layout.run is None:
            aside = trim_padding(model, aside, found)
        sample, aside = (with_packed_texts(model, x, found) for x in (sample, aside))
        return cls(sample, found, seed, aside, items if aside else None, is_all)

    def warn_if_few(self) -> None:
        if (count := sum(map(len, self.batches))) < _FEWEST_SAMPLES:
            warnings.warn(
                f"The calibration has only {count} sample(s), too few to choose channels or ranges "
                "by. Give a few hundred, like those that the network will see.",
                stacklevel=4,
            )


def enough(samples: int, task: Task | None, data: Iterable[Any]) -> int:
    """So many, or fewer of a text whose every token is predicted, since each is then an answer."""
    if isinstance(task, NextToken) and isinstance(data, TextBatches):
        tokens = (data.targets or data.samples).lengths.float().mean()
        return min(samples, max(_FEWEST_TEXTS, round(_ENOUGH_TOKENS / float(tokens))))
    return samples


def calibration_size(asked: int, task: Task | None, data: Iterable[Any]) -> int:
    return enough(asked, task, data) if asked == DEFAULT_CALIBRATION else asked


def first_batches(validation: Iterable[Any], unpack: Unpack | None, count: int) -> list[Batch]:
    """Its first samples, in their own order, which keeps a query's documents together."""
    try:
        with seeded(0):
            batches = (own_copy(x) for x in Batches(validation, unpack) if len(x))
            if not (first := first_samples(batches, count)):
                raise InputError("It gave no batches. A generator can be read only once.")
    except InputError as error:
        raise InputError(f"validation= cannot be used. {error}") from error
    return first


def _shown_task(model: nn.Module, validation: Sequence[Batch]) -> Task:
    try:
        return replace(find_task(model, validation), padding=None)
    except AmbiguousTask:
        raise
    except InputError as error:
        raise InputError(f"The validation data does not fit the network. {error}") from error
