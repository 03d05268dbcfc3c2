"""Integer codes, and exact counts over the products inside a layer."""

import torch
from torch import Tensor

from graphs.ir.layers import weight_layout
from graphs.ir.program import Op, Program
from mlbase.devices import in_float64


def set_bits(codes: Tensor) -> Tensor:
    """The ones in each code's magnitude: the additions that shift-and-add hardware spends on it."""
    magnitudes = codes.long().abs()
    places = range(int(magnitudes.max()).bit_length() if codes.numel() else 0)
    return sum(((magnitudes >> place) & 1 for place in places), torch.zeros_like(magnitudes))


def integer_codes(values: Tensor, bits: int) -> Tensor:
    """round(x / step), where the largest magnitude takes the code 2^(bits - 1) - 1."""
    finite = values.nan_to_num(0, 0, 0)
    largest = finite.abs().max() if finite.numel() else 0
    return (finite / (largest or 1) * (2 ** (bits - 1) - 1)).round().long()


def summed_products(op: Op, program: Program, x: Tensor, weight: Tensor) -> float:
    """The sum of x w over every product that a convolution or linear layer forms.

    That is the sum of its outputs without a bias. It is linear in x, so samples are added first.
    """
    layout = weight_layout(op, program)
    assert layout
    x = x.sum(0, keepdim=True) if x.ndim > -layout.channel_axis else x
    outputs = op.target(in_float64(x), in_float64(weight), None, *op.args[3:], **op.kwargs)
    return float(outputs.sum())
