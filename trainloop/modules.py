"""Working on a user's module without changing it."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor, nn

from trainloop.batches import Batch
from trainloop.errors import InputError

Module = TypeVar("Module", bound=nn.Module)


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers. A tied tensor appears once, under its first name."""
    return dict(chain(module.named_parameters(), module.named_buffers()))


def device_of(module: nn.Module) -> torch.device:
    return next((tensor.device for tensor in named_tensors(module).values()), torch.device("cpu"))


def dtype_of(module: nn.Module) -> torch.dtype:
    floats = (t.dtype for t in named_tensors(module).values() if t.is_floating_point())
    return next(floats, torch.float32)


def clone(module: Module) -> Module:
    """A deep copy. Cached results, such as a weight norm's weight, are copied detached."""
    if not isinstance(module, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, not a {type(module).__name__}.")
    cached = {
        id(value): value.detach().clone()
        for part in module.modules()
        for value in vars(part).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(module, cached)


def working_copy(module: Module) -> Module:
    """An fp32 copy in eval mode. Its layout is the default, which traces to the plainest graph."""
    working = clone(module).float().eval()
    _store_weights(working, torch.contiguous_format)
    return working


def match_state(module: Module, original: nn.Module) -> Module:
    """Give a working copy the original's dtypes and modes, in place."""
    dtypes = {name: tensor.dtype for name, tensor in named_tensors(original).items()}
    for name, tensor in named_tensors(module).items():
        tensor.data = tensor.data.to(dtypes[name])
    for part, counterpart in zip(module.modules(), original.modules(), strict=True):
        part.training = counterpart.training
    return module


@contextmanager
def in_mode(module: nn.Module, *, training: bool) -> Iterator[None]:
    """Switch the module to train or eval mode, and restore each submodule's own afterwards."""
    modes = [(part, part.training) for part in module.modules()]
    module.train(training)
    try:
        yield
    finally:
        for part, mode in modes:
            part.training = mode


def prefer_channels_last(module: nn.Module, example: Batch) -> None:
    """Store 4-D weights channels-last, which convolves faster, if the module's code allows it."""
    _store_weights(module, torch.channels_last)
    try:
        with torch.no_grad(), in_mode(module, training=False):
            example.to(device_of(module)).feed(module)
    except RuntimeError:
        # A `view` in forward needs the default layout. Any other fault shows in the next run.
        _store_weights(module, torch.contiguous_format)


def _store_weights(module: nn.Module, memory_format: torch.memory_format) -> None:
    for parameter in module.parameters():
        if parameter.ndim == 4:
            parameter.data = parameter.data.clone(memory_format=memory_format)
