"""A layer's weight as refit sees it: (out, in, *kernel), whichever way it is stored."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from graphs.ir.layers import WeightLayout, weight_layout
from graphs.ir.program import Op, Program
from pruning.core.aims import Aim
from pruning.core.calibration import Activation
from pruning.core.edits import Masks


@dataclass(frozen=True)
class LayerWeight:
    """`name` holds the weight. Under a weight norm it holds the direction, beside `length`."""

    layout: WeightLayout
    name: str
    length: str | None = None

    @classmethod
    def of(cls, op: Op, program: Program) -> "LayerWeight | None":
        """None if the weight cannot be changed for this call alone."""
        layout, weight = weight_layout(op, program), op.args[1]
        if layout is None or (layout.transposed and layout.groups > 1):
            return None
        if program.owns(op, weight):
            return cls(layout, weight.name)
        norm = program.producer(weight.name)
        if norm and norm.kind == "_weight_norm" and program.only_user(norm.name) is op:
            direction, length = norm.args[:2]
            if program.owns(norm, direction) and program.owns(norm, length):
                return cls(layout, direction.name, length.name)
        return None

    def shape(self, program: Program) -> tuple[int, ...]:
        return tuple(program.tensors[self.name].movedim(self.layout.filter_axis, 0).shape)

    def corrected(self, program: Program, masks: Masks, change: Tensor) -> dict[str, Tensor]:
        """The stored tensors after adding `change`, which has the whole weight's shape."""
        stored = program.tensors[self.name]
        change = change.movedim(0, self.layout.filter_axis)
        if self.length is None:
            return {self.name: stored + change}
        length = program.tensors[self.length]
        whole = length.reshape([1] * stored.ndim) if length.ndim == 0 else length
        axes = [axis for axis, size in enumerate(whole.shape) if size == 1]

        def kept_norm(weight: Tensor) -> Tensor:
            for axis in axes:
                if (self.name, axis) in masks:
                    gate = masks[self.name, axis].to(weight)
                    weight = weight * gate.view(-1, *[1] * (weight.ndim - 1 - axis))
            return weight.square().sum(axes, keepdim=True).sqrt()

        weight = stored * whole / kept_norm(stored) + change
        return {self.name: weight, self.length: kept_norm(weight).reshape(length.shape)}


@dataclass(frozen=True)
class FittedLayer:
    """A layer of an edited network, with the masks of the `inputs` and `outputs` that it keeps.

    A constant is added to its output through `sign * tensors[offset]`, if it has such a tensor.
    """

    aim: Aim
    weight: LayerWeight
    masks: Masks
    inputs: Tensor
    outputs: Tensor
    offset: str | None
    sign: int

    @classmethod
    def of(cls, op: Op, program: Program, masks: Masks) -> "FittedLayer | None":
        """None if the weight cannot be changed for this call alone."""
        if (weight := LayerWeight.of(op, program)) is None:
            return None

        def kept(name: str) -> Tensor:
            shape, axis = program.examples[name].shape, weight.layout.channel_axis
            return masks.get((name, axis % len(shape)), torch.ones(shape[axis], dtype=torch.bool))

        aim, bias, outputs = Aim.of(op, program), op.args[2], kept(op.name)
        offset: tuple[str | None, int] = (None, 1)
        if program.owns(op, bias) and program.tensors[bias.name].shape == outputs.shape:
            offset = (bias.name, 1)
        elif aim.norm and program.owns(aim.norm, mean := aim.norm.argument("running_mean")):
            offset = (mean.name, -1)
        return cls(aim, weight, masks, kept(op.args[0].name), outputs, *offset)

    def as_in(self, edited: Program) -> "FittedLayer":
        """Itself, or the last of the layers that an edit has put in its place."""
        op, old = edited.op(self.name), self.aim.op
        if op.args[1] == old.args[1]:
            return self
        width = edited.examples[op.args[0].name].shape[self.aim.layout.channel_axis]
        return replace(
            self,
            aim=replace(self.aim, op=op),
            weight=LayerWeight(self.aim.layout, op.args[1].name),
            inputs=torch.ones(width, dtype=torch.bool),
            offset=op.args[2].name if op.args[2] else self.offset,
        )

    @property
    def name(self) -> str:
        return self.aim.op.name

    @property
    def reads(self) -> Activation:
        return Activation(self.aim.op.args[0].name, self.aim.layout.channel_axis)

    def corrected(self, program: Program, change: Tensor, shift: Tensor) -> dict[str, Tensor]:
        """The tensors after adding `change` (k, d, ...) to the kept weights, and `shift` (k,) to
        the kept outputs."""
        shape = self.weight.shape(program)
        whole = change.new_zeros(shape)
        rows, columns = self.outputs.nonzero(), self.inputs[: shape[1]].nonzero().flatten()
        whole[rows, columns] = change.reshape(len(rows), len(columns), *shape[2:])
        tensors = self.weight.corrected(program, self.masks, whole)
        if self.offset:
            tensors[self.offset] = program.tensors[self.offset].clone()
            tensors[self.offset][self.outputs] += self.sign * shift
        return tensors
