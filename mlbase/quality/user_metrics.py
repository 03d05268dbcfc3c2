"""The user's own measure: a function of a batch, or an object that gathers over all of them."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from mlbase.batches import Batch, tensors_in, with_tensors
from mlbase.devices import seeded
from mlbase.errors import InputError
from mlbase.modules import device_of, feed_copy, in_mode, working_copy
from mlbase.tasks.measurement import Jackknife, ratio
from mlbase.tasks.task import Task

METRIC_DRAWS = 16
_DAMAGED_NETWORKS, _CLEAR_SHARE = 4, 0.8


@runtime_checkable
class Accumulator(Protocol):
    """As torchmetrics has them, for a measure that is no mean over the batches."""

    def update(self, output: Any, target: Any, /) -> Any: ...
    def compute(self) -> Any: ...
    def reset(self) -> Any: ...


Metric = Callable[[Any, Any], float | Tensor] | Accumulator
"""A function gives a batch's mean score, from its output and its target."""


class Scoring:
    """One network's score under a metric. Batches are dealt in turn into `draws`. An `Accumulator`
    is copied, and left as it was: once for all batches, and once without each draw."""

    def __init__(self, metric: Metric, draws: int = METRIC_DRAWS) -> None:
        self._metric, self._sums = metric, list[tuple[float, int]]()
        copies = 1 + draws if isinstance(metric, Accumulator) else 0
        self._copies: list[Any] = [copy.deepcopy(metric) for _ in range(copies)]
        for own in self._copies:
            own.reset()

    def add(self, output: Any, target: Any, samples: int) -> None:
        if not isinstance(self._metric, Accumulator):
            value = self._metric(_copied(output), _copied(target))
            self._sums.append((samples * _number(value, "metric(output, target)"), samples))
            return
        left_out = 1 + len(self._sums) % max(1, len(self._copies) - 1)
        for own in (own for place, own in enumerate(self._copies) if place != left_out):
            own.update(_copied(output), _copied(target))
        self._sums.append((0, samples))

    def jackknife(self) -> Jackknife:
        """A function may have no meaning for a lone sample, so its draws are whole batches."""
        if not self._copies:
            return Jackknife.of(torch.tensor(self._sums, dtype=torch.float64)[:, None], ratio)
        used = self._copies[: 1 + len(self._sums) if len(self._sums) > 1 else 1]
        values = [[_number(own.compute(), "The metric's compute()")] for own in used]
        return Jackknife((all_ := torch.tensor(values, dtype=torch.float64))[0], all_[1:])


def _copied(value: Any) -> Any:
    """A metric may overwrite what it gets."""
    return with_tensors(value, [tensor.clone() for tensor in tensors_in(value)])


def _number(value: Any, source: str) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{source} must return one number, not {value!r:.80}.") from None


@torch.no_grad()
def measure_metric(model: nn.Module, metric: Metric, batches: Sequence[Batch]) -> float:
    scoring = Scoring(metric, draws=0)
    with in_mode(model, training=False):
        for batch in batches:
            scoring.add(feed_copy(model, batch), batch.to(device_of(model)).target, len(batch))
    return float(scoring.jackknife().values)


@torch.no_grad()
def is_higher_better(
    metric: Metric, model: nn.Module, task: Task, batches: Sequence[Batch]
) -> bool:
    """What the metric says of itself, or else the way opposite to that in which damage moves it."""
    if isinstance(stated := getattr(metric, "higher_is_better", None), bool):
        return stated
    network = working_copy(model)
    with seeded(0):
        # Damage is sure to lose only those answers that the network has right.
        batches = [task.self_labelled(feed_copy(network, batch), batch) for batch in batches]
        before = measure_metric(network, metric, batches)
        if not math.isfinite(before):
            raise InputError(f"The original's metric is {before}, so no drop is known.")
        after = [measure_metric(_damaged(model), metric, batches) for _ in range(_DAMAGED_NETWORKS)]
    changes = (torch.tensor(after, dtype=torch.float64) - before).nan_to_num(0, 1e30, -1e30)
    if not changes.sum().abs() > _CLEAR_SHARE * changes.abs().sum():
        raise InputError(
            "Damage to the network does not move the metric one way, so its direction is not "
            "known. Give higher_is_better=True for a score, or False for an error or a loss."
        )
    return bool(changes.sum() < 0)


def _damaged(model: nn.Module) -> nn.Module:
    """With random weights, and larger ones in its last layer: its answers are sure, and wrong."""
    network = working_copy(model)
    weights = [x for x in network.parameters() if x.ndim > 1]
    for weight in weights:
        size = weight.square().mean().sqrt() * (100 if weight is weights[-1] else 1)
        weight.copy_(size * torch.randn_like(weight))
    return network
