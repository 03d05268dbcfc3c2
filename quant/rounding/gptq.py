"""Integer weights that keep a layer's outputs, and not merely its weights, close.

With H the inputs' Gram matrix, this minimises (s q - w)^T H (s q - w) over each channel's codes q
and scale s. Columns are rounded in turn, and each one's error is passed on to those that are left
(Frantar et al., GPTQ, 2022). Coordinate descent then revisits every code.
"""

import torch
from torch import Tensor

from mlbase.devices import in_float64
from quant.network.grids import SMALLEST_SCALE, best_scales, block_scales, code_range, per_column

_BLOCK = 96
# Passing errors on widens the weights' spread, so the best scale is not that of plain rounding.
_SCALE_FACTORS = (0.9, 1.0, 1.12, 1.25)


def fit_codes(
    weights: Tensor, gram: Tensor, bits: int, *, thorough: bool = True
) -> tuple[Tensor, Tensor]:
    """Codes (g, k, d) and scales (g, k, 1) for weights (g, k, d) and Gram matrices (g, d, d)."""
    importance = gram.diagonal(dim1=1, dim2=2)
    order = importance.mean(0).argsort(descending=True)
    factors = _SCALE_FACTORS if thorough and bits < 6 else (1.0,)
    scales = best_scales(weights, bits, importance[:, None])
    scales = torch.cat([scales * factor for factor in factors], 1)
    weights, gram = weights[..., order].repeat(1, len(factors), 1), gram[:, order][..., order]

    codes = _round_in_turn(weights, scales, gram, bits)
    for _ in range(2 if len(factors) > 1 else 0):
        codes = _descend(codes, weights / scales, gram, bits)
        projected = codes @ gram
        energy = (projected * codes).sum(2, keepdim=True)
        refined = (projected * weights).sum(2, keepdim=True) / energy.clamp_min(1e-30)
        scales = torch.where((energy > 0) & (refined > SMALLEST_SCALE), refined, scales)

    if len(factors) > 1:
        misfit = codes * scales - weights
        errors = ((misfit @ gram) * misfit).sum(2, keepdim=True).unflatten(1, (len(factors), -1))
        best = errors.argmin(1, keepdim=True)
        codes, scales = (
            x.unflatten(1, (len(factors), -1)).take_along_dim(best, 1)[:, 0]
            for x in (codes, scales)
        )
    return codes.mT[:, order.argsort()].mT, scales


def fit_block_codes(weights: Tensor, gram: Tensor, bits: int, block: int) -> tuple[Tensor, Tensor]:
    """Like `fit_codes`, with scales (g, k, blocks). They are chosen first, and then stay."""
    importance = gram.diagonal(dim1=1, dim2=2)
    order = importance.mean(0).argsort(descending=True)
    scales = block_scales(weights, bits, block, importance[:, None])
    steps = per_column(scales, len(order)).expand_as(weights)[..., order]
    codes = _round_in_turn(weights[..., order], steps, gram[:, order][..., order], bits)
    return codes[..., order.argsort()], scales


def _round_in_turn(weights: Tensor, steps: Tensor, gram: Tensor, bits: int) -> Tensor:
    """The codes of weights (g, k, d), whose `steps` broadcast against them.

    With H = U D U^T, and ones on U's diagonal, column j is rounded after it has taken the sum of
    (w_i - s q_i) U_ij over the columns i before it. That needs no inverse of H.
    """
    upper = torch.linalg.cholesky(in_float64(gram).flip(1, 2)).flip(1, 2)
    shares = (upper / upper.diagonal(dim1=1, dim2=2)[:, None]).float().to(gram.device)
    exact = weights.mT.contiguous()
    codes, steps, limits = exact.clone(), steps.mT.contiguous().expand_as(exact), code_range(bits)
    for start in range(0, exact.shape[1], _BLOCK):
        stop = min(start + _BLOCK, exact.shape[1])
        errors = exact[:, start:stop].clone()
        for i in range(start, stop):
            column, step = codes[:, i : i + 1], steps[:, i : i + 1]
            column += shares[:, None, start:i, i] @ errors[:, : i - start]
            column.div_(step).round_().clamp_(*limits)
            errors[:, i - start, None].addcmul_(column, step, value=-1)
        codes[:, stop:] += shares[:, start:stop, stop:].mT @ errors
    return codes.mT


def _descend(codes: Tensor, ideal: Tensor, gram: Tensor, bits: int) -> Tensor:
    """One sweep that moves each code to its best value, given all the others."""
    pull = gram / gram.diagonal(dim1=1, dim2=2)[..., None]
    columns, limits = codes.mT.contiguous(), code_range(bits)
    for start in range(0, columns.shape[1], _BLOCK):
        stop = start + _BLOCK
        steps = pull[:, start:stop] @ (ideal.mT - columns)
        for i in range(steps.shape[1]):
            column = columns[:, start + i]
            change = (column + steps[:, i]).round_().clamp_(*limits).sub_(column)
            column.add_(change)
            steps.baddbmm_(pull[:, start:stop, start + i, None], change[:, None], alpha=-1)
    return columns.mT
