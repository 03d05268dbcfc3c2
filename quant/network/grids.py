"""Uniform quantization of tensors."""

import math

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.nn import functional as F

ACTIVATION_BITS = 8
ACCUMULATOR_BITS = 32
SMALLEST_SCALE = 1e-8
SMALLEST_BLOCK = 16
_CLIPPING_CANDIDATES = 16


def code_range(bits: int) -> tuple[int, int]:
    return -(2 ** (bits - 1)), 2 ** (bits - 1) - 1


def best_scales(rows: Tensor, bits: int, importance: Tensor | float = 1.0) -> Tensor:
    """For rows (..., d), the scales (..., 1) that clip for the least weighted squared error."""
    low, high = code_range(bits)
    unclipped = (rows.abs().amax(-1, keepdim=True) / high).clamp_min(SMALLEST_SCALE)
    scales = torch.stack(
        [unclipped * part for part in torch.linspace(1, 0.2, _CLIPPING_CANDIDATES)]
    )
    errors = []
    for scale in scales:
        rounded = (rows / scale).round_().clamp_(low, high).mul_(scale)
        errors.append(rounded.sub_(rows).square_().mul_(importance).sum(-1, True))
    return scales.gather(0, torch.stack(errors).argmin(0, keepdim=True))[0]


def in_blocks(rows: Tensor, block: int) -> Tensor:
    """(..., d) as (..., ceil(d / block), block), with zeros at the end."""
    return F.pad(rows, (0, -rows.shape[-1] % block)).unflatten(-1, (-1, block))


def block_size(columns: int, blocks: int) -> int:
    """The power of two that splits a row into this many blocks."""
    return max(SMALLEST_BLOCK, 1 << (math.ceil(columns / blocks) - 1).bit_length())


def per_column(scales: Tensor, columns: int) -> Tensor:
    """From the scales (..., blocks) of rows to the step of each weight. One scale broadcasts."""
    if scales.shape[-1] == 1:
        return scales
    return scales.repeat_interleave(block_size(columns, scales.shape[-1]), -1)[..., :columns]


def block_scales(rows: Tensor, bits: int, block: int, importance: Tensor | None = None) -> Tensor:
    """`best_scales` (..., blocks) for each block of rows (..., d)."""
    weights = 1.0 if importance is None else in_blocks(importance, block)
    return best_scales(in_blocks(rows, block), bits, weights)[..., 0]


def quantize_weight(
    weight: Tensor, bits: int, axis: int, per_channel: bool = True, block: int | None = None
) -> tuple[Tensor, Tensor]:
    """Signed codes (int8, the weight's shape), and for the k indices of `axis` their scales: (k,),
    or (k, blocks) with a `block` size.

    weight ~ codes * scale, with each weight at its nearest code.
    """
    rows = weight.movedim(axis, 0).flatten(1)
    if block:
        scale = block_scales(rows, bits, block)
    else:
        scale = best_scales(rows if per_channel else rows.reshape(1, -1), bits).expand(len(rows), 1)
    codes = (rows / per_column(scale, rows.shape[1])).round().clamp(*code_range(bits))
    codes = codes.reshape(weight.movedim(axis, 0).shape).movedim(0, axis)
    return codes.to(torch.int8).contiguous(), scale if block else scale.flatten().clone()


def _is_being_exported(tensor: Tensor) -> bool:
    """torch's flag alone would also be true while another thread exports."""
    return torch.onnx.is_in_onnx_export() and is_fake(tensor)


def dequantize(codes: Tensor, scale: Tensor, axis: int) -> Tensor:
    if scale.ndim == 2:
        return codes * per_column(scale, codes.shape[1 - axis]).movedim(0, axis)
    if _is_being_exported(scale):
        operands = (codes, scale, torch.zeros(scale.shape, dtype=torch.int8))
        return torch.onnx.ops.symbolic(
            "DequantizeLinear", operands, {"axis": axis}, dtype=scale.dtype, shape=codes.shape
        )
    return codes.to(scale.dtype, copy=True).mul_(scale.view(-1, *[1] * (codes.ndim - 1 - axis)))


def round_bias(bias: Tensor, bits: int, accumulator_step: Tensor | None) -> Tensor:
    """Below 32 bits a bias gets a scale of its own. It then moves to the accumulator's grid, the
    input's scale times the weights', as an integer runtime would move it."""
    if bits < ACCUMULATOR_BITS:
        step = (bias.abs().max() / code_range(bits)[1]).clamp_min(SMALLEST_SCALE)
        bias = (bias / step).round() * step
    if accumulator_step is None:
        return bias
    return (bias / accumulator_step).round() * accumulator_step


def activation_grid(
    low: Tensor, high: Tensor, bits: int, symmetric: bool = False
) -> tuple[Tensor, Tensor]:
    """The scale and the zero point of a grid that covers [low, high] and holds 0. The zero point
    has the codes' type: uint8, or if `symmetric` int8, and then it is 0."""
    low, high = low.clamp_max(0), high.clamp_min(0)
    if symmetric:
        scale = (high.maximum(-low) / code_range(bits)[1]).clamp_min(SMALLEST_SCALE)
        return scale, torch.zeros_like(scale, dtype=torch.int8)
    scale = ((high - low) / (2**bits - 1)).clamp_min(SMALLEST_SCALE)
    return scale, (-low / scale).round().to(torch.uint8)


def quantize(x: Tensor, scale: Tensor, zero_point: Tensor, bits: int = ACTIVATION_BITS) -> Tensor:
    """Move activations to the nearest grid point, as QuantizeLinear then DequantizeLinear do.

    The gradient passes straight through, within the grid's range.
    """
    bottom, top = code_range(bits) if zero_point.dtype == torch.int8 else (0, 2**bits - 1)
    if _is_being_exported(x):
        symbolic, dtype = torch.onnx.ops.symbolic, zero_point.dtype
        if bits < ACTIVATION_BITS:
            highest = (top - zero_point.to(x.dtype)) * scale
            x = (x.clamp_min(bottom * scale) if bottom else x).clamp_max(highest)
        codes = symbolic("QuantizeLinear", (x, scale, zero_point), dtype=dtype, shape=x.shape)
        return symbolic(
            "DequantizeLinear", (codes, scale, zero_point), dtype=x.dtype, shape=x.shape
        )
    low, high = bottom - float(zero_point), top - float(zero_point)
    if not x.requires_grad:
        return (x / scale).round_().clamp_(low, high).mul_(scale)
    clipped = F.hardtanh(x, low * float(scale), high * float(scale))
    return clipped + ((clipped.detach() / scale).round_().mul_(scale) - clipped.detach())


def quantize_whole_batch(x: Tensor) -> Tensor:
    """On the 8-bit grid that covers this very tensor, as DynamicQuantizeLinear does."""
    if not is_fake(x) and not x.numel():
        return x
    return quantize(x, *activation_grid(x.detach().amin(), x.detach().amax(), ACTIVATION_BITS))


def row_steps(x: Tensor) -> Tensor:
    """For rows (..., d), the steps (..., 1) of the symmetric 8-bit grids that just cover them."""
    return (x.abs().amax(-1, True) / code_range(ACTIVATION_BITS)[1]).clamp_min(1e-30)


def quantize_rows(x: Tensor) -> Tensor:
    """Each row (..., d) on its own grid. The gradient passes straight through."""
    steps = row_steps(x.detach())
    return (x.detach() / steps).round() * steps + (x - x.detach())


def quantize_blocks(x: Tensor, block: int) -> Tensor:
    """Each block of each row (..., d) on its own grid, as MatMulNBits does."""
    return quantize_rows(in_blocks(x, block)).flatten(-2)[..., : x.shape[-1]]
