"""The three small matrices that whiten a layer's kernel."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from graphs.ir.layers import weight_layout
from graphs.ir.memory import Store
from graphs.ir.program import Op
from graphs.ir.runner import run
from mlbase.batches import Batch
from mlbase.devices import seeded
from mlbase.errors import InputError, explain
from mlbase.least_squares import damping
from mlbase.products import gram
from mlbase.progress import track
from pruning.core.calibration import Activation, Calibration

# Of the mean eigenvalue. The Fisher matrix has one random direction from each sample.
_FISHER_DAMPING, _TAP_DAMPING = 0.1, 0.01


class LayerStatistics:
    """Of the `layers`. Their inputs' covariance is the calibration's, and the rest comes from one
    pass, forward and backward, over this part of its `sample`."""

    def __init__(
        self, calibration: Calibration, layers: Sequence[Op], sample: Sequence[Batch]
    ) -> None:
        self._calibration, self._samples = calibration, sum(map(len, sample))
        self._fisher, self._rows = Store(1 / 4), Counter[str]()
        self._lags = defaultdict[tuple[str, int], Any](int)
        self._axes = {
            op.name: layout.channel_axis
            for op in layers
            if (layout := weight_layout(op, calibration.program))
        }
        calibration.expect(map(self._reads, layers))
        with seeded(calibration.seed):
            for batch in track(sample, "measuring layers"):
                self._observe(batch)

    def fisher(self, op: Op) -> Tensor:
        """(k, k): the mean over the samples of g g^T, summed over the output's places."""
        if op.name not in self._fisher:
            weight = self._calibration.program.tensors[op.args[1].name]
            return 1e-20 * torch.eye(len(weight), device=weight.device)
        matrix = self._fisher[op.name] / self._samples
        share = _FISHER_DAMPING + len(matrix) / self._rows[op.name]
        matrix.diagonal().add_(share * matrix.diagonal().mean() + 1e-20)
        return matrix

    def moment(self, op: Op) -> Tensor:
        """(d, d): the mean of x x^T. With the mean in it, a layer needs no bias to keep that."""
        rows, mean, _, blocks = self._calibration.covariance(self._reads(op))
        matrix = torch.block_diag(*blocks)
        matrix.diagonal().add_(damping(matrix.diagonal(), mean, rows))
        return matrix.addr_(mean, mean)

    def taps(self, op: Op) -> Tensor:
        """(K, K): the product of each axis's correlation, which depends on the distance alone."""
        weight, matrices = self._calibration.program.tensors[op.args[1].name], []
        for axis, size in enumerate(weight.shape[2:]):
            steps, lags = torch.arange(size), self._lags[op.name, axis] + torch.eye(size)[0] * 1e-20
            toeplitz = (lags / lags[0])[(steps[:, None] - steps).abs()]
            matrices.append(toeplitz + _TAP_DAMPING * torch.eye(size))
        return reduce(torch.kron, matrices, torch.ones(1, 1)).to(weight)

    def _reads(self, op: Op) -> Activation:
        return Activation(op.args[0].name, self._axes[op.name])

    @torch.enable_grad()
    def _observe(self, batch: Batch) -> None:
        leaves: list[Tensor] = []

        def call(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            output = op.target(*args, **kwargs)
            if op.name not in self._axes:
                return output
            self._add_lags(op, args[0].detach(), args[1].shape[2:])
            if not output.requires_grad:
                leaves.append(output.requires_grad_())
            (output := output.view_as(output)).register_hook(partial(self._add_gradient, op))
            return output

        output = run(self._calibration.program, batch, call)
        if (projection := self._calibration.task.projection(output, batch)).requires_grad:
            try:
                torch.autograd.grad(projection, leaves, allow_unused=True)
            except RuntimeError as error:
                message = f"The network has no gradient, which factors need: {explain(error)}"
                raise InputError(message) from error

    def _add_gradient(self, op: Op, gradient: Tensor) -> None:
        rows = torch.atleast_2d(gradient.movedim(self._axes[op.name], -1)).flatten(0, -2)
        # Padding has no gradient.
        if len(rows := (rows := rows.nan_to_num(0, 0, 0))[rows.any(1)]):
            self._fisher[op.name] = gram(rows) + self._fisher.get(op.name, 0)
            self._rows[op.name] += len(rows)

    def _add_lags(self, op: Op, x: Tensor, kernel: Sequence[int]) -> None:
        """Sums of products at each distance. With no division by their number, the matrix cannot
        have a negative eigenvalue, and it allows for the padding."""
        if max(kernel, default=1) == 1:
            return
        places = range(-len(kernel), 0)
        x = x.nan_to_num(0, 0, 0)
        x = x - x.mean([*range(x.ndim - len(kernel) - 1), *places], keepdim=True)
        axes = zip(places, kernel, op.per_axis("dilation", len(kernel)), strict=True)
        for index, (axis, size, step) in enumerate(axes):
            shifts = (min(tap * step, x.shape[axis]) for tap in range(size))
            pairs = ([x.narrow(axis, at, x.shape[axis] - n) for at in (0, n)] for n in shifts)
            self._lags[op.name, index] += torch.stack([(a * b).sum() for a, b in pairs]).cpu()
