"""How far a training run has come: by its steps, or by the clock."""

import time
from collections.abc import Mapping, Sequence, Sized

import torch

from mlbase.optimizing.schedule import Schedule
from mlbase.ranks import rank_count, total


class StepPace:
    """`history` holds the epochs of a run that is being resumed, and `start` their fraction."""

    def __init__(
        self, schedule: Schedule, batches: Sized, history: Sequence[Mapping[str, float]]
    ) -> None:
        self._per_epoch, self._epochs = len(batches), schedule.epochs
        self.steps = self._per_epoch * self._epochs
        self.start = len(history) / self._epochs

    def progress(self, epoch: int, index: int) -> float | None:
        """The fraction done at the middle of this step, or None if it is not to be taken."""
        return min((epoch * self._per_epoch + index + 0.5) / max(1, self.steps), 1.0)

    def has_ended(self, epoch: int) -> bool:
        return epoch >= self._epochs

    def record(self) -> dict[str, float]:
        """What a resumed run needs to find in the history."""
        return {}


class ClockPace(StepPace):
    """`steps` is an estimate from the speed so far. Ranks go by the mean of their clocks."""

    def __init__(
        self, schedule: Schedule, batches: Sized, history: Sequence[Mapping[str, float]]
    ) -> None:
        assert schedule.seconds
        earlier = history[-1] if history else {"seconds": 0, "steps": 0, "ended": 0}
        self._limit, self._taken = schedule.seconds, int(earlier["steps"])
        self._origin = time.monotonic() - earlier["seconds"]
        self._ended, self.steps = bool(earlier["ended"]), 1
        self.start = min(earlier["seconds"] / self._limit, 1.0)

    def progress(self, epoch: int, index: int) -> float | None:
        spent = self._spent()
        if not self._has_room(spent):
            return None
        done = (spent + spent / max(1, self._taken) / 2 + 1e-9) / self._limit
        self._taken += 1
        self.steps = max(1, round((self._taken - 0.5) / done))
        return min(done, 1.0)

    def has_ended(self, epoch: int) -> bool:
        return not self._has_room(self._spent())

    def record(self) -> dict[str, float]:
        return {"seconds": self._spent(), "steps": self._taken, "ended": self._ended}

    def _has_room(self, spent: float) -> bool:
        """For one more step of the usual length."""
        self._ended |= self._taken > 0 and spent + spent / self._taken > self._limit
        return not self._ended

    def _spent(self) -> float:
        own = torch.tensor(time.monotonic() - self._origin, dtype=torch.float64)
        return float(total(own)) / rank_count()
