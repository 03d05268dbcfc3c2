"""How far a changed network is from the original."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from graphs.ir.program import Program
from graphs.ir.runner import quickly
from mlbase.batches import Batch
from mlbase.devices import seeded
from mlbase.modules import feed_copy
from mlbase.products import FastLinear
from mlbase.progress import check_time
from pruning.core.calibration import Calibration
from pruning.core.walk import Walk


class Evaluator:
    """Judges programs on the whole sample of a `calibration`, such as `Calibration.last` gives.

    Each run resumes at the first operator where its program differs from the `base` one, so it is
    quickest to try changes from the front of the network to the back. `passes` counts the runs
    through the sample, a resumed one by its share of the operators.
    """

    def __init__(self, calibration: Calibration, base: Program | None = None) -> None:
        self.calibration, self.passes = calibration, 0.0
        self._base, self._walk = base or calibration.program, Walk(calibration.sample)

    def outputs(self, changed: Program) -> Iterator[tuple[Any, Any, Batch]]:
        """For each batch: the output, the original's, and the batch."""
        check_time()
        start, calibration = first_difference(self._base, changed), self.calibration
        self.passes += 1 - start / len(changed.ops)
        runs = self._walk.at(self._base if start else changed, start)
        outputs = (execution.finish(changed, quickly) for execution in runs)
        return zip(outputs, calibration.outputs, calibration.sample, strict=True)

    @torch.no_grad()
    def distance(self, changed: Program | nn.Module, *, of_answers: bool = False) -> float:
        """The task's, as a mean over the samples."""
        task, sample = self.calibration.task, self.calibration.sample
        distance = task.answer_distance if of_answers else task.distance
        with seeded(self.calibration.seed):
            outputs = self.outputs(changed) if isinstance(changed, Program) else self._fed(changed)
            return sum(len(x[2]) * float(distance(*x)) for x in outputs) / sum(map(len, sample))

    def _fed(self, model: nn.Module) -> Iterator[tuple[Any, Any, Batch]]:
        self.passes += 1
        for reference, batch in zip(self.calibration.outputs, self.calibration.sample, strict=True):
            check_time()
            with FastLinear():
                output = feed_copy(model, batch)
            yield output, reference, batch


def first_difference(base: Program, changed: Program) -> int:
    """The last position at which a paused run of `base` can go on as one of `changed`."""
    tensors = {name for name, x in changed.tensors.items() if base.tensors.get(name) is not x}
    pairs = enumerate(zip(base.ops, changed.ops, strict=False))
    differing = (i for i, (old, new) in pairs if old is not new or tensors.intersection(new.reads))
    start = next(differing, min(len(base.ops), len(changed.ops)))
    # The run drops each value after its last reader in `base`.
    needed = {name for op in changed.ops[start:] for name in op.reads} - changed.tensors.keys()
    last_readers = (base.users[name][-1] for name in needed if base.users.get(name))
    return min([start, *(base.position[op.name] for op in last_readers)])
