"""Where the channels lie in a convolution, a linear layer and a batch norm."""

from dataclasses import dataclass

from torch import Tensor

from graphs.ir.kinds import CONVOLUTIONS, MATRIX_PRODUCTS, TRANSPOSED_CONVOLUTIONS
from graphs.ir.program import Op, Program


@dataclass(frozen=True)
class WeightLayout:
    """Describes an operator whose arguments start with (input, weight, bias)."""

    channel_axis: int
    """Of the input and the output, counted from the end."""
    transposed: bool = False
    groups: int = 1

    @property
    def filter_axis(self) -> int:
        """The weight's axis of output channels."""
        return int(self.transposed)


def weight_layout(op: Op, program: Program) -> WeightLayout | None:
    """The layout of a convolution or linear layer with fixed weights, or None for other ops."""
    convolves = op.kind in CONVOLUTIONS | TRANSPOSED_CONVOLUTIONS
    if not (convolves or op.kind in MATRIX_PRODUCTS) or op.args[1].name in program.activations:
        return None
    rank = program.example(op.args[1]).ndim
    if convolves:
        return WeightLayout(1 - rank, op.kind in TRANSPOSED_CONVOLUTIONS, op.argument("groups"))
    return WeightLayout(-1, op.kind == "linear_t") if rank == 2 else None


def batch_norm_scale(op: Op, program: Program) -> Tensor | None:
    """gamma / sqrt(variance + eps), shape (C,), if `op` is a batch norm with stored statistics."""
    if op.kind != "batch_norm" or not all(name in program.tensors for name in op.reads[1:]):
        return None
    scale = (program.tensors[op.argument("running_var").name] + op.argument("eps")).rsqrt()
    gamma = op.argument("weight")
    return scale if gamma is None else scale * program.tensors[gamma.name]
