"""Samples that reach the end of a language model's table of positions.

A model that has learnt its positions has units that serve only some of them. On short texts those
look dead, and a cut that removes them fails once the model has generated for a while.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from mlbase.batches import Batch, Layout, tensors_in
from mlbase.data.sampling import split, with_largest_samples
from mlbase.modules import clone, feed_copy
from mlbase.tasks.kinds.language import LanguageModel
from mlbase.tasks.task import Task

# The scores for one such sample already take hundreds of megabytes.
_LONGEST = 2048
# Of the sample's tokens, so many are read once more.
_PACKED_SHARE = 0.5
_FEWEST_PACKED, _SHORTEST_PROBE, _WORTHWHILE = 2, 4, 1.25


@torch.no_grad()
def with_packed_texts(model: nn.Module, sample: Sequence[Batch], task: Task) -> list[Batch]:
    """The sample and, spread through it, a few texts that are joined from its own and fill the
    table. Without such a table, or with texts that nearly fill it, the sample stays as it is."""
    if not (sample and isinstance(task, LanguageModel)):
        return list(sample)
    largest = with_largest_samples(sample)
    ids, own = task.ids(largest), _tensors(largest)
    if any(x.shape != ids.shape for x in own) or ids.shape[1] < _SHORTEST_PROBE:
        return list(sample)
    columns = list(map(torch.cat, zip(*(_real_tokens(x, task) for x in sample), strict=True)))
    positions = {id(x) for x in largest.inputs if x is not ids and _counts_up(x)}

    def packed(start: int, length: int) -> Batch:
        steps = torch.arange(length)
        values = (
            steps.to(x) if id(x) in positions else column[(start + steps) % len(column)]
            for x, column in zip(own, columns, strict=True)
        )
        return replace(largest.map(lambda _: next(values)[None]), layout=Layout(is_packed=True))

    network = clone(model, share_tensors=True).eval()
    with _PositionTables(probe := packed(0, ids.shape[1]), task) as tables:
        feed_copy(network, probe)
    if (length := min(min(tables.lengths, default=0), _LONGEST)) < _WORTHWHILE * ids.shape[1]:
        return list(sample)
    try:
        feed_copy(network, packed(0, length))
    except Exception:  # The user's forward refuses such a text, so it will never meet one.
        return list(sample)
    count = max(_FEWEST_PACKED, round(_PACKED_SHARE * len(columns[0]) / length))
    parts = split(sample, max(2, math.ceil(sum(map(len, sample)) / (count + 1))))
    groups = [[part] for part in parts]
    for index in range(count):
        group = groups[index * max(1, len(parts) - 1) // count]
        group.append(packed(index * len(columns[0]) // count, length))
    return list(chain.from_iterable(groups))


def _real_tokens(batch: Batch, task: LanguageModel) -> list[Tensor]:
    real = task.real_or_all(task.ids(batch)[..., None], batch)
    return [x[real] for x in _tensors(batch)]


def _tensors(batch: Batch) -> list[Tensor]:
    return [*batch.inputs, *tensors_in(batch.target)]


def _counts_up(x: Tensor) -> bool:
    return bool((x.long().diff() == 1).all(-1).any())


class _PositionTables(TorchFunctionMode):
    """For each table that the `probe` reads in order, the `lengths` of text that it allows."""

    def __init__(self, probe: Batch, task: LanguageModel) -> None:
        super().__init__()
        self._ids, self.lengths = task.ids(probe), list[int]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.embedding and args[0].numel() == self._ids.numel():
            places = args[0].flatten().cpu()
            if _counts_up(places) and not torch.equal(places, self._ids.flatten()):
                self.lengths.append(len(args[1]) - int(places[0]))
        return func(*args, **(kwargs or {}))
