"""Coupled channel sets: the indices, across all tensors, that must stay or go together."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from graphs.channels.widths import Width
from graphs.ir.program import Op
from graphs.ir.sizes import Attribute

PINNED = -1


@dataclass(frozen=True)
class Site:
    """An axis of an operator's `operand`, and the set (or PINNED) of each index along it."""

    op: Op
    operand: str
    axis: int
    sets: Tensor

    @property
    def layer(self) -> str:
        return layer_of(self.op, self.operand)

    @cached_property
    def is_prunable(self) -> bool:
        return bool((self.sets != PINNED).any())


@dataclass(frozen=True)
class Pin:
    """Output channels of a layer that cannot be removed, and why."""

    layer: str
    channels: int
    reason: str

    def __str__(self) -> str:
        return f"{self.layer or 'forward'} keeps {self.channels} channels: {self.reason}."


@dataclass(frozen=True, eq=False)
class Coupling:
    """`count` prunable sets, numbered from 0, and where their indices lie.

    `axes[name][axis]` gives the set of each index along that axis of a stored tensor or a value.
    `writers` make channels, `readers` are the weighted layers that mix them into new ones, and
    `mixers` are all other operators that combine them, such as norms and attention. `attributes`
    follow a width. An operator in `scales` is proportional to a width to some power. Each of
    `floors` is an axis's sets, and how many of its indices must stay. Tensors are on the CPU.
    """

    count: int
    axes: Mapping[str, Mapping[int, Tensor]]
    writers: tuple[Site, ...]
    readers: tuple[Site, ...]
    mixers: tuple[Site, ...]
    attributes: Mapping[Attribute, Width]
    scales: Mapping[str, tuple[Width, float]]
    pins: tuple[Pin, ...] = ()
    floors: tuple[tuple[Tensor, int], ...] = ()

    @cached_property
    def distinct_axes(self) -> list[Tensor]:
        by_content = {s.numpy().tobytes(): s for a in self.axes.values() for s in a.values()}
        return list(by_content.values())

    @cached_property
    def families(self) -> list[Tensor]:
        """The sets, grouped by the writers that make them."""
        places: list[list[int]] = [[] for _ in range(self.count)]
        for index, site in enumerate(self.writers):
            for member in site.sets[site.sets != PINNED].unique().tolist():
                places[member].append(index)
        families: dict[tuple[int, ...], list[int]] = {}
        for member, writers in enumerate(places):
            families.setdefault(tuple(writers), []).append(member)
        return [torch.tensor(families[writers]) for writers in sorted(families)]

    @cached_property
    def family_of(self) -> Tensor:
        """(S,): each set's place in `families`."""
        numbers = torch.zeros(self.count, dtype=torch.long)
        for number, sets in enumerate(self.families):
            numbers[sets] = number
        return numbers

    def pin(self, sets: Tensor, reason: str) -> "Coupling":
        """The coupling in which these sets (S,), given as a mask, are no longer prunable."""
        pins = [
            Pin(site.layer, count, reason)
            for site in self.writers
            if (count := int(spread(sets, site.sets, False).sum()))
        ]
        return replace(self.keeping(~sets), pins=(*self.pins, *pins))

    def keeping(self, prunable: Tensor) -> "Coupling":
        """Only the sets in this mask (S,), numbered from 0 again."""
        numbers = torch.where(prunable, prunable.cumsum(0) - 1, PINNED)
        lookup = torch.cat([numbers, torch.tensor([PINNED])])

        def sites(old: tuple[Site, ...]) -> tuple[Site, ...]:
            return tuple(replace(site, sets=lookup[site.sets]) for site in old)

        def width(old: Width) -> Width:
            sets = numbers.numpy()[old.sets]
            return Width(old.value, sets[sets != PINNED], old.weights[sets != PINNED])

        axes = {
            name: {axis: new for axis, sets in by_axis.items() if (new := lookup[sets]).ge(0).any()}
            for name, by_axis in self.axes.items()
        }
        return Coupling(
            int(prunable.sum()),
            axes,
            sites(self.writers),
            sites(self.readers),
            sites(self.mixers),
            {name: w for name, old in self.attributes.items() if len((w := width(old)).sets)},
            {name: (w, p) for name, (old, p) in self.scales.items() if len((w := width(old)).sets)},
            self.pins,
            tuple((lookup[sets], least) for sets, least in self.floors),
        )


def survivors(scores: Tensor, coupling: Coupling) -> Tensor:
    """The mask (S,) of the best sets on their axes, which stay so that no tensor is emptied and
    no floor is broken."""
    stays = torch.zeros(coupling.count, dtype=torch.bool)
    for sets, least in coupling.floors:
        if (missing := least - int(spread(stays, sets, True).sum())) > 0:
            undecided = sets[~spread(stays, sets, True)]
            best = scores[undecided].argsort(descending=True, stable=True)[:missing]
            stays[undecided[best]] = True
    for sets in sorted(coupling.distinct_axes, key=len):
        if (sets != PINNED).all() and not stays[sets].any():
            stays[sets[scores[sets].argmax()]] = True
    return stays


def layer_of(op: Op, weight: str) -> str:
    """The module that owns a weight, which may be inside the one that uses it."""
    owner = weight.rpartition(".")[0]
    return owner if ":" not in weight and owner.startswith(op.layer) else op.layer


def spread(per_set: Tensor, sets: Tensor, pinned: float) -> Tensor:
    """From one value per set (S,) to one per index of an axis. Pinned indices get `pinned`."""
    sets = sets.to(per_set.device)
    if not len(per_set):
        return per_set.new_full(sets.shape, pinned)
    return per_set[sets].masked_fill(sets == PINNED, pinned)


def collect(per_index: Tensor, sets: Tensor, count: int) -> Tensor:
    """Sum values along an axis (..., C) into their sets (..., count), leaving pinned ones out."""
    totals = per_index.new_zeros(*per_index.shape[:-1], count + 1)
    return totals.index_add(-1, sets.to(per_index.device) % (count + 1), per_index)[..., :count]
