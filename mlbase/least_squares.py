"""The sums behind a least-squares fit, gathered as rows stream by. Refit and rounding share it."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from mlbase.devices import in_float64
from mlbase.products import gram

# Rows are multiplied in fp32 in runs of about this many, and the products added in fp64.
_ROWS_AT_ONCE = 4096

Rows = tuple[Tensor, Tensor]
"""Inputs x (..., n, d) and targets y (..., n, k). Leading axes hold separate problems."""


class NormalEquations:
    """For the W that minimises |X W - Y|^2 + damping |W|^2. If `centred`, X and Y are taken less
    their means, which is the fit with a bias.

    Rows wait until there are more of them than columns, and then go into X^T X and X^T Y. So
    memory does not grow with the data, and a very wide layer with few rows never needs X^T X.
    """

    def __init__(self, *, centred: bool) -> None:
        self.centred, self.count = centred, 0
        self._waiting: list[Rows] = []
        self._sums: dict[str, Tensor] = {}
        self._device = torch.device("cpu")

    def add(self, x: Tensor, y: Tensor) -> None:
        self.count, self._device = self.count + x.shape[-2], x.device
        self._waiting.append((x, y))
        waiting = sum(rows.shape[-2] for rows, _ in self._waiting)
        if waiting >= _ROWS_AT_ONCE and not self._is_wide:
            self._absorb()

    def means(self) -> Rows:
        """Of x (..., 1, d) and of y (..., 1, k). Zeros, unless centred."""
        if self._is_wide:
            sums = [sum(rows[side].sum(-2, True) for rows in self._waiting) for side in (0, 1)]
        else:
            self._absorb()
            sums = [self._sums["x"], self._sums["y"]]
        x, y = (self._given(torch.as_tensor(s / self.count * self.centred)) for s in sums)
        return x, y

    def gram(self) -> Tensor:
        """X^T X, of shape (..., d, d), in fp64, and on a device that has that type."""
        return self._product("x")

    def mean_gram(self) -> Tensor:
        """X^T X / n, in fp32 on the rows' device."""
        return self._given(self.gram() / self.count)

    def squared_norm(self) -> Tensor:
        """The trace of X^T X, of shape (...)."""
        if not self._is_wide:
            return self.gram().diagonal(dim1=-2, dim2=-1).sum(-1)
        mean = self.means()[0]
        return torch.stack([(x - mean).square().sum((-2, -1)) for x, _ in self._waiting]).sum(0)

    def retarget(self, rows: Iterable[Rows]) -> None:
        """Take other targets for the same inputs, in the same order. A solver follows them."""
        if self._is_wide:
            self._waiting = list(rows)
            return
        self._absorb()
        # About the targets' mean, fp32 products lose nothing to a large mean of the inputs.
        mean = self._given(self._sums["y"] / self.count)
        self._sums["y"].zero_()
        self._sums["xy"] = self._sums["x"].mT @ in_float64(mean)
        for x, y in rows:
            self._accumulate(y=in_float64(y.sum(-2, True)), xy=in_float64(x.mT @ (y - mean)))

    def solver(self, damping: Tensor | float) -> Callable[[], Tensor]:
        """Factorises once. Each call then gives W (..., d, k) for the present targets."""
        x = self._joined(0).sub_(self.means()[0]) if self._is_wide else None
        matrix = self.gram() if x is None else in_float64(x @ x.mT)
        damping = damping.to(matrix.device) if isinstance(damping, Tensor) else damping
        matrix.diagonal(dim1=-2, dim2=-1).add_(damping)
        factor = torch.linalg.cholesky_ex(matrix).L

        def solve() -> Tensor:
            if x is None:
                return self._given(torch.cholesky_solve(self._product("y"), factor))
            # The dual form, W = X^T (X X^T + damping)^-1 Y, has the smaller matrix.
            y = in_float64(self._joined(1).sub_(self.means()[1]))
            return x.mT @ self._given(torch.cholesky_solve(y, factor))

        return solve

    @property
    def _is_wide(self) -> bool:
        return not self._sums and self.count < self._waiting[0][0].shape[-1]

    def _given(self, result: Tensor) -> Tensor:
        return result.float().to(self._device)

    def _joined(self, side: int) -> Tensor:
        return torch.cat([rows[side] for rows in self._waiting], -2)

    def _product(self, name: str) -> Tensor:
        self._absorb()
        of_means = (self._sums["x"].mT * (-self.centred / self.count)) @ self._sums[name]
        return of_means.add_(self._sums[f"x{name}"])

    def _absorb(self) -> None:
        if not self._waiting:
            return
        x, y = self._joined(0), self._joined(1)
        self._waiting = []
        # About their mean, fp32 products keep a small variance that lies beside a large mean.
        x.sub_(mean := x.mean(-2, keepdim=True))
        total = x.shape[-2] * in_float64(mean)
        self._accumulate(x=total, xx=(total.mT @ in_float64(mean)).add_(gram(x).to(total.device)))
        total = in_float64(y.sum(-2, keepdim=True))
        self._accumulate(
            y=total, xy=(in_float64(mean).mT @ total).add_((x.mT @ y).to(total.device))
        )

    def _accumulate(self, **terms: Tensor) -> None:
        for name, term in terms.items():
            self._sums[name] = self._sums[name].add_(term) if name in self._sums else term


def damping(variances: Tensor, mean: Tensor, count: int) -> Tensor:
    """(..., 1): what to add to the `variances` (..., d) of `count` rows before a solve.

    With few rows for their width, the columns would seem to predict each other. The `mean`
    (..., d) keeps columns that are constant from being fitted to their rounding errors.
    """
    typical = (variances + 1e-4 * mean.square()).mean(-1, keepdim=True)
    return (0.003 + 0.3 * (variances.shape[-1] / max(1, count)) ** 2) * typical + 1e-20
