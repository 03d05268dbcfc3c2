"""Ridge regression, with its strength chosen on held-out rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

# In units of the Gram matrix's mean eigenvalue.
_STRENGTHS = (1e-4, 1e-3, 1e-2, 1e-1, 1.0)
_CHUNK = 4096


@dataclass(frozen=True)
class RidgeFit:
    weights: Tensor
    bias: Tensor


def fit_ridge(
    x: Tensor, y: Tensor, held_out: Tensor, importance: Tensor, *, variance: float, with_bias: bool
) -> RidgeFit | None:
    """Minimise |x W + b - y|^2 + strength |W|^2, for x (n, d) and y (n, k).

    Each strength is fitted without the `held_out` rows (a mask) and judged on them, with the
    columns of y weighted by `importance` (k,). Returns None if W = 0, b = 0 does as well there.
    `variance` is that of a healthy column of x. Strengths are measured against it, so columns that
    are all but constant cannot win huge weights.
    """
    if held_out.all() or not held_out.any():
        return None
    x_test, y_test = x[held_out], y[held_out]
    x, y = x[~held_out], y[~held_out]
    x_mean, y_mean = x.mean(0) * with_bias, y.mean(0) * with_bias
    x, y = x - x_mean, y - y_mean

    # With fewer rows than columns, the dual form needs the smaller matrix.
    dual = len(x) < x.shape[1]
    gram, moment = (_product(x.T, x.T), y.double()) if dual else (_product(x, x), _product(x, y))
    eigenvalue = gram.diagonal().mean().clamp_min(variance * max(x.shape) + 1e-30)
    unit = eigenvalue * torch.eye(len(gram), device=x.device)

    best, least = None, float((y_test * importance).square().sum())
    for strength in _STRENGTHS:
        solution = torch.linalg.solve(gram + strength * unit, moment).float()
        weights = x.T @ solution if dual else solution
        bias = y_mean - x_mean @ weights
        error = float(((x_test @ weights + bias - y_test) * importance).square().sum())
        if error < least:
            best, least = RidgeFit(weights, bias), error
    return best


def _product(left: Tensor, right: Tensor) -> Tensor:
    """left^T right, accumulated in float64 over chunks of rows."""
    total = left.new_zeros(left.shape[1], right.shape[1], dtype=torch.float64)
    for a, b in zip(left.split(_CHUNK), right.split(_CHUNK), strict=True):
        total += a.T @ b
    return total
