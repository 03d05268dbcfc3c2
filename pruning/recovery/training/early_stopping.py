"""Keeping the best state of a retraining run, which may be its start."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from mlbase.batches import Batch
from mlbase.devices import seeded
from mlbase.io.files import read_tensors, reading, write_tensors
from mlbase.modules import in_mode
from mlbase.ranks import agreed
from mlbase.tasks.measurement import mean_over_samples

_BLENDS = (0.7, 0.45, 0.25)


@dataclass(frozen=True)
class RetrainingReport:
    """The loss `before` retraining and of the state that was kept, on these many `samples`. They
    were `held_out` from training, unless there were too few to spare."""

    before: float
    after: float
    samples: int
    held_out: bool

    @property
    def kept_start(self) -> bool:
        return not self.after < self.before

    def __str__(self) -> str:
        samples = f"{self.samples} held-out samples"
        if not self.held_out:
            samples = f"its {self.samples} training samples, too few to hold any out"
        if self.kept_start:
            return (
                f"Retraining did not lower the loss of {self.before:.4g} on {samples}, so the "
                "network is kept as it was. More data or more time may help."
            )
        return (
            f"Retraining lowered the loss from {self.before:.4g} to {self.after:.4g} on {samples}."
        )


class EarlyStopping:
    """Serves one run of `retrain`, and then holds its `report`."""

    def __init__(self, samples: Sequence[Batch], *, held_out: bool = True) -> None:
        self.samples, self._held_out = samples, held_out

    def begin(
        self, network: nn.Module, loss: Callable[[Batch], Tensor], checkpoint: Path | None
    ) -> None:
        """The best state lies beside the run's `checkpoint`. `seconds` is what a look takes."""
        self._network, self._loss = network, loss
        self._path = checkpoint and checkpoint.with_stem(f"{checkpoint.stem}-best")
        start = time.monotonic()
        before, self.seconds = self._measure(), time.monotonic() - start
        self.report = RetrainingReport(before, before, sum(map(len, self.samples)), self._held_out)
        if self._path and agreed(self._path.exists):
            self._best, details = read_tensors(self._path, "checkpoint")
            with reading(self._path):
                self.report = replace(self.report, after=details["loss"])

    def look(self) -> None:
        if (loss := self._measure()) < self.report.after:
            self.report = replace(self.report, after=loss)
            self._best = copy.deepcopy(self._network.state_dict())
            if self._path:
                write_tensors(self._path, "checkpoint", self._best, loss=loss)

    @torch.no_grad()
    def finish(self, start: nn.Module) -> None:
        """Take the best state, and go back towards the `start` for as long as that lowers the loss.

        With a share a of the change, its gain falls with a, and the harm of its noise with a^2.
        """
        self.look()
        if not self.report.kept_start:
            self._network.load_state_dict(self._best)
            self._best.clear()
        state, origin = self._network.state_dict(), start.state_dict()
        end = {name: x.clone() for name, x in state.items() if x.is_floating_point()}

        def blend(share: float) -> None:
            for name, x in end.items():
                state[name].copy_(origin[name].to(x).lerp(x, share))

        best, least = 1.0, math.inf if self.report.kept_start else self.report.after
        for share in _BLENDS:
            blend(share)
            if not (loss := self._measure()) < least:
                break
            best, least = share, loss
        blend(best)
        self.report = replace(self.report, after=min(least, self.report.after))

    @torch.no_grad()
    def _measure(self) -> float:
        losses = ((len(batch), self._loss(batch)) for batch in self.samples)
        with in_mode(self._network, training=False), seeded(0):
            return agreed(lambda: mean_over_samples(losses))
