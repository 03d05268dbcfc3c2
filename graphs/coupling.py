"""Coupled channel sets: the indices, across all tensors, that must stay or go together."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from graphs.program import Op, Program, Ref
from graphs.rules import rule_for
from graphs.tracker import NoRule, Tracker
from trainloop import tensors_in

PINNED = -1


@dataclass(frozen=True)
class Site:
    """A layer's input or output channels: the axis, and the set (or PINNED) of each index."""

    op: Op
    axis: int
    sets: Tensor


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
    `writers` make channels, and `readers` mix them into new ones. All tensors are on the CPU.
    """

    count: int
    axes: Mapping[str, Mapping[int, Tensor]]
    writers: tuple[Site, ...]
    readers: tuple[Site, ...]
    pins: tuple[Pin, ...] = ()

    @cached_property
    def distinct_axes(self) -> list[Tensor]:
        by_content = {s.numpy().tobytes(): s for a in self.axes.values() for s in a.values()}
        return list(by_content.values())

    def pin(self, sets: Tensor, reason: str) -> "Coupling":
        """The coupling in which these sets (S,), given as a mask, are no longer prunable."""
        pins = [
            Pin(site.op.layer, count, reason)
            for site in self.writers
            if (count := int(spread(sets, site.sets, False).sum()))
        ]
        return replace(self._keeping(~sets), pins=(*self.pins, *pins))

    def _keeping(self, prunable: Tensor) -> "Coupling":
        numbers = torch.where(prunable, prunable.cumsum(0) - 1, PINNED)

        def renumber(sites: tuple[Site, ...]) -> tuple[Site, ...]:
            return tuple(replace(site, sets=spread(numbers, site.sets, PINNED)) for site in sites)

        axes = {
            name: {
                axis: new
                for axis, sets in by_axis.items()
                if ((new := spread(numbers, sets, PINNED)) != PINNED).any()
            }
            for name, by_axis in self.axes.items()
        }
        count = int(prunable.sum())
        return Coupling(count, axes, renumber(self.writers), renumber(self.readers), self.pins)


def spread(per_set: Tensor, sets: Tensor, pinned: float) -> Tensor:
    """From one value per set (S,) to one per index of an axis. Pinned indices get `pinned`."""
    return torch.cat([per_set, per_set.new_full((1,), pinned)])[sets.to(per_set.device)]


def collect(per_index: Tensor, sets: Tensor, count: int) -> Tensor:
    """Sum values along an axis (..., C) into their sets (..., count), leaving pinned ones out."""
    totals = per_index.new_zeros(*per_index.shape[:-1], count + 1)
    return totals.index_add(-1, sets.to(per_index.device) % (count + 1), per_index)[..., :count]


def couple(program: Program) -> Coupling:
    """Follow every channel index through the program."""
    tracker = _track(program)
    pairs = np.concatenate([np.stack(tie) for tie in tracker.ties] or [np.empty((2, 0), int)], 1)
    links = coo_array((np.ones(pairs.shape[1]), tuple(pairs)), shape=(tracker.count + 1,) * 2)
    count, components = connected_components(links, directed=False)

    def sets_of(ids: np.ndarray) -> Tensor:
        return torch.from_numpy(components[ids]).long()

    axes = {
        name: {axis: sets_of(ids) for axis, ids in enumerate(tracked) if ids is not None}
        for name, tracked in tracker.values.items()
        if tracker.is_tensor(Ref(name))
    }
    writers = tuple(Site(op, axis, sets_of(ids)) for op, axis, ids in tracker.writers)
    readers = tuple(Site(op, axis, sets_of(ids)) for op, axis, ids in tracker.readers)

    # Each set keeps the first reason that pins it.
    reasons = torch.full((count,), len(tracker.pins))
    for index, (ids, _) in reversed(list(enumerate(tracker.pins))):
        reasons[sets_of(ids)] = index
    written = torch.zeros(count, dtype=torch.bool)
    pins = []
    for site in writers:
        written[site.sets] = True
        for index, channels in zip(*reasons[site.sets].unique(return_counts=True), strict=True):
            if index < len(tracker.pins):
                pins.append(Pin(site.op.layer, int(channels), tracker.pins[index][1]))
    prunable = written & (reasons == len(tracker.pins))
    return Coupling(count, axes, writers, readers, tuple(pins))._keeping(prunable)


def _track(program: Program) -> Tracker:
    tracker = Tracker(program)
    for op in program.ops:
        if op.kind == "sym_size" or not (op.reads and tensors_in(program.example(op.args))):
            continue
        if rule := rule_for(op):
            with suppress(NoRule):
                tracker.values[op.name] = rule(op, tracker)
        if op.name not in tracker.values:
            for name in op.reads:
                tracker.pin_value(f"they reach {op}, which has no pruning rule", name)
    for name in sorted(program.output_names):
        tracker.pin_value("they are the network's output", name)
    return tracker
