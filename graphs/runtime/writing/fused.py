"""A step's operators, as ONNX Runtime's own kernels. These can be exported, and not run."""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.onnx.ops import symbolic, symbolic_multi_out

from graphs.ir.generation import operators
from graphs.ir.program import Program


def is_fused(width: int) -> bool:
    """Whether the kernel for attention with a cache takes heads of this width."""
    return not width % 8


def with_fused_kernels(program: Program) -> Program:
    ops = (
        replace(op, target=_TWINS[op.target]) if op.target in _TWINS else op for op in program.ops
    )
    return replace(program, ops=tuple(ops))


def _joined(x: Tensor) -> Tensor:
    """(N, S, H d). It undoes the transpose that made the heads, and the export drops both."""
    return x.transpose(1, 2).flatten(2)


def _split(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(2, (heads, -1)).transpose(1, 2)


def _kernel(name: str, operands: Any, attributes: dict[str, Any]) -> Tensor:
    """Its result is shaped like its first operand."""
    like = {"dtype": operands[0].dtype, "shape": operands[0].shape}
    return symbolic(f"com.microsoft::{name}", operands, attributes, **like, version=1)


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    heads, operands = operator.index(query.shape[1]), list[Any]([_joined(query), key, value])
    if bias is not None:
        operands += [None, None, bias.expand(-1, -1, query.shape[2], key.shape[2])]
    return _split(
        _kernel("MultiHeadAttention", operands, {"num_heads": heads, "scale": scale}), heads
    )


def _attend_with_past(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    scale: float,
    past: tuple[Tensor, Tensor],
    places: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """The kernel knows padding only on the right, so it is told of none, and the bias masks it."""
    samples, heads, new, width = query.shape
    if not is_fused(width):
        return operators.attend_with_past(query, key, value, bias, scale, past, places)
    last = places[-1].int()
    operands: list[Any] = [
        *map(_joined, (query, key, value)),
        *past,
        last.expand(samples),
        last + 1,
    ]
    if bias is not None:
        operands += [None, None, None, bias.expand(-1, -1, new, -1)]
    counts = {"num_heads": heads, "kv_num_heads": key.shape[1]}
    attributes: dict[str, Any] = {name: operator.index(n) for name, n in counts.items()}
    kept = (samples, key.shape[1], past[0].shape[2] + new, width)
    output, keys, values = symbolic_multi_out(
        "com.microsoft::GroupQueryAttention",
        operands,
        attributes | {"scale": scale},
        dtypes=(query.dtype,) * 3,
        shapes=(operands[0].shape, kept, kept),
        version=1,
    )
    return _split(output, heads), keys, values


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor) -> Tensor:
    heads = operator.index(x.shape[1])
    return _split(_kernel("RotaryEmbedding", (_joined(x), positions, cos, sin), {}), heads)


def _norm(x: Tensor, epsilon: float) -> Tensor:
    operands, attributes = (x, torch.ones(x.shape[-1])), {"epsilon": epsilon}
    name = "SimplifiedLayerNormalization"
    return symbolic(name, operands, dict(attributes), dtype=x.dtype, shape=x.shape)


_TWINS: dict[Callable[..., Any], Callable[..., Any]] = {
    operators.attend: _attend,
    operators.attend_with_past: _attend_with_past,
    operators.rotate: _rotate,
    operators.root_mean_square_norm: _norm,
}
