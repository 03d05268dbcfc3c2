"""Measuring networks against one original, with an interval for the difference."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import nn

from mlbase.batches import Batch, bytes_held, tensors_in
from mlbase.data.loaders import Items
from mlbase.data.sampling import first_samples
from mlbase.devices import seeded
from mlbase.errors import InputError, explain
from mlbase.modules import device_of, feed_copy, in_mode
from mlbase.progress import track
from mlbase.quality.comparison import Comparison, Source
from mlbase.quality.user_metrics import METRIC_DRAWS, Accumulator, Metric, Scoring
from mlbase.ranks import gathered
from mlbase.tasks.measurement import Jackknife, Measurement
from mlbase.tasks.task import Task

_REMEMBERED_BYTES = 2**29
# A comparison holds about ten copies of an output, which may score every word for every token.
_OUTPUT_BYTES = 2**26
# Generating takes many runs, so it gets this share of the samples.
_GENERATING_SHARE, _MOST_GENERATING = 16, 32

Runner = Callable[[Batch, Any], Any]
"""From a batch, and an output of the original's that shows their form, to another network's."""


@dataclass(frozen=True)
class Validation:
    """The `batches` that quality is measured on, and any `metric` to replace the task's measure.
    No stage may fit a sample whose fingerprint is `reserved`, or a loader's `items`."""

    batches: Iterable[Batch]
    source: Source = "validation"
    metric: Metric | None = None
    higher_is_better: bool = True
    reserved: frozenset[bytes] = frozenset()
    items: Items | None = None


class QualityMeter:
    """The `original` is in eval mode. Its outputs are remembered if they are few enough. Under
    `torchrun`, each rank has its own share of the batches. An `example` shows how large outputs
    are, so that a batch with large ones runs in pieces. A function as metric gets whole batches."""

    def __init__(
        self, original: nn.Module, task: Task, validation: Validation, example: Batch | None = None
    ) -> None:
        self.original, self.task, self.validation = original, task, validation
        self._example = example
        self._remembered: list[tuple[Batch, Any]] | None = None
        self._reads_labels = True

    def of_original(self, label: str = "testing the original") -> Comparison:
        return self.of_runner(_unchanged, label)

    def of_module(self, model: nn.Module, label: str = "measuring quality") -> Comparison:
        with in_mode(model, training=False):
            return self.of_runner(lambda batch, _: feed_copy(model, batch), label)

    def ignore_labels(self, reason: str) -> Comparison:
        """From now on the original's answers are the labels. Returns its quality."""
        self._reads_labels = False
        quality = self.of_original()
        warnings.warn(f"{reason} So the quality is {quality.name}, with no labels.", stacklevel=4)
        return quality

    @torch.no_grad()
    def of_runner(self, runner: Runner, label: str) -> Comparison:
        metric = self.validation.metric
        scorings = [] if metric is None else [Scoring(metric), Scoring(metric)]
        seen, first = [], list[Batch]()
        with seeded(0):
            for batch, reference in self._pairs(label):
                batch = batch if self._reads_labels else self.task.unlabelled(batch)
                seen.append(self._see(runner(batch, reference), reference, batch, scorings))
                first += first_samples([batch], _MOST_GENERATING - sum(map(len, first)))
        if not (seen := gathered(seen)):
            raise InputError("The validation data gave no batches to measure quality on.")
        sizes, distances, observations = zip(*seen, strict=True)
        samples = sum(sizes)
        distance = sum(map(math.prod, zip(sizes, distances, strict=True))) / samples
        if scorings:
            before, after = self._of_metric(samples, *(x.jackknife() for x in scorings))
        else:
            before, after = map(self.task.summarise, zip(*observations, strict=True))
            if before.near_chance:
                self.ignore_labels(
                    f"The labels cannot show a loss: on them, the original's {before.name} is "
                    f"{before.value:.4g}. Check their order and units, and the preprocessing."
                )
                return self.of_runner(runner, label)
            few = first_samples(first, max(2, samples // _GENERATING_SHARE))
            after = replace(
                after, others={**after.others, **self._generated(runner, few, reference)}
            )
        return Comparison.of(before, after, samples, distance, self.validation.source)

    def _of_metric(self, samples: int, old: Jackknife, new: Jackknife) -> list[Measurement]:
        # Batches that happen to agree do not show that no sample would differ.
        new = replace(new, step=float(old.standard_error) / math.sqrt(samples))
        how = {"higher_is_better": self.validation.higher_is_better, "in_percent": False}
        return [Measurement("metric", float(x.values), math.nan, {}, x, **how) for x in (old, new)]

    def _generated(self, runner: Runner, batches: list[Batch], form: Any) -> dict[str, float]:
        original = self._reference
        network = original if runner is _unchanged else lambda batch: runner(batch, form)
        return self.task.generated(network, original, batches)

    def _pairs(self, label: str) -> Iterator[tuple[Batch, Any]]:
        if self._remembered is not None:
            yield from track(self._remembered, label)
            return
        pairs, size = [], 0
        batches = filter(len, track(self.validation.batches, label))
        for batch in chain.from_iterable(map(self._pieces, batches)):
            # A loader may reuse its buffers.
            pairs.append((batch := batch.map(torch.clone), self._reference(batch)))
            size += bytes_held(pairs[-1])
            yield pairs[-1]
            if size > _REMEMBERED_BYTES:
                pairs.clear()
        self._remembered = pairs if size <= _REMEMBERED_BYTES else None

    def _pieces(self, batch: Batch) -> list[Batch]:
        """No piece is a lone sample, which breaks many a `squeeze()`."""
        metric = self.validation.metric
        if metric is not None and not isinstance(metric, Accumulator):
            return [batch]
        output_bytes = self._output_bytes_per_input * sum(x.numel() for x in batch.inputs)
        count = max(math.ceil(output_bytes / _OUTPUT_BYTES), self._fewest_pieces)
        if (count := min(count, len(batch) // 2)) < 2:
            return [batch]
        return list(filter(len, map(batch.take, torch.arange(len(batch)).tensor_split(count))))

    @cached_property
    def _fewest_pieces(self) -> int:
        """An `Accumulator` needs a batch for each of its draws."""
        if self.validation.metric is None:
            return 1
        counted = zip(range(METRIC_DRAWS), self.validation.batches, strict=False)
        return math.ceil(METRIC_DRAWS / max(1, sum(1 for _ in counted)))

    @cached_property
    def _output_bytes_per_input(self) -> float:
        if not (example := self._example):
            return 0.0
        with seeded(0):
            return bytes_held(self._reference(example)) / sum(x.numel() for x in example.inputs)

    def _reference(self, batch: Batch) -> Any:
        try:
            return feed_copy(self.original, batch)
        except Exception as error:  # The user's forward may raise anything.
            raise InputError(
                f"The {self.validation.source} data does not fit the network: {explain(error)}"
            ) from error

    def _see(
        self, output: Any, reference: Any, batch: Batch, scorings: list[Scoring]
    ) -> tuple[int, float, list[Any]]:
        """The samples, their mean distance, and the observations, the original's first."""
        task, both = self.task, (reference, output)
        if not scorings:
            distance = float(task.distance(output, reference, batch))
            return len(batch), distance, [task.observe(x, reference, batch) for x in both]
        batch = batch.to(device_of(self.original))
        for scoring, x in zip(scorings, both, strict=True):
            scoring.add(x, batch.target, len(batch))
        # With a metric, the outputs may be ones that cannot be compared.
        old, new = ([x.shape for x in tensors_in(one)] for one in both)
        return (
            len(batch),
            float(task.distance(output, reference, batch)) if old == new else math.nan,
            [],
        )


def _unchanged(batch: Batch, reference: Any) -> Any:
    return reference
