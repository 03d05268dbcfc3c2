"""The fields of a config that state a width or a depth, found by changing each in turn."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from gnnprune.portable.blueprint import Blueprint, FieldPath, shapes_of

# For a field that is None, and so leaves its size to a default. No default is this small prime.
_ODD_SIZE = 7


@dataclass(frozen=True)
class WidthField:
    """`axes` are those that follow its `value`, each as a tensor's name and an axis."""

    path: FieldPath
    value: int
    axes: tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class DepthField:
    """It is the length of the module list `stack`. `lists` are fields with an entry per layer."""

    path: FieldPath
    value: int
    stack: str
    lists: Mapping[FieldPath, list[Any]]

    def keeping(self, layers: Sequence[int]) -> dict[FieldPath, Any]:
        """The changes to the config that leave these layers."""
        lists = {path: [entries[i] for i in layers] for path, entries in self.lists.items()}
        return {self.path: len(layers), **lists}


def find_fields(blueprint: Blueprint) -> list[WidthField | DepthField]:
    original, values = blueprint.skeleton(), dict(_fields_in(blueprint.config))
    found = (
        _as_depth(blueprint, original, path, values) or _as_width(blueprint, original, path, value)
        for path, value in values.items()
        if value is None or (type(value) is int and value > 1)
    )
    return [field for field in found if field]


def _fields_in(
    config: Mapping[str, Any], parents: FieldPath = ()
) -> Iterator[tuple[FieldPath, Any]]:
    for name, value in config.items():
        if isinstance(value, dict) and "model_type" in value:
            yield from _fields_in(value, (*parents, name))
        else:
            yield (*parents, name), value


def _stacks(model: nn.Module) -> dict[str, int]:
    return {n: len(part) for n, part in model.named_modules() if isinstance(part, nn.ModuleList)}


def _as_depth(
    blueprint: Blueprint, original: nn.Module, path: FieldPath, values: Mapping[FieldPath, Any]
) -> DepthField | None:
    depth, stacks = values[path], _stacks(original)
    if depth not in stacks.values():
        return None
    lists = {
        other: entries
        for other, entries in values.items()
        if other[:-1] == path[:-1] and isinstance(entries, list) and len(entries) == depth
    }
    deeper = {path: depth + 1} | {other: [*x, x[-1]] for other, x in lists.items()}
    if (model := blueprint.with_fields(deeper).skeleton_if_valid()) is None:
        return None
    grown = [name for name, length in _stacks(model).items() if stacks.get(name) == length - 1]
    if len(grown) != 1 or stacks[grown[0]] != depth:
        return None
    # A list of that length by chance, such as of end tokens, need not grow with the stack.
    per_layer = {
        other: entries
        for other, entries in lists.items()
        if blueprint.with_fields(deeper | {other: entries}).skeleton_if_valid() is None
    }
    return DepthField(path, depth, grown[0], per_layer)


def _as_width(
    blueprint: Blueprint, original: nn.Module, path: FieldPath, value: int | None
) -> WidthField | None:
    for trial in (value - 1, value // 2, 2 * value, 1) if value else (_ODD_SIZE,):
        if (model := blueprint.with_fields({path: trial}).skeleton_if_valid()) is not None:
            break
    else:
        return None
    old, new = shapes_of(original), shapes_of(model)
    if old.keys() != new.keys() or any(len(old[name]) != len(new[name]) for name in old):
        return None
    axes = [(n, axis) for n in old for axis, size in enumerate(old[n]) if new[n][axis] != size]
    if not axes or not new[axes[0][0]][axes[0][1]]:
        return None
    name, axis = axes[0]
    return WidthField(path, value or old[name][axis] * trial // new[name][axis], tuple(axes))
