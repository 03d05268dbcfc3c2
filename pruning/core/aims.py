"""Where a layer's error is measured. Refit and rounding share it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from graphs.ir.branches import BYPASS, following_sum
from graphs.ir.layers import WeightLayout, batch_norm_scale, weight_layout
from graphs.ir.program import Op, Program
from graphs.ir.runner import Execution, quickly
from mlbase.products import linear, masked_columns
from pruning.core.calibration import SampledRows
from pruning.core.patches import input_rows


@dataclass(frozen=True)
class Aim:
    """The value whose error a layer `op` should cancel: behind its batch `norm` and its residual
    `sum`, if it has them. So it also cancels the errors that arrive through the shortcut, which is
    the sum's argument number `shortcut`."""

    op: Op
    layout: WeightLayout
    norm: Op | None
    sum: Op | None
    shortcut: int

    @classmethod
    def of(cls, op: Op, program: Program, *, through_norm: bool = True) -> "Aim":
        layout, norm = weight_layout(op, program), program.only_user(op.name)
        assert layout
        has_channels_first = program.examples[op.name].ndim + layout.channel_axis == 1
        if (
            not (through_norm and has_channels_first and norm)
            or batch_norm_scale(norm, program) is None
        ):
            norm = None
        last = norm or op
        add, reader = following_sum(last, program), program.only_user(last.name)
        own = {last.name, reader.name if reader else ""}
        return cls(op, layout, norm, add, int(add is not None and add.args[0].name in own))

    @property
    def name(self) -> str:
        return (self.sum or self.norm or self.op).name

    def read(
        self,
        program: Program,
        execution: Execution,
        rows: SampledRows,
        inputs: Tensor,
        outputs: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """At the places of these `rows`, for a run that is paused before the layer: what the layer
        multiplies, by group (g, n, d), and the value at the aim (n, k).

        Only those places are computed, and only the channels in the masks `inputs` and `outputs`.
        """
        axis, groups = self.layout.channel_axis, self.layout.groups
        x, weight, bias = execution.ahead(program, program.op(self.op.name).args[:3], quickly)
        weight = weight.movedim(self.layout.filter_axis, 0)
        kernel = weight.shape[2:]
        # The sum may have an axis for the tokens that the layer takes as one list of rows.
        x = x if kernel else x.reshape(*rows.shape, -1)
        patches = input_rows(self.op, x, kernel, rows.places, inputs)
        patches = patches.flatten(1).unflatten(1, (groups, -1)).transpose(0, 1)
        weight = weight[outputs.to(x.device)][:, inputs[: weight.shape[1]].to(x.device)].flatten(1)
        if groups == 1:
            value = linear(patches[0], weight)
        else:
            value = (patches @ weight.unflatten(0, (groups, -1)).mT).transpose(0, 1).flatten(1)

        def at_places(term: Tensor) -> Tensor:
            whole = term.expand(*rows.shape, len(outputs))
            return masked_columns(
                whole[rows.places] if term.ndim > 1 else whole[(0,) * len(rows.shape)], outputs
            )

        if bias is not None:
            value += at_places(
                bias.reshape(*rows.shape, -1)
                if bias.numel() == math.prod(rows.shape) * len(outputs)
                else bias
            )
        if self.norm:
            stored = execution.resolve(program, self.norm.args[1:])
            shift, scale = (
                self.norm.target(x.new_zeros(1, len(outputs)), *stored)[0],
                self.scale(program),
            )
            value = torch.addcmul(at_places(shift), value, at_places(scale))
        if self.sum and (add := program.op(self.sum.name)).kind != BYPASS:
            value += at_places(
                execution.ahead(program, add.args[self.shortcut], quickly).movedim(axis, -1)
            )
        return patches, value

    def scale(self, program: Program) -> Tensor:
        """(k,): what the layer's output is multiplied by on its way to the aim."""
        scale = batch_norm_scale(self.norm, program) if self.norm else None
        width = program.examples[self.op.name].shape[self.layout.channel_axis]
        device = next(iter(program.tensors.values())).device
        return torch.ones(width, device=device) if scale is None else scale


def is_rectified(name: str, program: Program) -> bool:
    """Whether only a ReLU reads the value, so that one negative number is as good as another."""
    if not (op := program.only_user(name)):
        return False
    return op.kind in ("relu", "relu6") or (op.kind == "hardtanh" and op.args[1] == 0)
