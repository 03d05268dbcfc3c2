"""Retraining a pruned network, with the original as its teacher."""

import time
from pathlib import Path

import torch
from torch import Tensor, nn

from trainloop import (
    Batch,
    EpochBatches,
    EpochObserver,
    InputError,
    Objective,
    Schedule,
    Step,
    class_logits,
    device_of,
    distillation_loss,
    fit,
    label_loss,
    match_state,
    prefer_channels_last,
    seeded,
    working_copy,
)


def retrain(
    model: nn.Module,
    original: nn.Module,
    batches: EpochBatches,
    example: Batch,
    schedule: Schedule,
    *,
    seed: int = 0,
    checkpoint: Path | None = None,
    on_epoch: EpochObserver | None = None,
) -> nn.Module:
    """A retrained copy of `model`. The loss is distillation, plus cross-entropy given labels."""
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("No parameter has requires_grad=True, so there is nothing to retrain.")
    student, objective = _student(model, original, example)
    fit(
        student,
        objective,
        batches,
        schedule,
        seed=seed,
        checkpoint=checkpoint,
        on_epoch=on_epoch,
        label="retraining",
    )
    return match_state(working_copy(student), model)


def seconds_per_epoch(original: nn.Module, batches: EpochBatches) -> float:
    """Times training steps of the unpruned network, which bounds those of any cut of it."""
    with seeded(0):
        batch = next(iter(batches)).to(device_of(original))
        student, objective = _student(original, original, batch)
        student.train().requires_grad_()
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            loss = objective(batch, Step(0, 0))["loss"]
            loss.backward()
            loss.item()  # Waits for a GPU.
            seconds.append(time.perf_counter() - start)
    return min(seconds) * len(batches)


def _student(model: nn.Module, original: nn.Module, example: Batch) -> tuple[nn.Module, Objective]:
    student, teacher = working_copy(model), working_copy(original).to(device_of(model))
    for network in (student, teacher):
        prefer_channels_last(network, example)

    def objective(batch: Batch, _: Step) -> dict[str, Tensor]:
        with torch.no_grad():
            reference = batch.feed(teacher)
        output = batch.feed(student)
        loss = distillation_loss(output, reference, batch.target)
        if class_logits(output, batch.target) is not None:
            loss = loss + label_loss(output, batch.target)
        return {"loss": loss}

    return student, objective
