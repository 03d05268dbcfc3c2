"""What a module keeps from one call to the next. A trace would hold it as a constant."""

import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from graphs.ir.module import ProgramModule
from graphs.ir.tracing.agreement import difference, output_in_place
from mlbase.batches import Batch, tensors_in
from mlbase.devices import seeded
from mlbase.modules import clone, own_attributes

_ROUNDING = 1e-5
_LARGEST_WATCHED_PARAMETER = 2**16
_DEEPEST = 3
_MANY_CALLS = 1_000_003


def find_state(model: nn.Module, example: Batch) -> list[str]:
    """The names of what forward writes, if a later call's outputs depend on it. A cache for some
    size is no state, and neither is a record that nothing reads."""
    return _written(model, example)[0]


def find_records(model: nn.Module, example: Batch) -> list[str]:
    """The names of what forward keeps of its data and never reads, such as an attention map."""
    return _written(model, example)[1]


def describe_state(model: nn.Module, state: list[str]) -> str:
    names = ", ".join(state[:4]) + (f" and {len(state) - 4} more" if state[4:] else "")
    return f"{type(model).__name__} keeps state between calls, in {names}"


@torch.no_grad()
def _written(model: nn.Module, example: Batch) -> tuple[list[str], list[str]]:
    if isinstance(model, ProgramModule):
        return [], []
    stand_in = clone(model, share_tensors=True)
    fresh = _fingerprints(stand_in)
    expected = output_in_place(stand_in, example)
    if expected is None or fresh == (once := _fingerprints(stand_in)):
        return [], []
    stand_in = clone(model)
    with seeded(0):
        other = example.take(torch.arange(len(example)).flip(0)).map(_shaken)
    if output_in_place(stand_in, other) is None:
        output_in_place(stand_in := clone(model), example)
    before = _fingerprints(stand_in)
    differs = _differ(output_in_place(stand_in, example), expected)
    changing = _changed(before, _fingerprints(stand_in))
    if differs:
        return changing or _changed(fresh, once), []
    # A long delay, or a count, may take many calls to show.
    for in_floats in (True, False) if changing else ():
        disturbed = _disturbed(trial := clone(stand_in), changing, in_floats=in_floats)
        if disturbed and _differ(output_in_place(trial, example), expected):
            return disturbed, []
    return [], changing


def _shaken(x: Tensor) -> Tensor:
    return x + torch.rand_like(x) if x.is_floating_point() and not x.is_sparse else x


def _differ(actual: Any, expected: Any) -> bool:
    new, old = tensors_in(actual), tensors_in(expected)
    differs = len(new) != len(old) or any(x > _ROUNDING for x in map(difference, new, old))
    return actual is not None and differs


def _changed(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [name for name in old | new if old.get(name) != new.get(name)]


def _held(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Any]]:
    """Each attribute, buffer and small parameter: its path, its module, its name and its value."""
    for path, module in model.named_modules():
        if not isinstance(module, ProgramModule):
            parameters = module.named_parameters(recurse=False)
            small = {n: x for n, x in parameters if x.numel() <= _LARGEST_WATCHED_PARAMETER}
            for name, value in (own_attributes(module) | module._buffers | small).items():
                yield f"{path}.{name}".lstrip("."), module, name, value


def _fingerprints(model: nn.Module) -> dict[str, list[Any]]:
    def fingerprint(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return repr(leaf)
        values = leaf.detach().cpu().to_dense().flatten().contiguous().view(torch.uint8)
        return leaf.shape, zlib.crc32(values.numpy().data)

    return {
        path: [fingerprint(leaf) for leaf in ([value] if isinstance(value, Tensor) else _in(value))]
        for path, _, _, value in _held(model)
    }


def _in(value: Any, depth: int = _DEEPEST) -> Iterator[Any]:
    """The tensors and numbers in a value, and in the plain objects that it holds."""
    for leaf in tree_leaves(value):
        if isinstance(leaf, Tensor | int | float) and not isinstance(leaf, nn.Parameter):
            yield leaf
        elif depth and hasattr(leaf, "__dict__") and not callable(leaf):
            yield from _in(vars(leaf), depth - 1)


def _disturbed(model: nn.Module, paths: list[str], *, in_floats: bool) -> list[str]:
    """In place, add to the floats or the integers among these. Returns those that had any."""
    found = []
    for path, module, name, value in _held(model):
        if path not in paths:
            continue
        if type(value) is (float if in_floats else int):
            setattr(module, name, value + _MANY_CALLS)
            found.append(path)
        for x in [value] if isinstance(value, Tensor) else tensors_in(list(_in(value))):
            if x.is_floating_point() if in_floats else x.dtype in (torch.int32, torch.int64):
                with seeded(0):
                    x.data = _shaken(x) if in_floats else x + _MANY_CALLS
                found.append(path)
    return list(dict.fromkeys(found))
