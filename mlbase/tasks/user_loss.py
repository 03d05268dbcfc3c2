"""The user's own loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mlbase.batches import tensors_in, with_tensors
from mlbase.devices import without_autocast
from mlbase.errors import InputError

Loss = Callable[[Any, Any], Tensor]
"""From a batch's output and target to its mean loss."""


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
