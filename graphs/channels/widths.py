"""Widths as linear functions of the channel sets, and keeping two of them equal."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Width:
    """`value`, less `weights[i]` for each `sets[i]` that is removed."""

    value: float
    sets: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    weights: np.ndarray = field(default_factory=lambda: np.empty(0))

    @classmethod
    def of(cls, ids: np.ndarray | None, size: int) -> "Width":
        return cls(size) if ids is None else cls(size, ids, np.ones(size))

    def __add__(self, other: "Width") -> "Width":
        return Width(
            self.value + other.value,
            np.concatenate([self.sets, other.sets]),
            np.concatenate([self.weights, other.weights]),
        )

    def __sub__(self, other: "Width") -> "Width":
        return self + other * -1

    def __mul__(self, factor: float) -> "Width":
        return Width(self.value * factor, self.sets, self.weights * factor)

    def at(self, gates: Tensor) -> Tensor:
        """The width under gates (S,), which are 1 for a set that stays."""
        removed = 1 - gates[torch.from_numpy(self.sets)].float()
        return self.value - removed @ torch.from_numpy(self.weights).to(removed)


class Partition:
    """Channel ids in disjoint sets, each named by one of its ids, and why sets are pinned."""

    def __init__(self, leaders: np.ndarray, written: np.ndarray) -> None:
        self._parent = leaders
        self.free = np.zeros(len(leaders), bool)
        self.free[leaders[written]] = True
        self.pins: list[tuple[np.ndarray, str]] = []

    def find(self, ids: np.ndarray) -> np.ndarray:
        while ((parents := self._parent[ids]) != ids).any():
            ids = parents
        return ids

    def pin(self, ids: np.ndarray, reason: str) -> None:
        if self.free[self.find(ids)].any():
            self.free[self.find(ids)] = False
            self.pins.append((ids, reason))

    def simplify(self, width: Width) -> Width:
        """The same width, with each free set once, in order of appearance, and no other."""
        sets, first, inverse = np.unique(self.find(width.sets), True, True)
        weights = np.bincount(inverse, width.weights, len(sets))
        order = first.argsort()
        order = order[self.free[sets[order]] & (abs(weights[order]) > 1e-9)]
        return Width(width.value, sets[order], weights[order])

    def varies(self, width: Width) -> bool:
        return len(self.simplify(width).sets) > 0

    def equate(self, left: Width, right: Width, reason: str) -> None:
        """Merge sets until both widths lose the same under every cut. What is left over is pinned.

        The sets of each side are lined up, and merged in the shortest runs of equal weight.
        """
        difference = self.simplify(left - right)
        sides = [difference.weights > 0, difference.weights < 0]
        totals = [abs(difference.weights[side]).cumsum().round(6) for side in sides]
        ends = np.intersect1d(totals[0], totals[1])
        sets = np.concatenate([difference.sets[side] for side in sides])
        runs = np.searchsorted(ends, np.concatenate(totals))
        self.pin(sets[runs == len(ends)], reason)
        sets, runs = sets[runs < len(ends)], runs[runs < len(ends)]
        self._parent[sets] = sets[np.unique(runs, return_index=True)[1]][runs]
