"""Choosing aligned widths, and whole branches to remove, against any cost.

A threshold on the scores cannot do this: a step of 16 channels, or a branch, may save nothing or
a great deal. So each step takes the move that loses the least worth for what it saves.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from graphs.channels.coupling import PINNED, Coupling
from pruning.core.costs import Term
from pruning.methods.channels.edits import RemoveBranch
from pruning.search.choice import Choice

_MOST_WIDTHS = 48
_NEAR, _MOST_OVERSHOOT = 1.5, 0.02

WidthStep = Callable[[int, int], int]
"""From a layer's full width and a narrower one to what that must be a multiple of."""


@dataclass(frozen=True)
class _Moves:
    """The counts that a group could keep, with the worth lost and the cost saved by each."""

    counts: np.ndarray
    lost: np.ndarray
    saved: np.ndarray


def shape_to_limit(
    coupling: Coupling,
    worth: Tensor,
    branches: Mapping[RemoveBranch, float],
    terms: Sequence[Term],
    limit: float,
    step: WidthStep,
) -> tuple[Choice, float]:
    """The choice and its cost, which is above the limit only if nothing more can go.

    `worth` is (S,), and `branches` gives each one's on the same scale. A layer that is cut keeps a
    multiple of its `step`.
    """
    search = _Widths(coupling, worth, branches, terms, step)
    while search.cost() > limit and search.shrink(search.cost() - limit):
        pass
    while search.grow(limit - search.cost()):
        pass
    return search.choice(), search.cost()


def round_widths(coupling: Coupling, scores: Tensor, kept: Tensor, step: WidthStep) -> Tensor:
    """The mask (S,) with no more sets than `kept`, and each width at a nearby multiple of `step`.

    A width stays as it is where none is near, or where the total would fall too far.
    """
    ranks = scores.detach().cpu().argsort(stable=True).argsort()
    search = _Widths(coupling, ranks, {}, [], step)
    wanted = [int(kept[members].sum()) for members in search.members]
    for group, count in enumerate(wanted):
        search.keep(group, count)
    above = {}
    for group, count in enumerate(wanted):
        near = [x for x in search.moves_of(group).counts if count / _NEAR <= x <= count * _NEAR]
        search.keep(group, max((x for x in near if x <= count), default=count))
        above[group] = min((x for x in near if x >= count), default=count)

    def shortfall(group: int) -> float:
        return (wanted[group] - search.counts[group]) / max(1, above[group] - search.counts[group])

    order = sorted(above, key=shortfall, reverse=True)
    for group in order:
        if above[group] - search.counts[group] <= sum(wanted) - search.counts.sum():
            search.keep(group, above[group])
    for group in order:
        room = sum(wanted) - search.counts.sum()
        if room > _MOST_OVERSHOOT * coupling.count and search.counts[group] < wanted[group]:
            search.keep(group, min(wanted[group], search.counts[group] + room))
    return search.choice().kept


class _Widths:
    """A group is the sets that lie on the same axes equally often, so only their count matters."""

    def __init__(
        self,
        coupling: Coupling,
        worth: Tensor,
        branches: Mapping[RemoveBranch, float],
        terms: Sequence[Term],
        step: WidthStep,
    ) -> None:
        self.terms, self.branches, self.set_count = terms, dict(branches), coupling.count
        self.removed: list[RemoveBranch] = []
        self._numbers: dict[bytes, int] = {}
        self._axes: list[np.ndarray] = []
        self.least = {self._number(sets): 1 for sets in coupling.distinct_axes}
        for sets, least in coupling.floors:
            self.least[self._number(sets)] = max(least, self.least.get(self._number(sets), 0))
        self.term_axes = [[self._number(sets) for sets in term.axes] for term in terms]
        writers = [self._number(site.sets) for site in coupling.writers]
        readers = [self._number(site.sets) for site in coupling.readers]

        copies = np.stack(
            [np.bincount(a[a != PINNED], minlength=coupling.count) for a in self._axes]
        )
        self.copies, group_of = np.unique(copies, axis=1, return_inverse=True)
        order = worth.argsort(descending=True, stable=True).numpy()
        self.members = [order[group_of[order] == g] for g in range(self.copies.shape[1])]
        self.kept_worth = [np.append(0, worth.double().numpy()[m].cumsum()) for m in self.members]
        self.counts = np.array([len(members) for members in self.members], dtype=int)
        self.sizes = np.array([len(axis) for axis in self._axes])
        self.options = [self._aligned(g, writers, readers, step) for g in range(len(self.counts))]

        self.touches = [self.copies[axes].any(0) for axes in self.term_axes]
        self.now = np.array([self._term_cost(index) for index in range(len(terms))])
        self.alive = np.ones(len(terms), dtype=bool)
        self.owned = {
            x: np.array([t.owner in x.names | {x.branch.add} for t in terms]) for x in branches
        }
        self.interior = {
            x: [g for g, m in enumerate(self.members) if x.interior[m[0]]] for x in branches
        }
        touches = np.reshape(self.touches, (len(terms), len(self.counts)))
        self.terms_of = [np.flatnonzero(column).tolist() for column in touches.T]
        self._moves: dict[int, _Moves] = {}

    def cost(self) -> float:
        return float(self.now[self.alive].sum())

    def shrink(self, excess: float) -> bool:
        """Saving more than the `excess` earns a move nothing. Returns whether there was one."""
        best: tuple[float, int | RemoveBranch, int] = (math.inf, 0, 0)
        for group, moves in self._all_moves():
            useful = (moves.saved > 0) & (moves.counts < self.counts[group])
            prices = np.full(len(useful), math.inf)
            np.divide(moves.lost, moves.saved.clip(max=excess), out=prices, where=useful)
            if prices.min() < best[0]:
                best = (prices.min(), group, moves.counts[prices.argmin()])
        for removal, worth in self.branches.items():
            groups = self.interior[removal]
            left = math.prod(
                self.kept_worth[g][self.counts[g]] / self.kept_worth[g][-1] for g in groups
            )
            shrunk = {t for g in groups for t in self.terms_of[g]}
            gone = self.owned[removal] | np.isin(np.arange(len(self.terms)), list(shrunk))
            saved = min(float(self.now[self.alive & gone].sum()), excess)
            if saved > 0 and worth * left / saved < best[0]:
                best = (worth * left / saved, removal, 0)
        price, what, count = best
        if isinstance(what, RemoveBranch):
            self._remove(what)
        elif price < math.inf:
            self.keep(what, count)
        return price < math.inf

    def grow(self, room: float) -> bool:
        """Give back the channels that are worth most for their cost, if any fit."""
        best = (0.0, 0, 0)
        for group, moves in self._all_moves():
            fits = (moves.counts > self.counts[group]) & (-moves.saved <= room)
            gains = np.where(fits, moves.lost / np.minimum(moves.saved, -1e-100), 0)
            best = max(best, (gains.max(), group, moves.counts[gains.argmax()]))
        if best[0] > 0:
            self.keep(*best[1:])
        return best[0] > 0

    def choice(self) -> Choice:
        kept = torch.zeros(self.set_count, dtype=torch.bool)
        for members, count in zip(self.members, self.counts, strict=True):
            kept[members[:count]] = True
        return Choice(kept, tuple(x.branch.add for x in self.owned if x in self.removed))

    def _number(self, sets: Tensor) -> int:
        number = self._numbers.setdefault(sets.numpy().tobytes(), len(self._axes))
        if number == len(self._axes):
            self._axes.append(sets.numpy())
        return number

    def _aligned(
        self, group: int, writers: list[int], readers: list[int], step: WidthStep
    ) -> np.ndarray:
        full, copies = self.counts[group], self.copies[:, group]
        widths = [self.sizes[axis] for axis in (*writers, *readers) if copies[axis]]
        narrowest = int(min(widths, default=1))
        counts = np.arange(full)
        for axis in {*writers, *readers}:
            if copies[axis]:
                # Alone on an axis, a group makes up for the pinned channels beside it.
                alone = axis in writers and np.count_nonzero(self.copies[axis]) == 1
                pinned = (self.sizes[axis] - copies[axis] * full) * alone
                left = (copies[axis] * counts + pinned).tolist()
                counts = counts[[width % step(narrowest, width) == 0 for width in left]]
        spaced = np.linspace(0, len(counts) - 1, min(len(counts), _MOST_WIDTHS)).astype(int)
        return np.unique([*counts[:2], *counts[spaced], full])

    def _term_cost(
        self, index: int, group: int | None = None, change: np.ndarray | int = 0
    ) -> np.ndarray:
        axes = self.term_axes[index]
        sizes = (
            self.sizes[a] + (0 if group is None else self.copies[a, group] * change) for a in axes
        )
        return self.terms[index].at(*sizes)

    def _all_moves(self) -> Iterable[tuple[int, _Moves]]:
        gone = {group for removal in self.removed for group in self.interior[removal]}
        for group in (group for group in range(len(self.counts)) if group not in gone):
            if group not in self._moves:
                self._moves[group] = self.moves_of(group)
            yield group, self._moves[group]

    def moves_of(self, group: int) -> _Moves:
        counts, present = self.options[group], self.counts[group]
        for axis in np.flatnonzero(self.copies[:, group]):
            size = self.sizes[axis] + self.copies[axis, group] * (counts - present)
            counts = counts[(size >= self.least.get(int(axis), 0)) | (counts >= present)]
        saved = np.zeros(len(counts))
        for index in filter(self.alive.__getitem__, self.terms_of[group]):
            saved += self.now[index] - self._term_cost(index, group, counts - present)
        return _Moves(
            counts, self.kept_worth[group][present] - self.kept_worth[group][counts], saved
        )

    def keep(self, group: int, count: int) -> None:
        self.sizes += self.copies[:, group] * (count - self.counts[group])
        self.counts[group] = count
        affected = self.copies[self.copies[:, group] > 0].sum(0) > 0
        for index in self.terms_of[group]:
            self.now[index] = self._term_cost(index)
            affected |= self.touches[index]
        self._moves = {g: moves for g, moves in self._moves.items() if not affected[g]}

    def _remove(self, removal: RemoveBranch) -> None:
        del self.branches[removal]
        self.removed.append(removal)
        self.alive &= ~self.owned[removal]
        for group in self.interior[removal]:
            self.keep(group, 0)
        self._moves.clear()
