"""Ridge regression, with its strength chosen on held-out rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from mlbase.least_squares import NormalEquations

# In units of the Gram matrix's mean eigenvalue.
_STRENGTHS = (1e-4, 1e-3, 1e-2, 1e-1, 1.0)
_RELAXATIONS = 5
_MOMENTUM = 0.6


@dataclass(frozen=True)
class RidgeFit:
    weights: Tensor
    bias: Tensor

    def predict(self, x: Tensor) -> Tensor:
        return torch.addmm(self.bias, x, self.weights)


@dataclass(frozen=True)
class Targets:
    """A prediction (n, k) is right anywhere from `low` to `high`. `exact` lies between them.

    Behind a ReLU, any negative value is as good as the original's. `importance` is (k,).
    """

    exact: Tensor
    low: Tensor
    high: Tensor
    importance: Tensor

    def take(self, rows: Tensor | slice = slice(None), columns: slice = slice(None)) -> "Targets":
        exact = self.exact[rows, columns]
        ends = (
            (self.low[rows, columns], self.high[rows, columns]) if self.has_slack else [exact] * 2
        )
        return Targets(exact, ends[0], ends[1], self.importance[columns])

    def nearest(self, predicted: Tensor) -> Tensor:
        return predicted.clamp(self.low, self.high)

    def error(self, predicted: Tensor) -> float:
        return float(((predicted - self.nearest(predicted)) * self.importance).square().sum())

    @property
    def has_slack(self) -> bool:
        return self.low is not self.high


class RidgeRegression:
    """Minimises the squared distance of x W + b from the targets + strength |W|^2, for x (n, d).

    Each strength is fitted without the held-out rows, and judged on them. Only those, and rows
    whose targets have slack if it `relaxes` them, stay in memory.
    """

    def __init__(self, *, with_bias: bool, relaxes: bool = True) -> None:
        self._relaxes = relaxes
        self._equations = NormalEquations(centred=with_bias)
        self._held_out: list[tuple[Tensor, Targets]] = []
        self._with_slack: list[tuple[Tensor, Targets]] = []

    def add(self, x: Tensor, targets: Targets, held_out: Tensor) -> None:
        """`held_out` masks the rows. Either all targets that are added have slack, or none."""
        if held_out.any():
            self._held_out.append((x[held_out], targets.take(held_out)))
        if not held_out.all():
            x, fitted = x[~held_out], targets.take(~held_out)
            self._equations.add(x, fitted.exact)
            if targets.has_slack and self._relaxes:
                self._with_slack.append((x, fitted))

    def solve(self, variance: float) -> RidgeFit | None:
        """None if W = 0, b = 0 does as well on the held-out rows.

        `variance` is that of a healthy column of x. Strengths are measured against it, so columns
        that are all but constant cannot win huge weights.
        """
        equations = self._equations
        if not (self._held_out and equations.count):
            return None
        fewer, more = sorted((equations.count, self._held_out[0][0].shape[1]))
        unit = max(float(equations.squared_norm()) / fewer, variance * more + 1e-30)

        def judged(solve: Callable[[], Tensor]) -> tuple[float, RidgeFit]:
            weights, (x_mean, y_mean) = solve(), equations.means()
            fit = RidgeFit(weights, (y_mean - x_mean @ weights)[0])
            return sum(test.error(fit.predict(x)) for x, test in self._held_out), fit

        # From strong to weak, the error falls until the fit starts to follow noise.
        least, best = judged(solve := equations.solver(_STRENGTHS[-1] * unit))
        for strength in reversed(_STRENGTHS[:-1]):
            error, fit = judged(weaker := equations.solver(strength * unit))
            if not error <= least:
                break
            least, best, solve = error, fit, weaker

        # Move each target to the nearest right value and solve again, which lowers the distance.
        fit, before = best, [targets.exact for _, targets in self._with_slack]
        for _ in range(_RELAXATIONS if self._with_slack else 0):
            equations.retarget(self._relaxed(fit, before))
            error, fit = judged(solve)
            if error < least:
                least, best = error, fit
        unchanged = sum(test.error(torch.zeros_like(test.exact)) for _, test in self._held_out)
        return best if least < unchanged else None

    def _relaxed(self, fit: RidgeFit, before: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """The rows with their targets moved, and beyond by a momentum. Updates `before`."""
        for index, (x, targets) in enumerate(self._with_slack):
            moved = targets.nearest(fit.predict(x))
            yield x, moved.lerp(before[index], -_MOMENTUM)
            before[index] = moved
