"""Measuring networks against one original, with an interval for the difference."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from scipy.special import stdtrit
from torch import Tensor, nn

from trainloop.batches import Batch, tensors_in
from trainloop.devices import seeded
from trainloop.errors import InputError, explain
from trainloop.modules import device_of, feed_copy, in_mode
from trainloop.progress import track
from trainloop.ranks import gathered
from trainloop.tasks.comparison import Comparison, Source
from trainloop.tasks.metrics import Metric, user_metric
from trainloop.tasks.task import Measurement, Task

_REMEMBERED_BYTES = 2**29
# A comparison holds about ten copies of an output, which may score every word for every token.
_OUTPUT_BYTES = 2**26

Runner = Callable[[Batch, Any], Any]
"""From a batch and the original's output for it to another network's output."""


@dataclass(frozen=True)
class Validation:
    """The `batches` that quality is measured on, and any `metric` to replace the task's measure.
    No stage may fit a sample whose fingerprint is `reserved`."""

    batches: Iterable[Batch]
    source: Source = "validation"
    metric: Metric | None = None
    higher_is_better: bool = True
    reserved: frozenset[bytes] = frozenset()


@dataclass(frozen=True)
class _Seen:
    """One batch. The original's comes first in `observations`, and in `scores` (2, N, 2)."""

    samples: int
    distance: float
    observations: list[Any]
    scores: Tensor


class Yardstick:
    """The `original` is in eval mode. Its outputs are remembered if they are few enough. Under
    `torchrun`, each rank has its own share of the batches. An `example` shows how large outputs
    are, so that a batch with large ones runs in pieces. A metric always gets whole batches."""

    def __init__(
        self, original: nn.Module, task: Task, validation: Validation, example: Batch | None = None
    ) -> None:
        self.original, self.task, self.validation = original, task, validation
        self._example = None if validation.metric else example
        self._remembered: list[tuple[Batch, Any]] | None = None

    def of_original(self, label: str = "testing the original") -> Comparison:
        return self.of_runner(lambda _, reference: reference, label)

    def of_module(self, model: nn.Module, label: str = "measuring quality") -> Comparison:
        with in_mode(model, training=False):
            return self.of_runner(lambda batch, _: feed_copy(model, batch), label)

    @torch.no_grad()
    def of_runner(self, runner: Runner, label: str) -> Comparison:
        with seeded(0):
            pairs = self._pairs(label)
            seen = gathered([self._see(runner(b, old), old, b) for b, old in pairs])
        if not seen:
            raise InputError("The validation data gave no batches to measure quality on.")
        samples, metric = sum(one.samples for one in seen), self.validation.metric
        distance = sum(one.samples * one.distance for one in seen) / samples
        old, new = scores = torch.cat([one.scores for one in seen], 1)
        means = (scores[..., 0].sum(1) / old[:, 1].sum()).tolist()
        if metric:
            before, after = (Measurement("metric", mean, distance) for mean in means)
            # Batches that happen to agree do not show that no sample would differ.
            slope, step = 1.0, math.sqrt(samples) * _standard_error(old)
        else:
            before, after = (self.task.summarise([x.observations[i] for x in seen]) for i in (0, 1))
            slope, step = self.task.slope(after.value, means[1]), self.task.answer_score
        error = abs(slope) * _standard_error(
            new - old * torch.tensor([1, 0]), step * bool(distance)
        )
        margin = error * float(stdtrit(max(1, len(old) - 1), 0.975))
        change = after.value - before.value
        return Comparison(
            after.name,
            before.value,
            after.value,
            samples,
            (change - margin, change + margin),
            error,
            distance,
            self.validation.source,
            self.validation.higher_is_better if metric else self.task.higher_is_better,
            self.task.in_percent and not metric,
            after.loss,
            dict(after.others),
        )

    def _pairs(self, label: str) -> Iterator[tuple[Batch, Any]]:
        if self._remembered is not None:
            yield from track(self._remembered, label)
            return
        pairs, size = [], 0
        batches = filter(len, track(self.validation.batches, label))
        for batch in chain.from_iterable(map(self._pieces, batches)):
            # A loader may reuse its buffers.
            pairs.append((batch := batch.map(torch.clone), self._reference(batch)))
            size += sum(x.nbytes for x in [*batch.inputs, *tensors_in(pairs[-1][1])])
            yield pairs[-1]
            if size > _REMEMBERED_BYTES:
                pairs.clear()
        self._remembered = pairs if size <= _REMEMBERED_BYTES else None

    def _pieces(self, batch: Batch) -> list[Batch]:
        """No piece is a lone sample, which breaks many a `squeeze()`."""
        output_bytes = self._output_bytes_per_input * sum(x.numel() for x in batch.inputs)
        if (count := min(math.ceil(output_bytes / _OUTPUT_BYTES), len(batch) // 2)) < 2:
            return [batch]
        return list(filter(len, map(batch.take, torch.arange(len(batch)).tensor_split(count))))

    @cached_property
    def _output_bytes_per_input(self) -> float:
        if not (example := self._example):
            return 0.0
        with seeded(0):
            outputs = tensors_in(self._reference(example))
        return sum(x.nbytes for x in outputs) / sum(x.numel() for x in example.inputs)

    def _reference(self, batch: Batch) -> Any:
        try:
            return feed_copy(self.original, batch)
        except Exception as error:  # The user's forward may raise anything.
            raise InputError(
                f"The {self.validation.source} data does not fit the network: {explain(error)}"
            ) from error

    def _see(self, output: Any, reference: Any, batch: Batch) -> _Seen:
        task, both = self.task, (reference, output)
        if metric := self.validation.metric:
            # It may have no meaning for a lone sample, so a whole batch counts as one draw.
            batch = batch.to(device_of(self.original))
            means = [user_metric(metric, x, batch.target) for x in both]
            scores = len(batch) * torch.tensor([[[x, 1]] for x in means], dtype=torch.float64)
            # The outputs may then be ones that cannot be compared, such as a detector's boxes.
            shapes = [[x.shape for x in tensors_in(one)] for one in both]
            distance = (
                task.distance(output, reference, batch) if shapes[0] == shapes[1] else math.nan
            )
            return _Seen(len(batch), float(distance), [], scores)
        return _Seen(
            len(batch),
            float(task.distance(output, reference, batch)),
            [task.observe(x, reference, batch) for x in both],
            torch.stack([task.sample_scores(x, reference, batch) for x in both]).cpu().double(),
        )


def _standard_error(scores: Tensor, step: float = 0.0) -> float:
    """Of sum(s) / sum(w), for independent rows (s, w) of `scores` (N, 2).

    Two more rows are imagined, one a `step` above the mean and one below. Otherwise a few samples
    that all agree would claim certainty.
    """
    sums, weights = scores.T
    if len(scores) < 2:
        return math.inf if sums.any() or step else 0.0
    deviations = sums - weights * sums.sum() / weights.sum()
    squares = deviations.square().sum() * len(scores) / (len(scores) - 1) + 2 * step**2
    return float(squares.sqrt() / weights.sum())
