"""A layer as a matrix product: the rows of inputs behind chosen outputs."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from graphs import Op


def input_rows(op: Op, x: Tensor, kernel: Sequence[int], places: tuple[Tensor, ...]) -> Tensor:
    """(n, C, prod(kernel)): what a convolution or linear layer multiplies at n output places.

    `places` indexes every axis of the output but its channels.
    """
    if not kernel:
        return x[places][..., None]
    rank = len(kernel)
    stride, dilation = (_per_axis(op.argument(name), rank) for name in ("stride", "dilation"))
    spans = [step * (size - 1) + 1 for step, size in zip(dilation, kernel, strict=True)]
    padding = op.argument("padding")
    if padding == "same":
        sides = [((span - 1) // 2, span // 2) for span in spans]
    else:
        sides = [(size, size) for size in _per_axis([0] if padding == "valid" else padding, rank)]
    windows = F.pad(x, [amount for side in reversed(sides) for amount in side])
    channel_axis = x.ndim - rank - 1
    for axis in range(rank):
        windows = windows.unfold(channel_axis + 1 + axis, spans[axis], stride[axis])
        windows = windows[..., :: dilation[axis]]
    return windows.movedim(channel_axis, x.ndim - 1)[places].flatten(2)


def random_places(shape: Sequence[int], count: int) -> tuple[Tensor, ...]:
    """At most `count` distinct indices into a tensor of this shape."""
    total = torch.Size(shape).numel()
    return torch.unravel_index(torch.randperm(total)[:count].sort().values, tuple(shape))


def _per_axis(values: Sequence[int], rank: int) -> list[int]:
    return list(values) * (rank // len(values))
