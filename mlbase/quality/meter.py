"""Measuring networks against one original, with an interval for the difference."""

import math
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn

from mlbase.batches import Batch, bytes_held, digest, tensors_in
from mlbase.data.loaders import Items
from mlbase.data.sampling import first_samples
from mlbase.devices import seeded
from mlbase.errors import InputError, explain
from mlbase.modules import device_of, fastest_copy, feed_copy, in_mode
from mlbase.products import FastLinear
from mlbase.progress import track
from mlbase.quality.comparison import Comparison, Source
from mlbase.quality.label_model import likeliest_classes, modelled_drop
from mlbase.quality.references import References
from mlbase.quality.user_metrics import METRIC_DRAWS, Accumulator, Metric, Scoring
from mlbase.ranks import gathered
from mlbase.tasks.measurement import Jackknife, Measurement, mean_over_samples
from mlbase.tasks.task import Network, Task

_HELD_INPUT_BYTES = 2**28
# A comparison holds about ten copies of an output, which may score every word for every token.
_OUTPUT_BYTES = 2**26
# Generating takes many runs, so it gets this share of the samples.
_GENERATING_SHARE, _MOST_GENERATING = 16, 32

Runner = Callable[[Batch, Any], Any]
"""From a batch, and an output of the original's that shows their form, to another network's."""


@dataclass(frozen=True)
class Validation:
    """The `batches` that quality is measured on, and any `metric` to replace the task's measure.
    No stage may fit a sample whose fingerprint is `reserved`, or a loader's `items`.

    It serves one original, whose outputs go with it from stage to stage as its `references`.
    """

    batches: Iterable[Batch]
    source: Source = "validation"
    metric: Metric | None = None
    higher_is_better: bool = True
    reserved: frozenset[bytes] = frozenset()
    items: Items | None = None
    references: References = field(default_factory=References, repr=False, compare=False)


class QualityMeter:
    """Under `torchrun`, each rank has its own share of the batches. An `example` shows how large
    outputs are, so that a batch with large ones runs in pieces. A function as metric gets whole
    batches. Without an `example`, the `original` runs as it is, and must be in eval mode."""

    def __init__(
        self, original: nn.Module, task: Task, validation: Validation, example: Batch | None = None
    ) -> None:
        self.original, self.task, self.validation = original, task, validation
        self._example, self._reads_labels = example, True
        self._held: list[Batch] | None = None

    def of_original(self, label: str = "testing the original") -> Comparison:
        return self.of_runner(_unchanged, label)

    def of_module(self, model: nn.Module, label: str = "measuring quality") -> Comparison:
        with in_mode(model, training=False):
            return self.of_runner(lambda batch, _: _run(model, batch), label)

    def ignore_labels(self, reason: str) -> Comparison:
        """From now on the original's answers are the labels. Returns its quality."""
        self._reads_labels = False
        quality = self.of_original()
        warnings.warn(f"{reason} So the quality is {quality.name}, with no labels.", stacklevel=4)
        return quality

    @torch.no_grad()
    def of_runner(self, runner: Runner, label: str) -> Comparison:
        task, metric, original = self.task, self.validation.metric, self._lazy_original()
        scorings = [] if metric is None else [Scoring(metric), Scoring(metric)]
        seen, first, reference = [], list[Batch](), None
        pieces = partial(self._pieces, original=original, count=self._fewest_pieces)
        with seeded(0):
            for place, batch in enumerate(chain.from_iterable(map(pieces, self._batches(label)))):
                reference = self._once(place, batch, original)
                batch = batch if self._reads_labels else task.unlabelled(batch)
                own = self._see(runner(batch, reference), reference, batch, scorings)
                seen.append((batch.layout.run, *own))
                first += first_samples([batch], _MOST_GENERATING - sum(map(len, first)))
        if not (seen := gathered(seen)):
            raise InputError("The validation data gave no batches to measure quality on.")
        runs, sizes, distances, observations, rows = zip(*seen, strict=True)
        samples, distance = sum(sizes), mean_over_samples(zip(sizes, distances, strict=True))
        if scorings:
            before, after = self._of_metric(samples, *(x.jackknife() for x in scorings))
            return Comparison.of(before, after, samples, distance, self.validation.source)

        before, after = map(task.summarise, zip(*observations, strict=True))
        if before.near_chance:
            self.ignore_labels(
                f"The labels cannot show a loss: on them, the original's {before.name} is "
                f"{before.value:.4g}. Check their order and units, and the preprocessing."
            )
            return self.of_runner(runner, label)
        few = first_samples(first, max(2, samples // _GENERATING_SHARE))
        found = wanted = [self._once(task.name, x, partial(task.generate, original)) for x in few]
        if runner is not _unchanged:
            generate = partial(task.generate, lambda batch: runner(batch, reference))
            found = list(map(generate, few, wanted))
        after = replace(after, others={**after.others, **task.error_rates(found, wanted)})
        compared = Comparison.of(before, after, samples, distance, self.validation.source)
        if runner is not _unchanged and len(numbers := set(runs) - {None}) > 1:
            compared = compared.widened(
                [self._change_without(x, runs, observations) for x in numbers]
            )
        if runner is _unchanged or any(x is None for x in rows):
            return compared
        return replace(compared, modelled=modelled_drop(torch.cat(rows)))

    def _change_without(self, run: int, runs: Sequence[int], observations: Sequence[Any]) -> float:
        rest = (x for own, x in zip(runs, observations, strict=True) if own != run)
        before, after = map(self.task.summarise, zip(*rest, strict=True))
        return after.value - before.value

    def _of_metric(self, samples: int, old: Jackknife, new: Jackknife) -> list[Measurement]:
        # Batches that happen to agree do not show that no sample would differ.
        new = replace(new, step=float(old.standard_error) / math.sqrt(samples))
        how = {"higher_is_better": self.validation.higher_is_better, "in_percent": False}
        return [Measurement.of("metric", x, **how) for x in (old, new)]

    def _lazy_original(self) -> Network:
        """It is copied only if some output is not known yet."""
        model, example = self.original, self._example
        copy = cache(lambda: fastest_copy(model, example) if example else model)

        def run(batch: Batch) -> Any:
            try:
                return _run(copy(), batch)
            except Exception as error:  # The user's forward may raise anything.
                raise InputError(
                    f"The {self.validation.source} data does not fit the network: {explain(error)}"
                ) from error

        return run

    def _once(self, role: Hashable, batch: Batch, compute: Network) -> Any:
        """Known by its inputs' values, since a loader may give other ones each time."""
        key = role, device_of(self.original), digest(batch.inputs)
        return self.validation.references.get(key, lambda: compute(batch))

    def _batches(self, label: str) -> Iterator[Batch]:
        """They are held if they are few enough, since a loader may be slow."""
        if self._held is not None:
            yield from track(self._held, label)
            return
        held, size = [], 0
        for batch in filter(len, track(self.validation.batches, label)):
            # A loader may reuse its buffers.
            held.append(batch := batch.map(torch.clone))
            if (size := size + bytes_held(batch)) > _HELD_INPUT_BYTES:
                held.clear()
            yield batch
        self._held = held or None

    def _pieces(self, batch: Batch, original: Network, count: int) -> list[Batch]:
        """At least `count` of them. No piece is a lone sample, which breaks many a `squeeze()`."""
        metric = self.validation.metric
        if metric is not None and not isinstance(metric, Accumulator):
            return [batch]
        if example := self._example:
            growth = self.validation.references.get(
                "output bytes per input", lambda: bytes_held(original(example)) / _size(example)
            )
            count = max(count, math.ceil(growth * _size(batch) / _OUTPUT_BYTES))
        if (count := min(count, len(batch) // 2)) < 2:
            return [batch]
        return list(filter(len, map(batch.take, torch.arange(len(batch)).tensor_split(count))))

    @cached_property
    def _fewest_pieces(self) -> int:
        """An `Accumulator` needs a batch for each of its draws."""
        if not isinstance(self.validation.metric, Accumulator):
            return 1
        with seeded(0):
            batches = sum(1 for _ in islice(self.validation.batches, METRIC_DRAWS))
        return math.ceil(METRIC_DRAWS / max(1, batches))

    def _see(
        self, output: Any, reference: Any, batch: Batch, scorings: list[Scoring]
    ) -> tuple[int, float, list[Any], Tensor | None]:
        """The samples, their mean distance, the observations with the original's first, and a
        classifier's rows for `modelled_drop`."""
        task, both = self.task, (reference, output)
        for scoring, x in zip(scorings, both, strict=False):
            scoring.add(x, batch.to(device_of(self.original)).target, len(batch))
        old, new = ([x.shape for x in tensors_in(one)] for one in both)
        # With a metric, the outputs may be ones that cannot be compared.
        distance = math.nan if scorings and old != new else task.distance(output, reference, batch)
        observations = [] if scorings else [task.observe(x, reference, batch) for x in both]
        before, after = (None if scorings else task.class_answers(x, batch) for x in both)
        rows = likeliest_classes(before[0], *after) if before and after else None
        return len(batch), float(distance), observations, rows


def _run(model: nn.Module, batch: Batch) -> Any:
    with FastLinear():
        return feed_copy(model, batch)


def _size(batch: Batch) -> int:
    return sum(x.numel() for x in batch.inputs)


def _unchanged(batch: Batch, reference: Any) -> Any:
    return reference
