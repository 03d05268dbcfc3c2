"""The user's own loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mlbase.batches import float_outputs, tensors_in, with_tensors
from mlbase.devices import without_autocast
from mlbase.errors import InputError
from mlbase.tasks.kinds.class_scores import integer_target
from mlbase.tasks.kinds.classification import Classification
from mlbase.tasks.kinds.outputs import Outputs
from mlbase.tasks.task import Task

Loss = Callable[[Any, Any], Tensor]
"""From a batch's output and target to its mean loss."""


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
