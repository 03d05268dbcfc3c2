"""The cuts that a config can state: a count of sets that every layer keeps, and whole layers."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn

from gnnprune.portable.blueprint import Blueprint, FieldPath, RejectedConfig
from gnnprune.portable.fields import DepthField, WidthField, find_fields
from gnnprune.portable.stock import restated
from graphs.channels.coupling import PINNED, Coupling
from graphs.ir.branches import find_branches
from mlbase.modules import integer_attributes
from pruning.core.edits import applied, simulated
from pruning.methods.channels.analysis import Analysis
from pruning.methods.channels.layers import RemoveLayer, find_layer_removals
from pruning.search.planning import WidthRules

# Counts of heads must suit other fields. Trying each of thousands of units would only take time.
_MOST_CHECKED_COUNTS = 128


@dataclass(frozen=True, eq=False)
class SharedWidth:
    """Families of sets, one in each layer, that all keep one of `counts`, which fall from the
    present one. Each of `fields` is proportional to that count."""

    fields: tuple[WidthField, ...]
    families: tuple[Tensor, ...]
    counts: tuple[int, ...]

    def keeping(self, count: int) -> dict[FieldPath, Any]:
        return {x.path: x.value * count // len(self.families[0]) for x in self.fields}

    def above_floors(self, coupling: Coupling) -> tuple[int, ...]:
        own, whole = torch.cat(self.families), self.counts[0]
        needed = (
            math.ceil(least * whole / len(sets))
            for sets, least in coupling.floors
            if torch.isin(sets, own).any()
        )
        floor = max(needed, default=1)
        return tuple(count for count in self.counts if count >= floor)


@dataclass(frozen=True, eq=False)
class Stack:
    """`removals` are for the layers that may go, by their number."""

    field: DepthField
    removals: Mapping[int, RemoveLayer]

    def without(self, gone: Sequence[int]) -> tuple[dict[FieldPath, Any], dict[str, str]]:
        """The changes to the config, and the present name of each layer that is then left."""
        left, stack = [i for i in range(self.field.value) if i not in gone], self.field.stack
        names = {f"{stack}.{new}": f"{stack}.{old}" for new, old in enumerate(left)}
        return self.field.keeping(left), names

    def can_lose(self, gone: Sequence[int], analysis: Analysis, blueprint: Blueprint) -> bool:
        """A layer that moves up may be built differently there, as where kinds alternate."""
        changes, sources = self.without(gone)
        try:
            stock = restated(analysis.model, blueprint.with_fields(changes), sources)
        except RejectedConfig:
            return False
        program = simulated(analysis.program, (self.removals[i] for i in gone))
        return analysis.verifier.mismatch(stock, program) is None


def find_dimensions(
    analysis: Analysis, blueprint: Blueprint, rules: WidthRules
) -> tuple[list[SharedWidth], list[Stack]]:
    fields = find_fields(blueprint)
    by_families, inner = defaultdict(list), _inner_sets(analysis)
    for field in (x for x in fields if isinstance(x, WidthField)):
        if numbers := _families_of(field, analysis.coupling, inner):
            by_families[numbers].append(field)
    widths = (
        _shared_width(rivals, numbers, analysis, blueprint, rules.align or 1)
        for numbers, rivals in by_families.items()
    )
    depths = [] if rules.keep_branches else [x for x in fields if isinstance(x, DepthField)]
    stacks = (_stack(field, analysis) for field in depths)
    return [width for width in widths if width], [stack for stack in stacks if stack.removals]


def _stack(field: DepthField, analysis: Analysis) -> Stack:
    layers = [f"{field.stack}.{number}" for number in range(field.value)]
    found = find_layer_removals(analysis.verifier, analysis.coupling, layers, analysis.protected)
    return Stack(field, {layers.index(layer): removal for layer, removal in found.items()})


def _inner_sets(analysis: Analysis) -> Tensor:
    """The sets that only residual branches write, which the hidden width is not among."""
    inside = {name for branch in find_branches(analysis.program) for name in branch.names}
    outer = [site.sets for site in analysis.coupling.writers if site.op.name not in inside]
    everything = torch.arange(analysis.coupling.count)
    return everything[~torch.isin(everything, torch.cat([torch.tensor([PINNED]), *outer]))]


def _families_of(field: WidthField, coupling: Coupling, inner: Tensor) -> tuple[int, ...]:
    """The numbers of the families on its axes, or none unless all of those can be cut alike."""
    axes = [coupling.axes.get(name, {}).get(axis) for name, axis in field.axes]
    sets = torch.cat([torch.tensor([PINNED]) if x is None else x for x in axes]).unique()
    families = {n: len(x) for n, x in enumerate(coupling.families) if torch.isin(x[0], sets)}
    alike = torch.isin(sets, inner).all() and len(set(families.values())) == 1
    return tuple(families) if alike else ()


def _shared_width(
    rivals: Sequence[WidthField],
    numbers: Sequence[int],
    analysis: Analysis,
    blueprint: Blueprint,
    align: int,
) -> SharedWidth | None:
    """Several fields may size the same families: heads, key-value heads, and a head's size. The
    ones that count them are those with which a stock model equals a trial cut."""
    coupling = analysis.coupling
    families = tuple(coupling.families[number] for number in numbers)
    whole, sets = len(families[0]), torch.cat(families)
    channels = {len(site.sets) // whole for site in coupling.writers if site.sets[0] in sets}
    aligned = [n for n in range(whole - 1, 0, -1) if all(n * x % align == 0 for x in channels)]
    working = {}
    for fields in _subsets([field for field in rivals if field.value % whole == 0]):
        width = SharedWidth(fields, families, ())
        counts = [
            count
            for count in aligned
            if whole > _MOST_CHECKED_COUNTS
            or blueprint.with_fields(width.keeping(count)).is_valid()
        ]
        if counts and (doubts := _trial(width, counts[0], analysis, blueprint)) is not None:
            working[replace(width, counts=(whole, *counts))] = doubts
    return min(working, key=working.__getitem__, default=None)


def _subsets(fields: Sequence[WidthField]) -> Iterator[tuple[WidthField, ...]]:
    return (subset for size in range(len(fields)) for subset in combinations(fields, size + 1))


def _trial(width: SharedWidth, count: int, analysis: Analysis, blueprint: Blueprint) -> int | None:
    """None if the stock model differs from the cut. Otherwise the number of attributes in which
    they differ, since weak attention can hide heads of the wrong size from the outputs."""
    program, coupling = analysis.program, analysis.coupling
    kept = torch.ones(coupling.count, dtype=torch.bool)
    kept[torch.cat([sets[count:] for sets in width.families])] = False
    smaller = applied(analysis.model, edits := analysis.edits(kept))
    try:
        stock = restated(smaller, blueprint.with_fields(width.keeping(count)), {})
    except RejectedConfig:
        return None
    if analysis.verifier.mismatch(stock, simulated(program, edits)):
        return None
    return len(_attributes(stock) - _attributes(smaller))


def _attributes(model: nn.Module) -> set[tuple[str, str, str]]:
    modules = integer_attributes(model).items()
    return {(path, name, str(x)) for path, attributes in modules for name, x in attributes.items()}
