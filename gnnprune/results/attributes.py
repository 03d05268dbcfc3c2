"""A module's plain attributes, which its buffers are of no use without.

A forward that caches a table also notes the length that it is for, in a number or a plain tensor.
Saved apart, the two would disagree. And a quantized network is traced again as it is loaded, where
a cache that is there or not gives another trace.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from graphs.ir.module import ProgramModule
from graphs.ir.signature import describe_value, rebuild_value
from mlbase.batches import tensors_in, with_tensors
from mlbase.modules import device_of, named_tensors, own_attributes


def describe_attributes(model: nn.Module) -> dict[str, Any]:
    """By module, the `plain` attributes and the `buffers`, with a shape for each tensor."""
    return {
        path: {"plain": describe_value(plain), "buffers": describe_value(dict(module._buffers))}
        for path, module, plain in _holders(model)
        if plain or module._buffers
    }


def attribute_tensors(model: nn.Module, skipped: Collection[str] = ()) -> dict[str, Tensor]:
    """The tensors in the plain attributes, but for those `skipped`, as `attribute:path:index`."""
    return {
        f"attribute:{own}:{index}": tensor.detach().clone()
        for path, _, plain in _holders(model)
        for name, value in plain.items()
        if (own := f"{path}.{name}".lstrip(".")) not in skipped
        for index, tensor in enumerate(tensors_in(value))
    }


def restore_attributes(
    model: nn.Module, described: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    """In place, in the modules that hold tensors beside their parameters, or did when saved. A
    tensor that was not saved is the instance's if that fits, and else all ones."""
    device = device_of(model)
    for path, module, plain in list(_holders(model)):
        own = described.get(path, {"plain": {"dict": {}}, "buffers": {"dict": {}}})
        saved, buffers = rebuild_value(own["plain"]), rebuild_value(own["buffers"])
        if not tensors_in((plain, saved, buffers, dict(module._buffers))):
            continue
        for name in plain.keys() - saved.keys():
            if tensors_in(plain[name]):
                del vars(module)[name]
        for name in saved.keys() - vars(nn.Module()).keys():
            stem, given = "attribute:" + f"{path}.{name}".lstrip("."), tensors_in(plain.get(name))
            blanks = tensors_in(saved[name])
            fits = [x.shape for x in given] == [x.shape for x in blanks]
            others = enumerate(given if fits else map(torch.ones_like, blanks))
            values = [tensors.get(f"{stem}:{index}", x).to(device) for index, x in others]
            module._buffers.pop(name, None)
            vars(module)[name] = with_tensors(saved[name], values)
        for name, blank in buffers.items():
            if blank is None or module._buffers.get(name) is None:
                vars(module).pop(name, None)
                module._buffers[name] = (
                    blank if blank is None else torch.ones_like(blank).to(device)
                )


def _holders(model: nn.Module) -> Iterator[tuple[str, nn.Module, dict[str, Any]]]:
    """The modules but for torch's own layers and our programs, with the attributes that a file
    can hold."""
    stored = set(map(id, named_tensors(model).values()))

    def is_plain(value: Any) -> bool:
        if isinstance(value, Tensor):
            return id(value) not in stored and value.layout == torch.strided
        if type(value) is dict:
            return all(map(_is_key, value)) and all(map(is_plain, value.values()))
        if type(value) in (tuple, list):
            return all(map(is_plain, value))
        return value is None or (type(value) in (bool, int, float) and math.isfinite(value))

    for path, module in model.named_modules():
        if not (type(module).__module__.startswith("torch.") or isinstance(module, ProgramModule)):
            yield path, module, {k: x for k, x in own_attributes(module).items() if is_plain(x)}


def _is_key(key: Any) -> bool:
    return type(key) in (int, str) or (type(key) is tuple and all(map(_is_key, key)))
