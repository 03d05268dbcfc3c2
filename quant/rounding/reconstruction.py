"""Layer-wise reconstruction, as in AdaQuant (Hubara et al., 2021), and bias correction.

Each layer is fed the quantized network's activations. Its codes are chosen to give the float
network's outputs, so that it also cancels the errors of the layers before it.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from graphs.ir.program import Program
from mlbase.least_squares import NormalEquations, damping
from mlbase.progress import track
from pruning.core.aims import Aim, is_rectified
from pruning.core.calibration import Activation, Calibration, Covariance
from pruning.core.patches import most_rows
from pruning.core.walk import Walk
from quant.network.grids import dequantize, quantize_weight
from quant.network.layers import LOOK_UPS, Layer
from quant.rounding.gptq import fit_block_codes, fit_codes

# A Gram matrix for more inputs than this would take gigabytes.
_WIDEST = 8192
# From so many bits on, there is little error to cancel, and this share of the rows shows it.
_FINE_BITS, _FINE_SHARE = 8, 0.25


@dataclass(frozen=True)
class Regression:
    """A layer's inputs x (g, n, d) by group, as their `mean` (g, 1, d) and damped `gram` matrix,
    and the float `weights` (g, k, d) that would best cancel an error in its output of mean
    `offset`."""

    mean: Tensor
    gram: Tensor
    weights: Tensor
    offset: Tensor | float = 0.0

    @classmethod
    def of_inputs(cls, covariance: Covariance, weight: Tensor, *, centred: bool) -> "Regression":
        """With no error to cancel, for a matrix (k, d)."""
        gram, mean = torch.block_diag(*covariance.blocks), covariance.mean
        gram, mean = (gram, mean) if centred else (gram.addr_(mean, mean), torch.zeros_like(mean))
        gram.diagonal().add_(damping(gram.diagonal(), mean, covariance.rows))
        return cls(mean[None, None], gram[None], weight[None])

    @classmethod
    def of_errors(cls, equations: NormalEquations, weight: Tensor) -> "Regression":
        """From the equations of the output's error, by group, and the weight (g k, d)."""
        gram, (mean, offset) = equations.mean_gram(), equations.means()
        added = damping(gram.diagonal(dim1=1, dim2=2), mean[:, 0], equations.count)
        gram.diagonal(dim1=1, dim2=2).add_(added)
        change = equations.solver(added * equations.count)().mT
        return cls(mean, gram, weight.unflatten(0, (len(gram), -1)) + change, offset)

    @classmethod
    def of_means(cls, rows: Sequence[tuple[Tensor, Tensor, int]], weight: Tensor) -> "Regression":
        """For the bias alone, from sums of the inputs and of the errors, with their counts."""
        x, error = (torch.stack(column).sum(0) for column in list(zip(*rows, strict=True))[:2])
        count = sum(row[2] for row in rows)
        return cls(x / count, torch.empty(0), weight.unflatten(0, (len(x), -1)), error / count)


def can_regress(layer: Layer, program: Program) -> bool:
    """Whether the weight multiplies in one place, as one matrix per group of a size that fits."""
    filters = program.tensors[layer.weight].shape[layer.layout.filter_axis]
    plain = not (layer.layout.transposed and layer.layout.groups > 1)
    users = [op for op in program.users[layer.weight] if op.kind not in LOOK_UPS]
    return plain and len(users) == len(layer.calls) == 1 and layer.elements // filters <= _WIDEST


def regressions_alone(
    calibration: Calibration, layers: Sequence[Layer]
) -> Iterator[tuple[Layer, Regression | None]]:
    """Each layer's in the float network, where there is no earlier error to cancel. None if it
    cannot be regressed, or if no row reaches it."""
    program, regressed = (
        calibration.program,
        [x for x in layers if can_regress(x, calibration.program)],
    )
    inputs = {x: Activation(x.calls[0].args[0].name, -1) for x in regressed if x.is_matrix}
    calibration.expect(inputs.values())
    observer = _Observer(calibration, [x for x in regressed if x not in inputs], 1)
    for layer in layers:
        if layer not in inputs:
            yield layer, observer.regression(layer, program)
            continue
        covariance, centred = calibration.covariance(inputs[layer]), bool(layer.bias(program))
        weight = program.tensors[layer.weight].movedim(layer.layout.filter_axis, 0)
        yield (
            layer,
            Regression.of_inputs(covariance, weight, centred=centred) if covariance.rows else None,
        )


class _Observer:
    """Regresses the `layers` on their errors, in order, with this `share` of the usual rows."""

    def __init__(self, calibration: Calibration, layers: Sequence[Layer], share: float) -> None:
        self.calibration, self.aims = calibration, dict[Layer, tuple[Aim, Activation]]()
        for layer in layers:
            aim = Aim.of(
                calibration.program.op(layer.calls[0].name), calibration.program, through_norm=False
            )
            filters = calibration.program.tensors[layer.weight].shape[layer.layout.filter_axis]
            rows = most_rows(max(layer.elements // filters * layer.layout.groups, filters // 8))
            self.aims[layer] = (
                aim,
                Activation(aim.name, layer.layout.channel_axis, int(share * rows)),
            )
        self._uses = Counter(value for _, value in self.aims.values())
        self._walk = Walk(calibration.walked)
        calibration.expect(self._uses)

    def regression(self, layer: Layer, program: Program) -> Regression | None:
        if layer not in self.aims:
            return None
        (aim, wanted), groups = self.aims[layer], layer.layout.groups
        weight = program.tensors[layer.weight].movedim(layer.layout.filter_axis, 0)
        masks = [
            torch.ones(size, dtype=torch.bool) for size in (groups * weight.shape[1], len(weight))
        ]
        equations, sums = NormalEquations(centred=layer.bias(program) is not None), []
        has_slack = is_rectified(aim.name, self.calibration.program)
        runs = self._walk.at(program, program.position[aim.op.name])
        for rows, execution in zip(self.calibration.rows(wanted), runs, strict=True):
            if len(rows.values):
                x, actual = aim.read(program, execution, rows, *masks)
                # Cancelling errors below zero would silence a sparse layer's few active values.
                error = rows.values.relu() - actual.relu() if has_slack else rows.values - actual
                error = error.unflatten(1, (groups, -1)).transpose(0, 1)
                if not (finite := error.sum((0, 2)).isfinite()).all():
                    x, error = x[:, finite], error[:, finite]
                if finite.any() and layer.quantizer.reconstructs:
                    equations.add(x, error)
                elif finite.any():
                    sums.append((x.sum(1, True), error.sum(1, True), x.shape[1]))
        self._uses[wanted] -= 1
        if not self._uses[wanted]:
            self.calibration.forget(wanted)
        if sums:
            return Regression.of_means(sums, weight.flatten(1))
        return Regression.of_errors(equations, weight.flatten(1)) if equations.count else None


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
    calibration: Calibration,
    staged: Program,
    layers: Sequence[Layer],
    weight_bits: Mapping[str, int],
) -> Program:
    """`staged` has the activations' quantizers and float weights. Returns it with the weights on
    their grids, and with their codes and scales among its tensors."""
    folded, layers = calibration.program, [x for x in layers if x.weight in weight_bits]

    def is_alone(layer: Layer) -> bool:
        """A tied table goes first, so that the layers between its uses cancel its error. To a
        routed layer the quantized network sends other rows, whose errors are unknown."""
        is_table = any(op.kind in LOOK_UPS for op in folded.users[layer.weight])
        return is_table or not can_regress(layer, folded) or layer.calls[0].name in folded.unmatched

    def rounded(layer: Layer, regression: Regression | None) -> Program:
        bits = weight_bits[layer.weight]
        return staged.with_tensors(fitted_tensors(layer, staged, regression, bits, thorough=True))

    for layer, regression in regressions_alone(calibration, list(filter(is_alone, layers))):
        staged = rounded(layer, regression)
    others = [layer for layer in layers if not is_alone(layer)]
    observer = _Observer(calibration, others, _FINE_SHARE if is_fine(weight_bits.values()) else 1)
    for layer in track(others, "reconstructing"):
        staged = rounded(layer, observer.regression(layer, staged))
    return staged


def at_nearest_codes(staged: Program, layers: Sequence[Layer], bits: Mapping[str, int]) -> Program:
    """As `reconstruct`, with no data."""
    for x in (x for x in layers if x.weight in bits):
        staged = staged.with_tensors(
            fitted_tensors(x, staged, None, bits[x.weight], thorough=False)
        )
    return staged


def is_fine(widths: Iterable[int | None]) -> bool:
    return all(bits is None or bits >= _FINE_BITS for bits in widths)
