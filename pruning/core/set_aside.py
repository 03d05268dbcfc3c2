"""Taking samples out of the data, so that no stage fits them and they can measure the quality."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mlbase.batches import Batch, Unpack
from mlbase.data.loaders import Items, has_items, shuffled_groups, with_groups
from mlbase.data.sampling import draw_sample
from mlbase.data.streams import own_copy, to_its_end
from mlbase.devices import seeded
from mlbase.errors import InputError
from mlbase.tasks.task import Task
from pruning.core.held_out import all_fingerprints, among

SET_ASIDE, SET_ASIDE_TO_CHOOSE = 256, 2048
_FEWEST_SET_ASIDE, _SPARED_SHARE = 16, 8


def set_items_aside(
    data: Iterable[Any], size: int, spare: int, seed: int, unpack: Unpack | None
) -> tuple[Iterable[Any], list[Batch], Items | None]:
    """The rest of a loader, some of its samples, and their indices. Other data stays whole."""
    if not (spare and has_items(data)):
        return data, [], None
    with seeded(seed):
        groups, chosen = shuffled_groups(data) or [], list[list[int]]()
    missing = count = spare_count(len({int(x) for group in groups for x in group}), size, spare)
    if not count:
        return data, [], None
    while missing > 1 and len(chosen) < len(groups):
        chosen.append(list(groups[len(chosen)])[:missing])
        missing -= len(chosen[-1])
    items = Items.of(data, chosen)
    aside = draw_sample(with_groups(data, chosen), count, seed=seed, unpack=unpack)
    return items.left_out_of(data), aside, items


def set_aside(
    sample: list[Batch],
    aside: list[Batch],
    data: Iterable[Any],
    task: Task,
    size: int,
    spare: int,
    seed: int,
) -> tuple[list[Batch], list[Batch]]:
    """The rest of the `sample`, and at most `spare` others, unless some are `aside` already.
    Copies of them go too. From too few samples, none are set aside."""
    samples = sum(map(len, sample))
    if (count := sum(map(len, aside)) or spare_count(samples, size, spare)) < _FEWEST_SET_ASIDE:
        return sample, []
    if task.groups(sample[0]) is not None:
        is_all = not aside and samples < size + spare
        aside = _whole_groups(sample, sample if is_all else data, task, count, seed)
    elif not aside:
        # In pairs, since a lone sample breaks many a `squeeze()`.
        chosen = torch.linspace(0, samples // 2 - 1, count // 2).long()
        marks = torch.isin(torch.arange(samples) // 2, chosen).split(list(map(len, sample)))
        aside = marked(sample, marks, seed)
        if len(paired := [batch for batch in aside if len(batch) > 1]) > len(aside) / 2:
            aside = paired
    prints = frozenset(all_fingerprints(aside, task))
    rest = marked(sample, [~among(batch, task, prints) for batch in sample], seed)
    return (rest, aside) if len(prints) >= _FEWEST_SET_ASIDE and rest else (sample, [])


def marked(sample: Sequence[Batch], masks: Iterable[Tensor], seed: int) -> list[Batch]:
    """The marked samples, in full batches again."""
    taken = list(filter(len, map(Batch.take, sample, masks)))
    return draw_sample(taken, sum(map(len, taken)), seed=seed) if taken else []


def spare_count(samples: int, size: int, spare: int) -> int:
    """From data that has little more than the calibration's `size`, an eighth to a quarter, or half
    to choose on, since their margin limits a search more than its fit does. From too little, none.
    """
    # Retraining wants the rest of the data, which is unknown if the draw did not reach its end.
    surplus = samples - size if samples >= size + spare else min(samples - size, samples // 4)
    least = samples // (2 if spare >= SET_ASIDE_TO_CHOOSE else _SPARED_SHARE)
    count = min(spare, max(surplus, least))
    return count if count >= _FEWEST_SET_ASIDE else 0


def _whole_groups(
    sample: Sequence[Batch], data: Iterable[Any], task: Task, count: int, seed: int
) -> list[Batch]:
    """About `count` samples, with all the others of their groups. A query that had lost most of its
    documents would be far easier to rank."""
    if isinstance(data, Iterator):
        raise InputError(
            f"The task '{task.name}' sets whole queries aside, which takes a second pass over the "
            "data. Give a list or a DataLoader, or give validation=."
        )

    def marks(batch: Batch) -> Tensor:
        return torch.tensor([key in keys for key in task.groups(batch) or ()], dtype=torch.bool)

    drawn = dict.fromkeys(key for batch in sample for key in task.groups(batch) or ())
    keys = set(candidates := list(drawn)[:count])
    with seeded(seed):
        found = [own_copy(x.take(marks(x))) for x in to_its_end(data, task.unpack)]
    found = list(filter(len, found))
    sizes, keys = Counter(key for batch in found for key in task.groups(batch) or ()), set()
    for key in candidates:
        if count > 0 or len(keys) < 2:
            keys.add(key)
            count -= sizes[key]
    return marked(found, map(marks, found), seed)
