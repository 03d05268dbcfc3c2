"""The operators that a step adds. Each has a twin that ONNX Runtime runs as one kernel."""

import torch
from torch import Tensor
from torch.nn import functional as F

# Minus infinity would give NaN for a token that may attend to nothing.
MASKED = -1e30


def as_bias(mask: Tensor) -> Tensor:
    return torch.where(mask, 0.0, MASKED) if mask.dtype == torch.bool else mask.clamp_min(MASKED)


def padded_heads(x: Tensor, heads: int, width: int) -> Tensor:
    """(N, heads, T, width), with zeros for what a cut removed. A loader makes every layer's cache
    in the one shape that the config states."""
    missing = (0, width - x.shape[3], 0, 0, 0, heads - x.shape[1])
    return F.pad(x, missing) if any(missing) else x


def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """(N, H, S, d), from keys and values (N, H / g, T, d) that g heads of queries share."""
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = (x.repeat_interleave(group, 1) for x in (key, value))
    return F.scaled_dot_product_attention(query, key, value, bias, scale=scale)


def attend_with_past(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    scale: float,
    past: tuple[Tensor, Tensor],
    places: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Causal attention for the S new tokens at `places` (S,), and all the keys and values."""
    keys, values = torch.cat([past[0], key], 2), torch.cat([past[1], value], 2)
    causal = as_bias(torch.arange(keys.shape[2], device=keys.device) <= places[:, None])
    return (
        attend(query, keys, values, causal if bias is None else causal + bias, scale),
        keys,
        values,
    )


def rotate(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor) -> Tensor:
    """Rotary positions: channels i and i + d / 2 of x (N, H, S, d) turn by the angles that the
    tables (T, d / 2) give for the `positions` (N, S)."""
    (low, high), cos, sin = x.chunk(2, 3), cos[positions][:, None], sin[positions][:, None]
    return torch.cat([low * cos - high * sin, high * cos + low * sin], 3)


def first_halves(table: Tensor) -> Tensor:
    """(T, d / 2), from (1, 1, T, d) in which both halves are alike."""
    return table[0, 0, :, : table.shape[3] // 2]


def root_mean_square_norm(x: Tensor, epsilon: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()


def at_positions(table: Tensor, axis: int, positions: Tensor) -> Tensor:
    """Of a table that all samples share, each sample's own rows, for `positions` (N, S)."""
    if not axis:
        return table[positions]
    return table[0].movedim(axis - 1, 0)[positions].movedim(1, axis)


def grown(past: Tensor, tokens: int) -> Tensor:
    """The cache of a layer that has lost its attention. A loader still counts tokens by it."""
    return torch.cat([past, past.new_zeros(*past.shape[:2], tokens, past.shape[3])], 2)
