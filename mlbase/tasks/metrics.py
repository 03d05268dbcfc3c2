"""The user's own loss, and the tasks' measures as plain functions."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mlbase.batches import Batch, float_outputs, tensors_in, with_tensors
from mlbase.devices import without_autocast
from mlbase.errors import InputError
from mlbase.tasks.kinds.class_scores import cross_entropy, integer_target
from mlbase.tasks.kinds.classification import Classification
from mlbase.tasks.kinds.outputs import Outputs
from mlbase.tasks.task import Task

Loss = Callable[[Any, Any], Tensor]
"""From a batch's output and target to its mean loss."""


@dataclass(frozen=True)
class Quality:
    """Accuracy in percent, and mean cross-entropy."""

    accuracy: float
    loss: float


def class_logits(output: Any, target: Any) -> Tensor | None:
    """The output as logits (N, classes), if integer targets (N,) show that it is that."""
    outputs = float_outputs(output)
    labelled = integer_target(target) is not None and target.ndim == 1
    if labelled and len(outputs) == 1 and outputs[0].ndim == 2 and outputs[0].shape[1] > 1:
        return outputs[0]
    return None


def task_of_output(output: Any, target: Any) -> Task:
    """For callers that have no model to try: `classification` with class labels, else `outputs`."""
    return Outputs() if class_logits(output, target) is None else Classification()


def distillation_loss(output: Any, reference: Any, target: Any) -> Tensor:
    """`Task.distance`, for the task that the output and target show."""
    return task_of_output(output, target).distance(output, reference, Batch((), {}, target))


def label_loss(output: Any, target: Any, smoothing: float = 0.0) -> Tensor:
    """Cross-entropy against class labels."""
    logits = class_logits(output, target)
    if logits is None:
        raise InputError("This needs one output of logits (N, classes) and integer labels (N,).")
    return cross_entropy(logits, target.long(), smoothing)


def user_loss(loss: Loss, output: Any, target: Any) -> Tensor:
    """In fp32 and outside autocast, where some losses, such as `BCELoss`, refuse to run."""
    tensors = tensors_in(output)
    if any(x.dtype in (torch.float16, torch.bfloat16) for x in tensors):
        output = with_tensors(output, [x.float() if x.is_floating_point() else x for x in tensors])
    with without_autocast():
        value = loss(output, target)
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise InputError(
            "loss(output, target) must return a tensor of one value: the batch's mean."
        )
    return value.reshape(())


def measure_quality(model: nn.Module, batches: Iterable[Batch], label: str = "testing") -> Quality:
    """`Task.measure`, for a classifier with labels."""
    found = Classification().measure(model, batches, label=label)
    return Quality(found.value, found.loss)
