"""A layer's weight as refit sees it: (out, in, *kernel), whichever way it is stored."""

from dataclasses import dataclass

from torch import Tensor

from graphs.channels.coupling import Coupling, spread
from graphs.ir.layers import WeightLayout, weight_layout
from graphs.ir.program import Op, Program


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

    def corrected(
        self, program: Program, coupling: Coupling, kept: Tensor, change: Tensor
    ) -> dict[str, Tensor]:
        """The stored tensors after adding `change`, which has the whole weight's shape."""
        stored = program.tensors[self.name]
        change = change.movedim(0, self.layout.filter_axis)
        if self.length is None:
            return {self.name: stored + change}
        length = program.tensors[self.length]
        whole = length.reshape([1] * stored.ndim) if length.ndim == 0 else length
        axes = [axis for axis, size in enumerate(whole.shape) if size == 1]

        def kept_norm(weight: Tensor) -> Tensor:
            for axis, sets in coupling.axes[self.name].items():
                if axis in axes:
                    gate = spread(kept, sets, True).to(weight)
                    weight = weight * gate.view(-1, *[1] * (weight.ndim - 1 - axis))
            return weight.square().sum(axes, keepdim=True).sqrt()

        weight = stored * whole / kept_norm(stored) + change
        return {self.name: weight, self.length: kept_norm(weight).reshape(length.shape)}
