"""Retraining a pruned network, with the original as its teacher."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from graphs.ir.program import Part
from mlbase.batches import Batch
from mlbase.devices import has_fast_bfloat16, seeded
from mlbase.errors import InputError
from mlbase.loop import EpochBatches, TrainingStep, fit, length_or_infinity
from mlbase.modules import (
    count_parameters,
    device_of,
    fastest_copy,
    match_state,
    prefer_channels_last,
    working_copy,
)
from mlbase.optimizing.schedule import Schedule
from mlbase.ranks import agreed
from mlbase.tasks.task import Task
from mlbase.tasks.user_loss import Loss
from pruning.recovery.training.distilling import Distillation
from pruning.recovery.training.early_stopping import EarlyStopping
from pruning.recovery.training.taps import Tap
from pruning.recovery.training.views import holds_images, mixed_views

_POLYAK_RATE = 1.5
# A few large steps only shake a refitted network out of its fit.
_SOAP_WARM_UP, _SGD_WARM_UP = 20, 100
# The norm of the rate times the gradient. With longer steps, a rate of 0.1 wrecks the network.
_LONGEST_SGD_STEP = 0.1
_COUNTING_SECONDS = 5.0
_FEWEST_FOR_BFLOAT16, _BFLOAT16_NOISE = 50_000, 0.1
_LOOKS, _LAST_LOOKS = 4, 3


def retraining_schedule(
    epochs: int = 1, seconds: float | None = None, lr: float | None = None
) -> Schedule:
    """One that sets its own rate, or with `lr`, one of SGD."""
    if lr is None:
        return Schedule(epochs, _POLYAK_RATE, "soap", least_warm_up=_SOAP_WARM_UP, seconds=seconds)
    schedule = Schedule(epochs, lr, least_warm_up=_SGD_WARM_UP, seconds=seconds)
    return replace(schedule, largest_gradient=_LONGEST_SGD_STEP / lr)


def retrain(
    model: nn.Module,
    original: nn.Module,
    batches: EpochBatches,
    example: Batch,
    schedule: Schedule,
    *,
    task: Task,
    parts: Sequence[Part] = (),
    taps: Sequence[Tap] = (),
    loss: Loss | None = None,
    seed: int = 0,
    checkpoint: Path | None = None,
    stopping: EarlyStopping | None = None,
    refitted_on_all: bool = False,
) -> nn.Module:
    """A retrained copy of `model`, in the state that `stopping` finds best, or else its last.

    Images that are not new, since it is a later epoch or the model was `refitted_on_all`, give way
    to mixed views of them.
    """
    start, device = time.monotonic(), device_of(model)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("No parameter has requires_grad=True, so there is nothing to retrain.")
    student, teacher = fastest_copy(model, example), working_copy(original).to(device)
    prefer_channels_last(teacher, example)
    distillation = Distillation(student, teacher, task, parts, taps, loss)
    if stopping:
        stopping.begin(student, distillation.at_outputs, checkpoint)
    progress: list[float] = []

    def objective(batch: Batch, step: TrainingStep) -> dict[str, Tensor]:
        progress.append(step.progress)
        is_stale = refitted_on_all or step.epoch > 0
        if is_stale and not loss and len(batch) and holds_images(batch):
            batch = mixed_views(batch)
        return distillation.terms(batch)

    def after_epoch() -> dict[str, float]:
        halfway = (progress[-1] - progress[0]) / max(1, len(progress) - 1) / 2
        passed = [int(_LOOKS * x + 1e-6) for x in (progress[0] - halfway, progress[-1] + halfway)]
        if stopping and passed[0] < passed[1] < _LOOKS:
            stopping.look()
        progress.clear()
        return {}

    probed = stopping.samples[0] if stopping else example
    schedule = replace(
        schedule, mixed_precision=agreed(lambda: _suits_bfloat16(distillation, probed))
    )
    if limit := schedule.seconds:
        spent = time.monotonic() - start + (_LAST_LOOKS * stopping.seconds if stopping else 0)
        schedule = replace(schedule, seconds=agreed(lambda: max(limit - spent, 1e-3)))
    fit(
        _AsAtInference(student),
        objective,
        batches,
        schedule,
        seed=seed,
        checkpoint=checkpoint,
        validate=after_epoch,
        label="retraining",
    )
    trained = working_copy(model)
    if stopping:
        stopping.finish(trained)
    if not (stopping and stopping.report.kept_start):
        trained.load_state_dict(student.state_dict())
    return match_state(trained, model)


@torch.no_grad()
def _suits_bfloat16(distillation: Distillation, batch: Batch) -> bool:
    """Whether it is faster, and its noise is small beside the loss that training is to remove."""
    device, size = device_of(distillation.student), count_parameters(distillation.student)
    if not has_fast_bfloat16(device) or size < _FEWEST_FOR_BFLOAT16:
        return False
    with seeded(0):
        exact = distillation.terms(batch)["excess"]
    try:
        with seeded(0), torch.autocast(device.type, torch.bfloat16):
            rounded = distillation.terms(batch)["excess"]
    except RuntimeError:  # Code that was not written for autocast mixes the two types.
        return False
    return bool((rounded - exact).abs() <= _BFLOAT16_NOISE * exact)


@torch.enable_grad()
def seconds_per_epoch(original: nn.Module, batches: EpochBatches, task: Task) -> float:
    """Times training steps of the unpruned network, which bounds those of any cut of it."""
    with seeded(0):
        batch, seconds = next(iter(batches)), list[float]()
        few = batch.resized(min(2, len(batch)))
        student = fastest_copy(original, few).requires_grad_()
        distillation = Distillation(_AsAtInference(student).train().network, student, task)
        # A first step is slow, unless it is long enough to hide its set-up.
        for part in (few, batch, batch):
            start = time.perf_counter()
            (loss := distillation.terms(part)["loss"]).backward()
            loss.item()  # Waits for a GPU.
            seconds.append((taken := time.perf_counter() - start) * len(batch) / len(part))
            if taken > 1:
                break
        return min(seconds) * length_or_infinity(batches, _COUNTING_SECONDS)


class _AsAtInference(nn.Module):
    """The `network` learns in eval mode, so it takes the path that its teacher does: with stored
    statistics, and without dropout or auxiliary heads. Its embedding tables are frozen for good."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        # Few of a table's rows get a gradient, and a step over all of them is slow.
        tables = {part.weight for part in network.modules() if isinstance(part, nn.Embedding)}
        if any(x.requires_grad and x not in tables for x in network.parameters()):
            for table in tables:
                table.requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        # cuDNN's recurrent layers have gradients in train mode only.
        for layer in (part for part in self.network.modules() if isinstance(part, nn.RNNBase)):
            layer.training, layer.dropout = mode, 0.0
        return self
