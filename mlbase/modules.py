"""Working on a user's module without changing it."""

import copy
import ctypes
import gc
import inspect
import platform
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from mlbase.batches import Batch
from mlbase.errors import InputError

_LARGE = 5 * 10**7
Module = TypeVar("Module", bound=nn.Module)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers. A tied tensor appears once, under its first name."""
    return dict(chain(module.named_parameters(), module.named_buffers()))


def lineage(name: str) -> list[str]:
    """The names of the modules around this one, from the outermost, and then its own."""
    parts = name.split(".")
    return [".".join(parts[: depth + 1]) for depth in range(len(parts))]


def unwrapped(module: nn.Module) -> nn.Module:
    """The user's own module inside `DataParallel` or `torch.compile`'s wrapper."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    inner = module._modules.get("_orig_mod")
    return module if inner is None else unwrapped(inner)


def parameters_of_forward(module: nn.Module) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(unwrapped(module).forward).parameters


def device_of(module: nn.Module) -> torch.device:
    return next((tensor.device for tensor in named_tensors(module).values()), torch.device("cpu"))


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def feed_copy(module: nn.Module, batch: Batch) -> Any:
    """The output for a copy of the batch on the module's device. Forward may overwrite inputs."""
    return batch.to(device_of(module)).map(torch.clone).feed(module)


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """Those that its class added, other than parameters, buffers and submodules."""
    return {name: value for name, value in vars(module).items() if name not in _OF_EVERY_MODULE}


def integer_attributes(module: nn.Module) -> dict[str, dict[str, Any]]:
    """By submodule, the attributes that are an integer, or a tuple or list of integers."""

    def is_integer(value: Any) -> bool:
        return type(value) is int or isinstance(value, np.integer)

    found: dict[str, dict[str, Any]] = {}
    for path, part in module.named_modules():
        for name, value in vars(part).items():
            if is_integer(value):
                found.setdefault(path, {})[name] = int(value)
            elif type(value) in (tuple, list, torch.Size) and value and all(map(is_integer, value)):
                found.setdefault(path, {})[name] = type(value)(map(int, value))
    return found


def set_integer_attributes(module: nn.Module, values: Mapping[str, Mapping[str, Any]]) -> None:
    """Change those of `integer_attributes` that `values` names. Sequences keep their type."""
    for path, attributes in integer_attributes(module).items():
        for name, old in attributes.items():
            new = type(old)(values.get(path, {}).get(name, old))
            if new != old:
                vars(module.get_submodule(path))[name] = new


def clone(module: Module, *, share_tensors: bool = False) -> Module:
    """A deep copy. Cached results, such as a weight norm's weight, are copied detached.

    With `share_tensors` it has the same parameters, but its own buffers: forward may write them.
    """
    if not isinstance(module, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, not a {type(module).__name__}.")
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise InputError(
            "The model is TorchScript, whose sizes are frozen. Pass the Python module."
        )
    cached = {
        id(value): value.detach().clone()
        for part in module.modules()
        for value in tree_leaves([*own_attributes(part).values(), *part._buffers.values()])
        if isinstance(value, Tensor) and not value.is_leaf
    }
    shared = {id(t): t for t in module.parameters()} if share_tensors else {}
    try:
        return copy.deepcopy(module, cached | shared)
    except TypeError:
        return copy.deepcopy(module, cached | shared | _handles(module))


def _handles(module: nn.Module) -> dict[int, Any]:
    """Attributes that have no copy, such as a lock or an open file. Copies share them."""
    found = {}
    parts = {id(x): x for x in chain(module.modules(), named_tensors(module).values())}
    for value in chain.from_iterable(vars(part).values() for part in module.modules()):
        try:
            copy.deepcopy(value, dict(parts))
        except TypeError:
            found[id(value)] = value
    return found


def moved(module: Module, device: torch.device) -> Module:
    """In place, with the tensors that are plain attributes, which `Module.to` leaves behind."""
    for part in module.to(device).modules():
        for name in vars(part).keys() - {"_parameters", "_buffers"}:
            value = vars(part)[name]
            if any(isinstance(x, Tensor) and x.device != device for x in tree_leaves(value)):
                vars(part)[name] = tree_map_only(Tensor, lambda tensor: tensor.to(device), value)
    return module


def working_copy(module: Module) -> Module:
    """An fp32 copy in eval mode. Its layout is the default, which traces to the plainest graph."""
    working = clone(module).float().eval()
    _store_weights(working, torch.contiguous_format)
    return working


def match_state(module: Module, original: nn.Module) -> Module:
    """Give a working copy the original's dtypes and modes, in place."""
    stored = chain(
        original.named_parameters(remove_duplicate=False),
        original.named_buffers(remove_duplicate=False),
    )
    dtypes = {name: tensor.dtype for name, tensor in stored}
    modes = {name: part.training for name, part in original.named_modules(remove_duplicate=False)}
    # A layer that an edit has added follows the one whose place it takes.
    for name, tensor in named_tensors(module).items():
        path, _, own = name.rpartition(".")
        names = (name, *(f"{outer}.{own}" for outer in reversed(lineage(path))))
        tensor.data = tensor.data.to(next(dtypes[x] for x in names if x in dtypes))
    for name, part in module.named_modules():
        part.training = next(modes[x] for x in reversed(lineage(name)) if x in modes)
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
            feed_copy(module, example)
    except RuntimeError:
        # A `view` in forward needs the default layout. Any other fault shows in the next run.
        _store_weights(module, torch.contiguous_format)


def fastest_copy(module: Module, example: Batch) -> Module:
    """A `working_copy` in the layout that runs fastest."""
    prefer_channels_last(copied := working_copy(module), example)
    return copied


def release_memory(module: nn.Module) -> None:
    """Between stages, if the module is large. Traces hold its copies in cycles, and glibc keeps
    the pages that were freed between those in use."""
    if sum(x.numel() for x in named_tensors(module).values()) > _LARGE:
        gc.collect()
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)


def _store_weights(module: nn.Module, memory_format: torch.memory_format) -> None:
    for parameter in module.parameters():
        if parameter.ndim == 4:
            parameter.data = parameter.data.clone(memory_format=memory_format)
