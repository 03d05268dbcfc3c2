"""Ridge regression, with its strength chosen on held-out rows."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

# In units of the Gram matrix's mean eigenvalue.
_STRENGTHS = (1e-4, 1e-3, 1e-2, 1e-1, 1.0)
_CHUNK = 4096
_RELAXATIONS = 5
_MOMENTUM = 0.6


@dataclass(frozen=True)
class RidgeFit:
    weights: Tensor
    bias: Tensor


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
        tables = (table[rows, columns] for table in (self.exact, self.low, self.high))
        return Targets(*tables, importance=self.importance[columns])  # type: ignore[misc]

    def nearest(self, predicted: Tensor) -> Tensor:
        return predicted.clamp(self.low, self.high)

    def error(self, predicted: Tensor) -> float:
        return float(((predicted - self.nearest(predicted)) * self.importance).square().sum())


def fit_ridge(
    x: Tensor, targets: Targets, held_out: Tensor, *, variance: float, with_bias: bool
) -> RidgeFit | None:
    """Minimise the squared distance of x W + b from the targets + strength |W|^2, for x (n, d).

    Each strength is fitted without the `held_out` rows (a mask) and judged on them. Returns None
    if W = 0, b = 0 does as well there. `variance` is that of a healthy column of x. Strengths are
    measured against it, so columns that are all but constant cannot win huge weights.
    """
    if held_out.all() or not held_out.any():
        return None
    x_test, test = x[held_out], targets.take(held_out)
    x, train = x[~held_out], targets.take(~held_out)
    ridge = _Ridge(x, variance, with_bias)

    def error_of(fit: RidgeFit) -> float:
        return test.error(x_test @ fit.weights + fit.bias)

    # From strong to weak, the error falls until the fit starts to follow noise.
    best, solve = None, None
    for strength in reversed(_STRENGTHS):
        solver = ridge.solver(strength)
        fit = solver(train.exact)
        if best and not error_of(fit) <= error_of(best):
            break
        best, solve = fit, solver
    assert best and solve

    if not torch.equal(train.low, train.high):
        # Move each target to the nearest right value and solve again, which lowers the distance.
        fit, before = best, train.exact
        for _ in range(_RELAXATIONS):
            moved = train.nearest(ridge.predict(fit))
            fit, before = solve(moved + _MOMENTUM * (moved - before)), moved
            best = min(best, fit, key=error_of)
    return best if error_of(best) < test.error(torch.zeros_like(test.exact)) else None


class _Ridge:
    """Rows x (n, d), which it centres in place, and their Gram matrix."""

    def __init__(self, x: Tensor, variance: float, with_bias: bool) -> None:
        self.with_bias, self.mean = with_bias, x.mean(0) * with_bias
        self.x = x.sub_(self.mean)
        # With fewer rows than columns, the dual form needs the smaller matrix.
        self.dual = len(x) < x.shape[1]
        rows = x.T if self.dual else x
        self.gram = x.new_zeros((rows.shape[1],) * 2, dtype=torch.float64)
        for chunk in rows.split(_CHUNK):
            self.gram += chunk.T @ chunk
        self.unit = self.gram.diagonal().mean().clamp_min(variance * max(x.shape) + 1e-30)
        self._latest: tuple[Tensor, Tensor] | None = None

    def predict(self, fit: RidgeFit) -> Tensor:
        return torch.addmm(fit.bias + self.mean @ fit.weights, self.x, fit.weights)

    def solver(self, strength: float) -> Callable[[Tensor], RidgeFit]:
        """Factorises once, for any number of targets (n, k)."""
        matrix = self.gram.clone()
        matrix.diagonal().add_(strength * self.unit)
        factor = torch.linalg.cholesky_ex(matrix).L

        def solve(y: Tensor) -> RidgeFit:
            y_mean = y.mean(0) * self.with_bias
            solution = torch.cholesky_solve(self._moment(y, y_mean), factor).float()
            weights = self.x.T @ solution if self.dual else solution
            return RidgeFit(weights, y_mean - self.mean @ weights)

        return solve

    def _moment(self, y: Tensor, y_mean: Tensor) -> Tensor:
        """The right-hand side. Every strength asks for the same one."""
        if self._latest is None or self._latest[0] is not y:
            self._latest = y, (y - y_mean if self.dual else self.x.T @ (y - y_mean)).double()
        return self._latest[1]
