"""The first stage: a bounded sample of the data, and what the model is for."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

from trainloop import (
    Batch,
    Task,
    Unpack,
    check_task,
    draw_sample,
    find_task,
    trim_padding,
    unpack_for,
)

# Enough to see which axes vary between batches.
INSPECTED_SAMPLES = 128


@dataclass(frozen=True)
class Calibration:
    """Scores, refit and bits all come from this `sample`."""

    sample: list[Batch]
    task: Task
    seed: int = 0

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
    ) -> "Calibration":
        """`data` is iterated once."""
        check_task(task)
        unpack = unpack_for(model, unpack or (task.unpack if isinstance(task, Task) else None))
        sample = draw_sample(data, size, seed=seed, unpack=unpack)
        found = find_task(model, sample, task, unpack)
        return cls(trim_padding(model, sample, found), found, seed)
