"""Layer-wise reconstruction, as in AdaQuant (Hubara et al., 2021), and bias correction.

Each layer is fed the quantized network's activations. Its codes are chosen to give the float
network's outputs, so that it also cancels the errors of the layers before it.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from graphs.ir.branches import following_sum
from graphs.ir.memory import PausedRuns, pausable
from graphs.ir.padding import real_rows
from graphs.ir.program import Op, Program
from graphs.ir.runner import Execution
from mlbase.batches import Batch
from mlbase.least_squares import NormalEquations
from mlbase.progress import track
from pruning.core.patches import input_rows, most_rows, random_places
from quant.network.grids import dequantize, quantize_weight
from quant.network.layers import LOOK_UPS, Layer
from quant.rounding.gptq import fit_block_codes, fit_codes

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
    def of(cls, equations: NormalEquations, weight: Tensor) -> "Regression":
        """From the equations of the output's error, by group, and the weight (g k, d)."""
        gram, (mean, offset) = equations.mean_gram(), equations.means()
        typical = gram.diagonal(dim1=1, dim2=2).mean(1, keepdim=True) + 1e-4 * mean.square().mean(2)
        damping = (0.003 + 0.3 * (gram.shape[2] / equations.count) ** 2) * typical + 1e-12
        gram.diagonal(dim1=1, dim2=2).add_(damping)
        change = equations.solver(damping * equations.count)().mT
        return cls(mean, gram, weight.unflatten(0, (len(gram), -1)) + change, offset)


def can_regress(layer: Layer, program: Program) -> bool:
    """Whether the weight multiplies in one place, as one matrix per group of a size that fits."""
    filters = program.tensors[layer.weight].shape[layer.layout.filter_axis]
    plain = not (layer.layout.transposed and layer.layout.groups > 1)
    users = [op for op in program.users[layer.weight] if op.kind not in LOOK_UPS]
    return plain and len(users) == len(layer.calls) == 1 and layer.elements // filters <= _WIDEST


def is_looked_up(layer: Layer, program: Program) -> bool:
    return any(op.kind in LOOK_UPS for op in program.users[layer.weight])


def observe_alone(
    layer: Layer, program: Program, sample: Sequence[Batch], runs: Iterable[Execution]
) -> Regression | None:
    """With no earlier error to cancel. The `runs` are paused anywhere before the layer."""
    stop = program.position[layer.calls[0].name]
    return observe(layer, program, sample, ((run.advance(program, stop), None) for run in runs))


def observe(
    layer: Layer,
    program: Program,
    sample: Sequence[Batch],
    paused: Iterable[tuple[Execution, Tensor | None]],
) -> Regression | None:
    """The regression from each batch's run, paused at the layer, and its output's error, if any.
    None if no row reaches the layer."""
    op, axis, groups = (
        program.op(layer.calls[0].name),
        layer.layout.channel_axis,
        layer.layout.groups,
    )
    weight = program.tensors[layer.weight].movedim(layer.layout.filter_axis, 0)
    rows = math.ceil(most_rows(max(weight[0].numel() * groups, len(weight) // 8)) / len(sample))
    equations = NormalEquations(centred=layer.bias(program) is not None)
    for batch, (execution, error) in zip(sample, paused, strict=True):
        x = execution.resolve(program, op.args[0])
        if error is None:
            meta = [
                a.to("meta") if isinstance(a, Tensor) else a
                for a in execution.resolve(program, op.args)
            ]
            # One column of zeros stands for all of them.
            shape = op.target(*meta).movedim(axis, -1).shape[:-1]
            error = x.new_zeros(()).expand(*shape, groups)
        else:
            error = error.movedim(axis, -1)
        real = real_rows(program, batch, layer.calls[0].args[0].name, axis, error)
        places = random_places(error.shape[:-1], rows, real)
        every = torch.ones(x.shape[axis], dtype=torch.bool)
        parts = [input_rows(op, x, weight.shape[2:], places, every).flatten(1), error[places]]
        if not (finite := parts[0].sum(1).isfinite()).all():
            parts = [part[finite] for part in parts]
        if len(parts[0]):
            equations.add(*(part.unflatten(1, (groups, -1)).transpose(0, 1) for part in parts))
    return Regression.of(equations, weight.flatten(1)) if equations.count else None


def fitted_tensors(
    layer: Layer, program: Program, regression: Regression | None, bits: int, *, thorough: bool
) -> dict[str, Tensor]:
    """The weight's codes and scale, and its float value; and the bias, corrected for the mean."""
    stored, axis = program.tensors[layer.weight], layer.layout.filter_axis
    width, block = layer.quantizer.code_bits(bits), layer.block_at(bits)
    if regression and layer.quantizer.reconstructs:
        if block:
            codes, scale = fit_block_codes(regression.weights, regression.gram, width, block)
        else:
            codes, scale = fit_codes(regression.weights, regression.gram, width, thorough=thorough)
        codes = codes.reshape(stored.movedim(axis, 0).shape).movedim(0, axis)
        codes, scale = codes.to(torch.int8).contiguous(), scale[0] if block else scale.flatten()
    elif block:
        codes, scale = quantize_weight(stored, width, axis, block=block)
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
    sample = pausable(folded, sample)

    def float_runs(op: Op) -> Iterator[Execution]:
        for index in range(len(sample)):
            floats[index] = exact = floats[index].advance(folded, folded.position[op.name])
            yield exact

    def with_errors(op: Op, staged: Program) -> Iterator[tuple[Execution, Tensor]]:
        # Aiming at a residual sum cancels the errors in the shortcut too.
        aim = (following_sum(op, folded) or op).name
        for index, exact in enumerate(float_runs(op)):
            paused[index] = rounded = paused[index].advance(staged, staged.position[op.name])
            error = _value(exact, folded, aim) - _value(rounded, staged, aim)
            yield (
                rounded,
                error.flatten(0, -2) if error.ndim > folded.examples[op.name].ndim else error,
            )

    with PausedRuns(folded, sample) as floats, PausedRuns(staged, sample) as paused:
        for layer in track([x for x in layers if x.weight in weight_bits], "reconstructing"):
            regression = None
            if can_regress(layer, folded) and is_looked_up(layer, folded):
                # A tied table goes first, so that the layers between its uses cancel its error.
                runs = (Execution.start(folded, batch) for batch in sample)
                regression = observe_alone(layer, folded, sample, runs)
            elif can_regress(layer, folded) and layer.calls[0].name in folded.routed:
                # The quantized network sends other rows here, so their errors are unknown.
                regression = observe_alone(layer, folded, sample, float_runs(layer.calls[0]))
            elif can_regress(layer, folded):
                regression = observe(layer, staged, sample, with_errors(layer.calls[0], staged))
            tensors = fitted_tensors(
                layer, staged, regression, weight_bits[layer.weight], thorough=True
            )
            staged = staged.with_tensors(tensors)
    return staged


def _value(execution: Execution, program: Program, name: str) -> Tensor:
    return execution.advance(program, program.position[name] + 1).values[name]
