"""Uniform quantization of tensors."""

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

ACTIVATION_BITS = 8
ACCUMULATOR_BITS = 32
SMALLEST_SCALE = 1e-8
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
    errors = [
        (((rows / s).round().clamp(low, high) * s - rows).square() * importance).sum(
            -1, keepdim=True
        )
        for s in scales
    ]
    return scales.gather(0, torch.stack(errors).argmin(0, keepdim=True))[0]


def quantize_weight(
    weight: Tensor, bits: int, axis: int, per_channel: bool = True
) -> tuple[Tensor, Tensor]:
    """Signed codes (int8, the weight's shape) and one scale per index of `axis`.

    weight ~ codes * scale, with each weight at its nearest code.
    """
    rows = weight.movedim(axis, 0).flatten(1)
    scale = best_scales(rows if per_channel else rows.reshape(1, -1), bits).expand(len(rows), 1)
    codes = (rows / scale).round().clamp(*code_range(bits))
    codes = codes.reshape(weight.movedim(axis, 0).shape).movedim(0, axis)
    return codes.to(torch.int8).contiguous(), scale.flatten().clone()


def _is_being_exported(tensor: Tensor) -> bool:
    """torch's flag alone would also be true while another thread exports."""
    return torch.onnx.is_in_onnx_export() and is_fake(tensor)


def dequantize(codes: Tensor, scale: Tensor, axis: int) -> Tensor:
    if _is_being_exported(scale):
        operands = (codes, scale, torch.zeros(scale.shape, dtype=torch.int8))
        return torch.onnx.ops.symbolic(
            "DequantizeLinear", operands, {"axis": axis}, dtype=scale.dtype, shape=codes.shape
        )
    return codes * scale.view(-1, *[1] * (codes.ndim - 1 - axis))


def round_bias(bias: Tensor, bits: int, accumulator_step: Tensor | None) -> Tensor:
    """Below 32 bits a bias gets a scale of its own. It then moves to the accumulator's grid, the
    input's scale times the weights', as an integer runtime would move it."""
    if bits < ACCUMULATOR_BITS:
        step = (bias.abs().max() / code_range(bits)[1]).clamp_min(SMALLEST_SCALE)
        bias = (bias / step).round() * step
    if accumulator_step is None:
        return bias
    return (bias / accumulator_step).round() * accumulator_step


def activation_grid(low: Tensor, high: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The scale and the zero point (uint8) of a grid that covers [low, high] and holds 0."""
    low, high = low.clamp_max(0), high.clamp_min(0)
    scale = ((high - low) / (2**bits - 1)).clamp_min(SMALLEST_SCALE)
    return scale, (-low / scale).round().to(torch.uint8)


def quantize(x: Tensor, scale: Tensor, zero_point: Tensor, bits: int = ACTIVATION_BITS) -> Tensor:
    """Move activations to the nearest grid point, as QuantizeLinear then DequantizeLinear do.

    The gradient passes straight through, within the grid's range.
    """
    offset, top = zero_point.to(x.dtype), 2**bits - 1
    if _is_being_exported(x):
        symbolic = torch.onnx.ops.symbolic
        x = x if bits == ACTIVATION_BITS else x.clamp_max((top - offset) * scale)
        codes = symbolic("QuantizeLinear", (x, scale, zero_point), dtype=torch.uint8, shape=x.shape)
        return symbolic(
            "DequantizeLinear", (codes, scale, zero_point), dtype=x.dtype, shape=x.shape
        )
    low, high = -float(offset), top - float(offset)
    if not x.requires_grad:
        return (x / scale).round_().clamp_(low, high).mul_(scale)
    clipped = torch.nn.functional.hardtanh(x, low * float(scale), high * float(scale))
    return clipped + ((clipped.detach() / scale).round_().mul_(scale) - clipped.detach())
