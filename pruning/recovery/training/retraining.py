"""Retraining a pruned network, with the original as its teacher."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from graphs.ir.program import Part
from mlbase.batches import Batch
from mlbase.devices import has_fast_bfloat16, seeded
from mlbase.errors import InputError
from mlbase.loop import EpochBatches, EpochObserver, Step, fit, length_or_infinity
from mlbase.modules import device_of, match_state, prefer_channels_last, working_copy
from mlbase.optimizing.schedule import Schedule
from mlbase.ranks import agreed, total
from mlbase.tasks.metrics import Loss
from mlbase.tasks.task import Task
from pruning.recovery.training.distilling import Distillation
from pruning.recovery.training.early_stopping import EarlyStopping
from pruning.recovery.training.norms import rebase_batch_norms
from pruning.recovery.training.taps import Tap
from pruning.recovery.training.views import holds_images, mixed_views

_POLYAK_RATE = 1.5
_TAP_EMPHASIS = 5.0
# With fewer samples for each weight, the noise of the steps erases what no sample can teach again.
_AMPLE_SAMPLES = 2e-3
# A few large steps only shake a refitted network out of its fit.
_LEAST_WARM_UP, _LEAST_SOAP_WARM_UP = 100, 20
_LARGEST_GRADIENT = 25.0
_REBASING_BATCHES = 4
_COUNTING_SHARE, _COUNTING_SECONDS = 0.05, 5.0
_LOOKS, _LAST_LOOKS = 4, 3
# Below these, the timer's noise would choose the arithmetic.
_SLOW_STEP_SECONDS, _WORTHWHILE_SPEED_UP = 0.2, 1.25


def retraining_schedule(
    epochs: int = 1, seconds: float | None = None, lr: float | None = None
) -> Schedule:
    """One that sets its own rate, or with `lr`, one of SGD."""
    if lr is None:
        return Schedule(epochs, _POLYAK_RATE, "soap", seconds=seconds)
    return Schedule(epochs, lr, seconds=seconds)


def retrain(
    model: nn.Module,
    original: nn.Module,
    batches: EpochBatches,
    example: Batch,
    schedule: Schedule,
    *,
    parts: Sequence[Part] = (),
    taps: Sequence[Tap] = (),
    loss: Loss | None = None,
    seed: int = 0,
    checkpoint: Path | None = None,
    on_epoch: EpochObserver | None = None,
    task: Task | None = None,
    judge: EarlyStopping | None = None,
    refitted_on_all: bool = False,
) -> nn.Module:
    """A retrained copy of `model`, in the state that the `judge` finds best, or else its last.

    Under the optimizer `soap`, norms, dropout and embedding tables stay as at inference. Images
    that are not new, since it is a later epoch or the model was `refitted_on_all`, give way to
    mixed views of them.
    """
    start = time.monotonic()
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("No parameter has requires_grad=True, so there is nothing to retrain.")
    matches = schedule.optimizer == "soap"
    lesson = _lesson(model, original, example, parts=parts, taps=taps, loss=loss, task=task)
    student = _Student(lesson.student, frozen=matches)
    if judge:
        judge.begin(student.network, lesson.at_outputs, checkpoint)
    if not matches:
        with seeded(seed):
            rebase_batch_norms(student.network, filter(len, islice(batches, _REBASING_BATCHES)))
    progress: list[float] = []

    def objective(batch: Batch, step: Step) -> dict[str, Tensor]:
        progress.append(step.progress)
        is_stale = refitted_on_all or step.epoch > 0
        if matches and is_stale and not loss and len(batch) and holds_images(batch):
            batch = mixed_views(batch)
        return lesson.terms(batch, _TAP_EMPHASIS if matches else 1.0)

    def after_epoch() -> dict[str, float]:
        halfway = (progress[-1] - progress[0]) / max(1, len(progress) - 1) / 2
        passed = [int(_LOOKS * x + 1e-6) for x in (progress[0] - halfway, progress[-1] + halfway)]
        if judge and passed[0] < passed[1] < _LOOKS:
            judge.look()
        progress.clear()
        return {}

    schedule = replace(
        schedule,
        lr=schedule.lr * (_boldness(student, batches, schedule.seconds) if matches else 1),
        mixed_precision=agreed(lambda: _is_faster_in_bfloat16(lesson, batches)),
        least_warm_up=_LEAST_SOAP_WARM_UP if matches else _LEAST_WARM_UP,
        largest_gradient=None if matches else _LARGEST_GRADIENT,
    )
    if limit := schedule.seconds:
        spent = time.monotonic() - start + (_LAST_LOOKS * judge.seconds if judge else 0)
        schedule = replace(schedule, seconds=agreed(lambda: max(limit - spent, 1e-3)))
    fit(
        student,
        objective,
        batches,
        schedule,
        seed=seed,
        checkpoint=checkpoint,
        on_epoch=on_epoch,
        validate=after_epoch,
        label="retraining",
    )
    if judge:
        judge.look(last=True)
    if judge and matches:
        judge.draw_back(model)
    best = model if judge and judge.verdict.kept_start else student.released()
    return match_state(working_copy(best), model)


def seconds_per_epoch(
    original: nn.Module, batches: EpochBatches, task: Task | None = None
) -> float:
    """Times training steps of the unpruned network, which bounds those of any cut of it."""
    with seeded(0):
        batch = next(iter(batches)).to(device_of(original))
        lesson = _lesson(original, original, batch, task=task)
        _Student(lesson.student, frozen=False).train().requires_grad_()
        return _step_seconds(lesson, batch) * length_or_infinity(batches, _COUNTING_SECONDS)


class _Student(nn.Module):
    """Only norms, dropout and other innermost layers enter train mode, and if `frozen`, none.

    So the network takes the path that its teacher does, without auxiliary heads or raw outputs.
    """

    def __init__(self, network: nn.Module, *, frozen: bool) -> None:
        super().__init__()
        self.network, self.frozen = network, frozen
        # Few of a table's rows get a gradient, and a step over all of them is slow.
        tables = {part.weight for part in network.modules() if isinstance(part, nn.Embedding)}
        trained = {parameter for parameter in network.parameters() if parameter.requires_grad}
        self._paused = tables & trained if frozen and trained - tables else set()
        for table in self._paused:
            table.requires_grad_(False)
        self._dropouts = {x: x.dropout for x in network.modules() if isinstance(x, nn.RNNBase)}
        for layer in self._dropouts if frozen else ():
            layer.dropout = 0.0

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        for part in self.network.modules():
            is_innermost = isinstance(part, _BatchNorm) or not any(True for _ in part.children())
            # cuDNN's recurrent layers have gradients in train mode only.
            if isinstance(part, nn.RNNBase) or (is_innermost and not self.frozen):
                part.training = mode and part is not self.network
        return self

    def released(self) -> nn.Module:
        for table in self._paused:
            table.requires_grad_()
        for layer, dropout in self._dropouts.items():
            layer.dropout = dropout
        return self.network


def _lesson(
    model: nn.Module,
    original: nn.Module,
    example: Batch,
    *,
    parts: Sequence[Part] = (),
    taps: Sequence[Tap] = (),
    loss: Loss | None = None,
    task: Task | None = None,
) -> Distillation:
    student, teacher = working_copy(model), working_copy(original).to(device_of(model))
    for network in (student, teacher):
        prefer_channels_last(network, example)
    return Distillation(student, teacher, parts, taps, loss, task)


def _boldness(student: nn.Module, batches: EpochBatches, limit: float | None) -> float:
    """The share of the rate that the amount of data can bear."""
    weights = sum(x.numel() for x in student.parameters() if x.requires_grad)
    with seeded(0):
        size = total(torch.tensor(len(next(filter(len, batches), [0]))))
        steps = length_or_infinity(batches, _COUNTING_SHARE * (limit or math.inf))
    return min(1.0, math.sqrt(steps * int(size) / weights / _AMPLE_SAMPLES))


def _is_faster_in_bfloat16(lesson: Distillation, batches: EpochBatches) -> bool:
    device = device_of(lesson.student)
    if device.type == "cuda" or not has_fast_bfloat16(device):
        return device.type == "cuda"
    with seeded(0):
        batch = next(filter(len, batches), None)
        if batch is None or (in_float := _step_seconds(lesson, batch, 2)) < _SLOW_STEP_SECONDS:
            return False
        with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
            return _WORTHWHILE_SPEED_UP * _step_seconds(lesson, batch, 2) < in_float


@torch.enable_grad()
def _step_seconds(lesson: Distillation, batch: Batch, tries: int = 3) -> float:
    seconds = []
    for _ in range(tries):
        start = time.perf_counter()
        loss = lesson.terms(batch)["loss"]
        loss.backward()
        loss.item()  # Waits for a GPU.
        seconds.append(time.perf_counter() - start)
    lesson.student.zero_grad()
    return min(seconds)
