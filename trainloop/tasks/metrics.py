"""Losses and accuracy."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainloop.batches import Batch, tensors_in
from trainloop.errors import InputError
from trainloop.modules import device_of, in_mode
from trainloop.progress import track
from trainloop.ranks import total

DISTILLATION_TEMPERATURE = 4.0

Loss = Callable[[Any, Any], Tensor]
"""From a batch's output and target to its mean loss."""

Metric = Callable[[Any, Any], float | Tensor]
"""From a batch's output and target to its mean score."""


@dataclass(frozen=True)
class Quality:
    """Accuracy in percent, and mean cross-entropy."""

    accuracy: float
    loss: float


def float_outputs(output: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(output) if tensor.is_floating_point()]


def class_logits(output: Any, target: Any) -> Tensor | None:
    """The output as logits (N, classes), if integer targets (N,) show that it is that."""
    outputs = float_outputs(output)
    labelled = isinstance(target, Tensor) and target.ndim == 1 and not target.is_floating_point()
    if labelled and len(outputs) == 1 and outputs[0].ndim == 2 and outputs[0].shape[1] > 1:
        return outputs[0]
    return None


def distillation_loss(output: Any, reference: Any, target: Any) -> Tensor:
    """How far `output` is from the original's `reference`.

    For a classifier, T^2 KL(softmax(reference / T) || softmax(output / T)). For any other
    network, each output's mean squared error over the reference's mean square, summed.
    """
    logits = class_logits(output, target)
    references = float_outputs(reference)
    if logits is None:
        pairs = zip(float_outputs(output), references, strict=True)
        errors = [F.mse_loss(new, old) / old.square().mean().clamp_min(1e-12) for new, old in pairs]
        return torch.stack(errors).sum()
    new, old = (F.log_softmax(x / DISTILLATION_TEMPERATURE, 1) for x in (logits, references[0]))
    return DISTILLATION_TEMPERATURE**2 * F.kl_div(new, old, reduction="batchmean", log_target=True)


def label_loss(output: Any, target: Any, smoothing: float = 0.0) -> Tensor:
    """Cross-entropy against class labels."""
    logits = class_logits(output, target)
    if logits is None:
        raise InputError("This needs one output of logits (N, classes) and integer labels (N,).")
    if target.max() >= logits.shape[1]:
        raise InputError(
            f"The data has label {int(target.max())}, and the network {logits.shape[1]} classes."
        )
    return F.cross_entropy(logits, target.to(logits.device, torch.long), label_smoothing=smoothing)


def user_loss(loss: Loss, output: Any, target: Any) -> Tensor:
    value = loss(output, target)
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise InputError(
            "loss(output, target) must return a tensor of one value: the batch's mean."
        )
    return value.reshape(())


@torch.no_grad()
def measure_metric(model: nn.Module, metric: Metric, batches: Sequence[Batch]) -> float:
    """The metric's mean over the samples."""
    with in_mode(model, training=False):
        # Not `feed_copy`: the user's metric must get a copy of the target too.
        on_device = (batch.to(device_of(model)).map(torch.clone) for batch in batches)
        summed = sum(len(b) * float(metric(b.feed(model), b.target)) for b in on_device)
    return summed / sum(map(len, batches))


@torch.no_grad()
def measure_quality(model: nn.Module, batches: Iterable[Batch], label: str = "testing") -> Quality:
    """Under `torchrun`, each rank passes its own share of the samples."""
    samples, correct, loss = 0, 0, 0.0
    with in_mode(model, training=False):
        for batch in track(batches, label):
            batch = batch.to(device_of(model))
            output = batch.feed(model)
            loss += label_loss(output, batch.target).item() * len(batch)
            correct += int((float_outputs(output)[0].argmax(1) == batch.target).sum())
            samples += len(batch)
    sums = total(torch.tensor([samples, correct, loss], dtype=torch.float64)).tolist()
    return Quality(100 * sums[1] / sums[0], sums[2] / sums[0])
