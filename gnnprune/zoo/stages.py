"""A run of residual blocks at one width."""

from collections.abc import Callable

from torch import nn


def stage(
    block: Callable[[int, int, int], nn.Module],
    in_channels: int,
    out_channels: int,
    stride: int,
    blocks: int,
) -> nn.Sequential:
    """Only the first block changes the width and the resolution."""
    rest = [block(out_channels, out_channels, 1) for _ in range(blocks - 1)]
    return nn.Sequential(block(in_channels, out_channels, stride), *rest)
