"""Choosing how much width, how many heads and which layers a portable cut takes."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product

import numpy as np
from torch import Tensor

from gnnprune.portable.dimensions import SharedWidth
from mlbase.progress import track
from pruning.core.budget import Budget
from pruning.core.edits import Edit, priced
from pruning.methods.channels.analysis import Analysis
from pruning.methods.channels.layers import RemoveLayer
from pruning.recovery.trials import Trials
from pruning.search.choice import Choice

_CURVE_POINTS = 4
_MOST_COMBINATIONS = 64
_FINALISTS = 3

Steps = tuple[int, ...]
"""How far down each ladder a cut goes. 0 cuts nothing."""


@dataclass(frozen=True, eq=False)
class Ladder:
    """Ever deeper cuts of one kind. `take` gives the sets and the layers that go at a step."""

    steps: int
    take: Callable[[int], tuple[Sequence[Tensor], Sequence[RemoveLayer]]]

    @classmethod
    def of_width(cls, width: SharedWidth, counts: Sequence[int], scores: Tensor) -> "Ladder":
        ranked = [x[scores[x].argsort(descending=True, stable=True)] for x in width.families]
        return cls(len(counts), lambda step: ([sets[counts[step] :] for sets in ranked], []))

    @classmethod
    def of_layers(cls, order: Sequence[RemoveLayer]) -> "Ladder":
        return cls(len(order) + 1, lambda step: ([], order[:step]))


class Mixtures:
    """Losses without refit shortlist a cut of each mixture of kinds. Refit repairs some kinds far
    better than others, so the shortlist is judged after it."""

    def __init__(
        self, analysis: Analysis, trials: Trials, ladders: Sequence[Ladder], budget: Budget
    ) -> None:
        self.analysis, self.trials = analysis, trials
        # The finest ladder comes last, and takes up what the others leave of the budget.
        self.ladders = sorted(ladders, key=lambda ladder: ladder.steps)
        self.counted = analysis.cost(budget.kind)
        self.limit = budget.limit(self.counted.total)
        self.cost = cache(lambda steps: priced(self.counted, self._edits(steps)).total)

    @property
    def least(self) -> int:
        return self.cost(tuple(ladder.steps - 1 for ladder in self.ladders))

    def best(self) -> Choice:
        """The budget must be within reach."""
        by_kind: dict[tuple[bool, ...], Steps] = {}
        candidates = self._candidates()
        for steps in sorted(candidates, key=self._predicted) if candidates[1:] else candidates:
            by_kind.setdefault(tuple(map(bool, steps)), steps)
        finalists = list(by_kind.values())[:_FINALISTS]
        if len(finalists) == 1:
            return self._choice(finalists[0])
        losses = [
            self.trials.distance(self._edits(steps))
            for steps in track(finalists, "trying portable cuts")
        ]
        return self._choice(finalists[int(np.nan_to_num(losses, nan=math.inf).argmin())])

    def _choice(self, steps: Steps) -> Choice:
        kept, branches = self.counted.kept.clone(), []
        for ladder, step in zip(self.ladders, steps, strict=True):
            families, layers = ladder.take(step)
            for sets in (*families, *(x.interior for x in layers)):
                kept[sets] = False
            branches += [layer.branch.add for layer in layers]
        return Choice(kept, tuple(branches))

    def _edits(self, steps: Steps) -> list[Edit]:
        choice = self._choice(steps)
        return self.analysis.edits(choice.kept, choice.branches)

    def _alone(self, number: int, step: int) -> Steps:
        return tuple(step * (other == number) for other in range(len(self.ladders)))

    @cached_property
    def _enough(self) -> list[int]:
        """For each ladder, the step at which it meets the budget alone, or else its last."""

        def enough(number: int, ladder: Ladder) -> int:
            steps = range(ladder.steps - 1)
            return bisect_left(steps, True, key=lambda x: self._fits(self._alone(number, x)))

        return [enough(number, ladder) for number, ladder in enumerate(self.ladders)]

    def _fits(self, steps: Steps) -> bool:
        return self.cost(steps) <= self.limit

    def _candidates(self) -> list[Steps]:
        """Cuts that meet the budget, and of which none goes further than another in every way."""
        *coarse, fine = self._enough
        each = max(3, round(_MOST_COMBINATIONS ** (1 / max(1, len(coarse)))))
        found = []
        for steps in product(*(_spaced(last, each) for last in coarse)):
            if self._fits((*steps, fine)):
                found.append((*steps, self._filling(steps, fine)))
        return [
            steps
            for steps in found
            if not any(x != steps and all(np.less_equal(x, steps)) for x in found)
        ]

    def _filling(self, coarse: Steps, last: int) -> int:
        """The first step of the finest ladder that fits. The cost is close to linear in it."""
        most, least = self.cost((*coarse, 0)), self.cost((*coarse, last))
        step = min(max(math.ceil(last * (most - self.limit) / max(1, most - least)), 0), last)
        while not self._fits((*coarse, step)):
            step += 1
        while step and self._fits((*coarse, step - 1)):
            step -= 1
        return step

    @cached_property
    def _curves(self) -> list[tuple[list[int], np.ndarray]]:
        """For each ladder, some steps and the roots of their losses, which are nearer a line."""
        points = [_spaced(last, _CURVE_POINTS + 1) for last in self._enough]
        trials = [self._alone(n, step) for n, steps in enumerate(points) for step in steps[1:]]
        plain = replace(self.trials, layers=())
        losses = (
            plain.distance(self._edits(x)) for x in track(trials, "weighing widths and depths")
        )
        measured = ([0.0, *(next(losses) for _ in steps[1:])] for steps in points)
        return [
            (steps, np.sqrt(np.maximum.accumulate(np.nan_to_num(curve, nan=math.inf))))
            for steps, curve in zip(points, measured, strict=True)
        ]

    def _predicted(self, steps: Steps) -> float:
        roots = (np.interp(step, *curve) for step, curve in zip(steps, self._curves, strict=True))
        return sum(float(root) ** 2 for root in roots)


def _spaced(last: int, count: int) -> list[int]:
    return sorted(set(np.linspace(0, last, count).round().astype(int).tolist()))
