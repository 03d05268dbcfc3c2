"""Letting a layer's kept inputs stand in for its lost ones. It takes no pass over the data.

With S the covariance of the inputs and m their mean, the lost ones r are predicted from the kept
ones k as m_r + S_rk S_kk^-1 (x_k - m_k). So W_k gains W_r S_rk S_kk^-1, and the bias the rest.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from graphs.ir.program import Program
from graphs.ir.runner import Execution
from mlbase.devices import in_float64
from mlbase.least_squares import damping
from mlbase.products import linear, masked_columns
from pruning.core.calibration import Calibration, Covariance
from pruning.recovery.weights import FittedLayer


@torch.no_grad()
def absorbed(calibration: Calibration, edited: Program, layers: Iterable[FittedLayer]) -> Program:
    """The `edited` program, in which these layers make up for the inputs that they lost."""
    layers = [x for x in layers if not x.inputs.all() and x.aim.layout.groups == 1]
    calibration.expect(layer.reads for layer in layers)
    tensors: dict[str, Tensor] = {}
    for layer in layers:
        if (covariance := calibration.covariance(layer.reads)).rows:
            tensors |= _absorb(layer, calibration.program, covariance)
    return edited.with_tensors(tensors)


def _absorb(layer: FittedLayer, program: Program, covariance: Covariance) -> dict[str, Tensor]:
    device, mean = covariance.mean.device, covariance.mean
    weight = Execution({}, device).ahead(program, layer.aim.op.args[1])
    weight = weight.movedim(layer.aim.layout.filter_axis, 0)[layer.outputs.to(device)]
    # Each tap of a kernel is a row of its own.
    rows, changes, shift = weight.movedim(1, -1).flatten(0, -2), [], torch.zeros((), device=device)
    for own, block in covariance.by_block():
        kept = layer.inputs[own].to(device)
        lost = masked_columns(rows[:, own], ~kept)
        damped = damping(block.diagonal(), mean[own], covariance.rows)
        # Without a bias to take up the mean, the kept inputs must.
        block = (block if layer.offset else block.addr(mean[own], mean[own]))[kept]
        factor = in_float64(masked_columns(block, kept))
        factor.diagonal().add_(damped.to(factor.device))
        factor, cross = torch.linalg.cholesky_ex(factor).L, masked_columns(block, ~kept)

        def solved(right: Tensor, factor: Tensor = factor) -> Tensor:
            return torch.cholesky_solve(in_float64(right), factor).float().to(device)

        is_few = lost.shape[1] < len(lost)
        changes.append(linear(lost, solved(cross)) if is_few else solved(linear(cross, lost)).T)
        shift = shift + lost @ mean[own][~kept] - changes[-1] @ mean[own][kept]
    change = torch.cat(changes, 1).unflatten(0, (len(weight), -1)).mT
    return layer.corrected(program, change, shift.view(len(weight), -1).sum(1))
