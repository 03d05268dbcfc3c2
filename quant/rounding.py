"""Uniform quantization of tensors."""

import torch
from torch import Tensor

ACTIVATION_BITS = 8
_ACTIVATION_MAX = 2**ACTIVATION_BITS - 1
_CLIPPING_CANDIDATES = 16
_SMALLEST_SCALE = 1e-8


def quantize_weight(weight: Tensor, bits: int, axis: int) -> tuple[Tensor, Tensor]:
    """Signed codes (int8, the weight's shape) and one scale per index of `axis`.

    weight ~ codes * scale. Each channel is clipped where that gives the least squared error.
    """
    largest = 2 ** (bits - 1) - 1
    rows = weight.movedim(axis, 0).flatten(1)
    unclipped = (rows.abs().amax(1, keepdim=True) / largest).clamp_min(_SMALLEST_SCALE)

    def codes_at(scale: Tensor) -> Tensor:
        return (rows / scale).round().clamp(-largest - 1, largest)

    scales = torch.stack(
        [unclipped * part for part in torch.linspace(1, 0.25, _CLIPPING_CANDIDATES)]
    )
    errors = torch.stack([(codes_at(s) * s - rows).square().sum(1, keepdim=True) for s in scales])
    scale = scales.gather(0, errors.argmin(0, keepdim=True))[0]
    codes = codes_at(scale).reshape(weight.movedim(axis, 0).shape).movedim(0, axis)
    return codes.to(torch.int8).contiguous(), scale.flatten()


def dequantize(codes: Tensor, scale: Tensor, axis: int) -> Tensor:
    if torch.onnx.is_in_onnx_export():
        operands = (codes, scale, torch.zeros(scale.shape, dtype=torch.int8))
        return torch.onnx.ops.symbolic(
            "DequantizeLinear", operands, {"axis": axis}, dtype=scale.dtype, shape=codes.shape
        )
    return codes * scale.view(-1, *[1] * (codes.ndim - 1 - axis))


def activation_grid(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and the zero point (uint8) of a grid that covers [low, high] and holds 0."""
    low, high = low.clamp_max(0), high.clamp_min(0)
    scale = ((high - low) / _ACTIVATION_MAX).clamp_min(_SMALLEST_SCALE)
    return scale, (-low / scale).round().to(torch.uint8)


def quantize(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    """Move activations to the nearest grid point, as QuantizeLinear then DequantizeLinear do."""
    if torch.onnx.is_in_onnx_export():
        symbolic = torch.onnx.ops.symbolic
        codes = symbolic("QuantizeLinear", (x, scale, zero_point), dtype=torch.uint8, shape=x.shape)
        return symbolic(
            "DequantizeLinear", (codes, scale, zero_point), dtype=x.dtype, shape=x.shape
        )
    offset = zero_point.to(x.dtype)
    return (x / scale).round_().clamp_(-offset, _ACTIVATION_MAX - offset).mul_(scale)
