"""From a cut to its retrained copy, which is never worse on samples that are held out."""

import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gnnprune.data.images import ImageBatches
from gnnprune.data.rows import RowBatches
from gnnprune.pipeline.sample import Sample
from gnnprune.results.networks import Pruned
from gnnprune.results.profiling import count_costs
from graphs.ir.tracing.parts import task_of_parts
from mlbase.batches import Batch
from mlbase.data.loaders import varies_at_random
from mlbase.data.sampling import draw_sample, split
from mlbase.data.streams import within
from mlbase.devices import seeded
from mlbase.loop import EpochBatches
from mlbase.modules import working_copy
from mlbase.optimizing.schedule import Schedule
from mlbase.ranks import led
from mlbase.tasks.kinds.class_scores import ClassScores
from mlbase.tasks.task import Task
from mlbase.tasks.user_loss import Loss
from pruning.core.held_out import (
    HELD_OUT_SHARE,
    Without,
    all_fingerprints,
    among,
    choose_held_out,
    fingerprints,
)
from pruning.core.set_aside import set_items_aside
from pruning.recovery.training.early_stopping import EarlyStopping
from pruning.recovery.training.retraining import retrain

# The held-out samples come from a pool, which is drawn as the calibration sample is.
_SMALLEST_POOL, _LARGEST_POOL, _POOL_BYTES = 32, 1024, 2**30


def retrain_cut(
    pruned: Pruned,
    data: Iterable[Any],
    sample: Sample,
    schedule: Schedule,
    *,
    loss: Loss | None = None,
    checkpoint: Path | None = None,
    started: float | None = None,
) -> Pruned:
    """A time limit counts from when the caller `started`, by `time.monotonic`, or else from now."""
    started, task, cut = started or time.monotonic(), sample.task, pruned.cut
    with within(schedule.seconds):
        batches, stopping, refitted_on_all = _hold_out(data, pruned, task, sample.seed)
    if pruned.parts:
        task = task_of_parts(task, loss, cut.why_parts)
    elif isinstance(task, ClassScores) and not _answers_labels(
        pruned.original, task, stopping.samples
    ):
        task = replace(task, trusts_labels=False)
    if schedule.seconds:
        left = schedule.seconds - (time.monotonic() - started)
        schedule = replace(schedule, seconds=max(left, 1e-3))
    model = retrain(
        pruned.model,
        pruned.original,
        batches,
        pruned.signature.example,
        schedule,
        parts=pruned.parts,
        taps=cut.taps,
        loss=loss,
        seed=sample.seed,
        checkpoint=checkpoint,
        task=task,
        stopping=stopping,
        refitted_on_all=refitted_on_all,
    )
    if limit := pruned.float_energy:
        # Training moves the zeros that some hardware models skip.
        after, before = (
            count_costs(x, sample.batches, limit.hardware) for x in (model, pruned.original)
        )
        cut = replace(cut, choice=replace(cut.choice, achieved=after.energy_pj / before.energy_pj))
    return replace(
        pruned,
        model=model,
        cut=cut,
        metric=None,
        task=sample.task,
        retraining=stopping.report,
        quality=None,
    )


def _answers_labels(original: nn.Module, task: Task, batches: Sequence[Batch]) -> bool:
    """Labels that are numbered in another way would train the network away from its original."""
    if batches[0].target is None:
        return True
    teacher = working_copy(original)
    return led(lambda: not task.measure(teacher, batches, teacher, "checking labels").near_chance)


def without_samples(
    data: Iterable[Any], task: Task, prints: Collection[bytes], seed: int
) -> EpochBatches:
    """To train on. The samples are looked for in the order in which `seed` draws them."""
    if not prints:
        return task.batches(data)
    if not isinstance(data, ImageBatches):
        return Without(task.batches(data), task, prints)
    # Augmented, an image has a new fingerprint each time.
    stored, found = data.as_stored().sample(len(data.rows), seed), list[bytes]()
    for batch in stored:
        if set(found := found + fingerprints(batch, task)) >= set(prints):
            break
    rows = stored.rows[: len(found)][torch.tensor([one in prints for one in found])]
    return task.batches(data.without(replace(data, rows=rows)))


def _hold_out(
    data: Iterable[Any], pruned: Pruned, task: Task, seed: int
) -> tuple[EpochBatches, EarlyStopping, bool]:
    """What to train on, early stopping with the rest, and whether refit saw most of the data."""
    example = pruned.signature.example
    reserved = pruned.validation.reserved if pruned.validation else frozenset()
    affordable = _POOL_BYTES * len(example) // sum(x.nbytes for x in example.inputs)
    size = min(max(affordable, _SMALLEST_POOL), _LARGEST_POOL)
    aside: list[Batch] = []
    if varies_at_random(data, task.unpack):
        # Its samples never have the same fingerprint twice.
        data, aside, _ = set_items_aside(
            data, _LARGEST_POOL, size // HELD_OUT_SHARE, seed, task.unpack
        )
    if isinstance(data, RowBatches):
        pool = list(data.as_stored().sample(size, seed))
    else:
        pool = aside or draw_sample(data, size, seed=seed, unpack=task.unpack)
    drawn = all_fingerprints(pool, task)
    prints = [one for one in drawn if one not in reserved]
    seen = sum(one in pruned.fitted for one in prints)
    refitted_on_all = len(drawn) < size and len(prints) < 2 * seen
    held_out = frozenset(prints) if aside else choose_held_out(prints, pruned.fitted)
    batches = without_samples(data, task, held_out | reserved, seed)
    judging = held_out or frozenset(prints)
    judged = draw_sample([batch.take(among(batch, task, judging)) for batch in pool], size)
    with seeded(seed):
        # No larger than what training holds in memory. A lone sample breaks many a `squeeze()`.
        largest = max(2, len(next(iter(task.batches(data)))))
    judged = [batch.resized(max(2, len(batch))) for batch in split(judged, largest)]
    return batches, EarlyStopping(judged, held_out=bool(held_out)), refitted_on_all
