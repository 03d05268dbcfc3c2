"""Layer-wise reconstruction, as in AdaQuant (Hubara et al., 2021), and bias correction.

Each layer is fed the quantized network's activations. Its codes are chosen to give the float
network's outputs, so that it also cancels the errors of the layers before it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from graphs import Execution, Program, cacheable, following_sum
from pruning import input_rows, most_rows, random_places
from quant.network.grids import dequantize
from quant.network.layers import Layer
from quant.rounding.least_squares import fit_codes
from trainloop import Batch, track

# A Gram matrix for more inputs than this would take gigabytes.
_WIDEST = 8192


@dataclass(frozen=True)
class Regression:
    """A layer's inputs x (g, n, d) by group, as their `mean` and damped `gram` matrix, and the
    float `weights` (g, k, d) that would best cancel an error in its output of mean `offset`."""

    mean: Tensor
    gram: Tensor
    weights: Tensor
    offset: Tensor

    @classmethod
    def of(
        cls, x: Tensor, error: Tensor, weight: Tensor, groups: int, centred: bool
    ) -> "Regression":
        """From x (n, g d), the output's error (n, g k) and the weight (g k, d)."""
        x, error = (part.unflatten(1, (groups, -1)).transpose(0, 1) for part in (x, error))
        mean, offset = x.mean(1, keepdim=True) * centred, error.mean(1, keepdim=True) * centred
        x = x.sub_(mean)
        gram = x.mT @ x / x.shape[1]
        typical = gram.diagonal(dim1=1, dim2=2).mean(1, keepdim=True) + 1e-4 * mean.square().mean(2)
        damping = 0.003 + 0.3 * (x.shape[2] / x.shape[1]) ** 2
        gram.diagonal(dim1=1, dim2=2).add_(damping * typical + 1e-12)
        change = torch.linalg.solve(gram, x.mT @ error / x.shape[1]).mT
        return cls(mean, gram, weight.unflatten(0, (groups, -1)) + change, offset)


def can_regress(layer: Layer, program: Program) -> bool:
    """Whether the weight acts in one place, as one matrix per group of a size that fits."""
    filters = program.tensors[layer.weight].shape[layer.layout.filter_axis]
    plain = not (layer.layout.transposed and layer.layout.groups > 1)
    return plain and len(program.users[layer.weight]) == 1 and layer.elements // filters <= _WIDEST


def observe(
    layer: Layer, program: Program, paused: Sequence[Execution], errors: Sequence[Tensor] | None
) -> Regression:
    """The regression from runs that are paused at the layer, and its output's error in each."""
    op = program.op(layer.calls[0].name)
    weight = program.tensors[layer.weight].movedim(layer.layout.filter_axis, 0)
    rows = most_rows(weight[0].numel() * layer.layout.groups)
    inputs, misses = [], []
    for index, execution in enumerate(paused):
        x, axis = execution.resolve(program, op.args[0]), layer.layout.channel_axis
        if errors is None:
            meta = [
                a.to("meta") if isinstance(a, Tensor) else a
                for a in execution.resolve(program, op.args)
            ]
            error = x.new_zeros(()).expand(op.target(*meta).shape)
        else:
            error = errors[index]
        error = error.movedim(axis, -1)
        places = random_places(error.shape[:-1], math.ceil(rows / len(paused)), None)
        every = torch.ones(x.shape[axis], dtype=torch.bool)
        inputs.append(input_rows(op, x, weight.shape[2:], places, every).flatten(1))
        misses.append(error[places])
    centred = layer.bias(program) is not None
    return Regression.of(
        torch.cat(inputs), torch.cat(misses), weight.flatten(1), layer.layout.groups, centred
    )


def fitted_tensors(
    layer: Layer, program: Program, regression: Regression | None, bits: int, *, thorough: bool
) -> dict[str, Tensor]:
    """The weight's codes and scale, and its float value; and the bias, corrected for the mean."""
    stored, axis = program.tensors[layer.weight], layer.layout.filter_axis
    if regression and layer.quantizer.reconstructs:
        width = layer.quantizer.code_bits(bits)
        codes, scale = fit_codes(regression.weights, regression.gram, width, thorough=thorough)
        codes = codes.reshape(stored.movedim(axis, 0).shape).movedim(0, axis)
        codes, scale = codes.to(torch.int8).contiguous(), scale.flatten()
    else:
        codes, scale = layer.quantizer.round_weight(stored, bits, axis)
    rounded = dequantize(codes, scale, axis)
    tensors = {
        layer.weight: rounded,
        f"{layer.weight}:codes": codes,
        f"{layer.weight}:scale": scale,
    }
    if regression and (bias := layer.bias(program)):
        change = (rounded - stored).movedim(axis, 0).reshape(regression.weights.shape)
        shift = regression.offset - regression.mean @ change.mT
        tensors[bias] = program.tensors[bias] + shift.flatten()
    return tensors


@torch.no_grad()
def reconstruct(
    folded: Program,
    staged: Program,
    layers: Sequence[Layer],
    weight_bits: Mapping[str, int],
    sample: Sequence[Batch],
) -> Program:
    """`staged` has the activations' quantizers and float weights. Returns it with the weights on
    their grids, and with their codes and scales among its tensors."""
    sample = cacheable(folded, sample)
    floats = [Execution.start(folded, batch) for batch in sample]
    paused = [Execution.start(staged, batch) for batch in sample]
    for layer in track([x for x in layers if x.weight in weight_bits], "reconstructing"):
        regression, name = None, layer.calls[0].name
        if can_regress(layer, folded):
            floats = [execution.advance(folded, folded.position[name]) for execution in floats]
            paused = [execution.advance(staged, staged.position[name]) for execution in paused]
            # Aiming at a residual sum cancels the errors in the shortcut too.
            aim = (following_sum(layer.calls[0], folded) or layer.calls[0]).name
            errors = [
                _value(exact, folded, aim) - _value(execution, staged, aim)
                for exact, execution in zip(floats, paused, strict=True)
            ]
            regression = observe(layer, staged, paused, errors)
        bits = weight_bits[layer.weight]
        staged = staged.with_tensors(fitted_tensors(layer, staged, regression, bits, thorough=True))
    return staged


def _value(execution: Execution, program: Program, name: str) -> Tensor:
    return execution.advance(program, program.position[name] + 1).values[name]
