"""Fold, measure, allocate, calibrate and round."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from energy import FLOAT_BITS
from graphs import Signature, capture, micro_batches
from quant.allocation import Sensitivity, allocate
from quant.calibration import calibrate
from quant.folding import fold
from quant.network import QuantizedNetwork
from quant.placement import Plan, activations_to_quantize, weight_axes
from quant.rounding import quantize_weight
from quant.sensitivity import measure_sensitivities
from trainloop import Batch, InputError, first_samples, working_copy

SENSITIVITY_SAMPLES = 256


@dataclass(frozen=True)
class Quantization:
    """The compression asked for, if any, and each layer's sensitivity and bits."""

    asked: float | None
    sensitivities: tuple[Sensitivity, ...]
    bits: dict[str, int]

    @property
    def achieved(self) -> float:
        """Weight bits over fp32 weight bits."""
        used = sum(layer.elements * self.bits[layer.layer] for layer in self.sensitivities)
        return used / (FLOAT_BITS * sum(layer.elements for layer in self.sensitivities))


def quantize_network(
    model: nn.Module, sample: Sequence[Batch], precisions: Sequence[int], compression: float | None
) -> tuple[QuantizedNetwork, Quantization]:
    """Quantize a copy of `model`. With no `compression`, every layer takes `precisions[0]`."""
    program = fold(capture(working_copy(model), Signature.of(sample)))
    sample = micro_batches(program, sample)
    axes = weight_axes(program)
    if not axes:
        raise InputError(f"{type(model).__name__} has no convolution or linear layer to quantize.")
    if compression is None or len(precisions) == 1:
        layers = [Sensitivity(n, program.tensors[n].numel(), {precisions[0]: 0.0}) for n in axes]
    else:
        few = first_samples(sample, SENSITIVITY_SAMPLES)
        layers = measure_sensitivities(program, precisions, few)
    bits = allocate(layers, 1.0 if compression is None else compression)

    tensors: dict[str, Tensor] = {}
    for name, axis in axes.items():
        codes, scale = quantize_weight(program.tensors[name], bits[name], axis)
        tensors |= {f"{name}:codes": codes, f"{name}:scale": scale}
    grids = calibrate(program, activations_to_quantize(program), sample)
    for name, (scale, zero_point) in grids.items():
        tensors |= {f"{name}:scale": scale, f"{name}:zero_point": zero_point}
    params = sum(parameter.numel() for parameter in model.parameters())
    network = QuantizedNetwork(program, Plan(bits, tuple(grids)), tensors, params)
    return network, Quantization(compression, tuple(layers), bits)
