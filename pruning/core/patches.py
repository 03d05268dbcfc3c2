"""A layer as a matrix product: the rows of inputs behind chosen outputs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from graphs.ir.kinds import TRANSPOSED_CONVOLUTIONS
from graphs.ir.program import Op
from mlbase.products import masked_columns

_MOST_ROWS = 32_768
_MOST_MATRIX_ELEMENTS = 2**26


def most_rows(columns: int) -> int:
    """How many rows of this width a regression takes, which bounds its time and memory."""
    return min(_MOST_ROWS, _MOST_MATRIX_ELEMENTS // columns)


def input_rows(
    op: Op, x: Tensor, kernel: Sequence[int], places: tuple[Tensor, ...], channels: Tensor
) -> Tensor:
    """(n, C, prod(kernel)): what a convolution or linear layer multiplies at n output places.

    `places` indexes every axis of the output but its channels. `channels` masks the input's.
    """
    if not kernel:
        return masked_columns(x[places], channels)[..., None]
    rank = len(kernel)
    stride, dilation = (op.per_axis(name, rank) for name in ("stride", "dilation"))
    spans = [step * (size - 1) + 1 for step, size in zip(dilation, kernel, strict=True)]
    padding = op.argument("padding")
    if padding == "same":
        sides = [((span - 1) // 2, span // 2) for span in spans]
    elif padding == "valid":
        sides = [(0, 0)] * rank
    else:
        sides = [(size, size) for size in op.per_axis("padding", rank)]
    transposed = op.kind in TRANSPOSED_CONVOLUTIONS
    if transposed:
        # It equals a plain convolution, with the kernel reversed, over inputs spread by the stride.
        extra = zip(spans, sides, op.per_axis("output_padding", rank), strict=True)
        sides = [(span - 1 - side, span - 1 - side + more) for span, (side, _), more in extra]
        x, stride = _spread(x, stride), (1,) * rank
    # With the channels last, each tap of a window is one run of memory.
    x = masked_columns(x.movedim(-rank - 1, -1), channels)
    windows = F.pad(x, [0, 0, *(amount for side in reversed(sides) for amount in side)])
    for axis in range(rank):
        windows = windows.unfold(x.ndim - rank - 1 + axis, spans[axis], stride[axis])
        windows = windows[..., :: dilation[axis]]
    rows = windows[places].flatten(2)
    return rows.flip(2) if transposed else rows


def random_places(shape: Sequence[int], count: int, allowed: Tensor | None) -> tuple[Tensor, ...]:
    """At most `count` distinct indices, in random order, where `allowed` is true."""
    if not (order := torch.randperm(torch.Size(shape).numel())).numel():
        return (order,) * len(shape)
    if allowed is not None:
        order = order[allowed.cpu().flatten()[order]]
    return torch.unravel_index(order[:count], tuple(shape))


def _spread(x: Tensor, stride: Sequence[int]) -> Tensor:
    sizes = [
        (size - 1) * step + 1 for size, step in zip(x.shape[-len(stride) :], stride, strict=True)
    ]
    spread = x.new_zeros(*x.shape[: -len(stride)], *sizes)
    index: Any = (..., *(slice(None, None, step) for step in stride))
    spread[index] = x
    return spread
