"""Retraining a pruned network, with the original as its teacher."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from graphs import Part, as_captured, parts_inputs
from pruning.recovery.norms import rebase_batch_norms
from pruning.recovery.taps import Tap, tapped
from trainloop import (
    Batch,
    EpochBatches,
    EpochObserver,
    InputError,
    Loss,
    Objective,
    Schedule,
    Step,
    Task,
    device_of,
    feed_copy,
    fit,
    match_state,
    prefer_channels_last,
    seeded,
    task_of_output,
    user_loss,
    working_copy,
)

# A few large steps only shake a refitted network out of its fit.
_LEAST_WARM_UP = 100
_LARGEST_GRADIENT = 25.0
_REBASING_BATCHES = 4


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
) -> nn.Module:
    """A retrained copy of `model`. The loss is the task's distance, at the outputs of `parts` if
    there are any and at the `taps`, plus the user's `loss`, or else the task's given labels."""
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("No parameter has requires_grad=True, so there is nothing to retrain.")
    student, objective = _student(model, original, example, parts, taps, loss, task)
    with seeded(seed):
        rebase_batch_norms(student.network, islice(batches, _REBASING_BATCHES))
    fit(
        student,
        objective,
        batches,
        replace(
            schedule,
            mixed_precision=device_of(model).type == "cuda",
            least_warm_up=_LEAST_WARM_UP,
            largest_gradient=_LARGEST_GRADIENT,
        ),
        seed=seed,
        checkpoint=checkpoint,
        on_epoch=on_epoch,
        label="retraining",
    )
    return match_state(working_copy(student.network), model)


def seconds_per_epoch(
    original: nn.Module, batches: EpochBatches, task: Task | None = None
) -> float:
    """Times training steps of the unpruned network, which bounds those of any cut of it."""
    with seeded(0):
        batch = next(iter(batches)).to(device_of(original))
        student, objective = _student(original, original, batch, (), (), None, task)
        student.train().requires_grad_()
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            loss = objective(batch, Step(0, 0))["loss"]
            loss.backward()
            loss.item()  # Waits for a GPU.
            seconds.append(time.perf_counter() - start)
    return min(seconds) * len(batches)


class _Student(nn.Module):
    """Only norms, dropout and other innermost layers enter train mode.

    So the network takes the path that its teacher does, without auxiliary heads or raw outputs.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        for part in self.network.modules():
            if isinstance(part, _BatchNorm | nn.RNNBase) or not any(True for _ in part.children()):
                part.training = mode and part is not self.network
        return self


def _student(
    model: nn.Module,
    original: nn.Module,
    example: Batch,
    parts: Sequence[Part],
    taps: Sequence[Tap],
    loss: Loss | None,
    task: Task | None,
) -> tuple[_Student, Objective]:
    student, teacher = working_copy(model), working_copy(original).to(device_of(model))
    for network in (student, teacher):
        prefer_channels_last(network, example)

    def objective(batch: Batch, _: Step) -> dict[str, Tensor]:
        if parts:
            found = next(parts_inputs(teacher, parts, [batch]), None)
            if found is None:
                # This batch took a path past the parts, so it has nothing to teach them.
                return {"loss": torch.zeros((), requires_grad=True)}
            batch = found
        counted = partial(task.counted, batch=batch) if task else None
        with tapped(student, teacher, taps, counted) as errors:
            with torch.no_grad():
                reference = feed_copy(as_captured(teacher, parts), batch)
            output = batch.feed(as_captured(student, parts))
        own = task or task_of_output(output, batch.target)
        total = own.distance(output, reference, batch)
        if errors:
            total = total + own.hidden_weight * torch.stack(errors).mean()
        labelled = user_loss(loss, output, batch.target) if loss else own.label_loss(output, batch)
        if labelled is not None:
            total = total + labelled
        return {"loss": total}

    return _Student(student), objective
