"""One spelling for operators that export, or users, write in several ways."""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from graphs.ir.program import Op, Program
from graphs.ir.tracing.purity import pure_twin
from graphs.ir.tracing.recurrences import recurrent_call

aten = torch.ops.aten
_DROPOUTS = [
    getattr(aten, f"{kind}dropout{end}").default for kind in ("", "feature_") for end in ("", "_")
]


def is_batch_norm(node: Any) -> bool:
    return getattr(node, "target", None) is aten._native_batch_norm_legit_no_training.default


def is_identity(node: fx.Node) -> bool:
    """Among pure operators, a copy is its source. Dropout in eval mode is one."""
    if node.target in _DROPOUTS:
        return not node.args[2]
    return node.target in (aten.clone.default, aten.alias.default, aten.contiguous.default)


def canonical_call(node: fx.Node) -> tuple[str, Any, tuple[Any, ...], dict[str, Any]]:
    """The kind, the function, every positional argument and the keywords of a node."""
    target: Any = node.target
    args, kwargs = node.args, dict(node.kwargs)
    if target is operator.getitem and is_batch_norm(args[0]):
        # Export splits batch norm into a call with three results and a pick of the first.
        *operands, momentum, eps = args[0].args  # type: ignore[union-attr]
        target, args = aten.batch_norm.default, (*operands, False, momentum, eps, True)
    elif target is torch.ops.gnnprune.recurrence.default:
        target, args, kwargs = recurrent_call(args)
    elif target in (aten.view.default, aten._unsafe_view.default):
        # A view fails on the channels-last tensors that the runner feeds.
        target = aten.reshape.default
    if isinstance(target, torch._ops.OpOverload):
        target = pure_twin(target) if target._schema.is_mutable else target
        omitted = [item for item in target._schema.arguments[len(args) :] if not item.kwarg_only]
        args = (*args, *(kwargs.pop(item.name, item.default_value) for item in omitted))
    kind = target.__name__.split(".")[0]
    return kind, copy_into if target is aten.copy.default else target, args, kwargs


def copy_into(destination: Tensor, source: Tensor, non_blocking: bool) -> Tensor:
    """What an in-place write leaves behind. ATen's own pure `copy` has no gradient."""
    return source.to(destination.dtype).expand_as(destination)


def with_plain_weights(program: Program) -> Program:
    """Products with a stored matrix become layers, so that they are refitted and quantized too."""
    return program.with_ops(_as_layer(op, program) for op in program.ops)


def _as_layer(op: Op, program: Program) -> Op:
    if op.kind in ("matmul", "mm"):
        x, weight, bias = *op.args, None
    elif op.kind == "addmm" and not op.kwargs and program.example(op.args[0]).ndim == 1:
        bias, x, weight = op.args
    else:
        return op
    fixed = weight.name not in program.activations and program.example(weight).ndim == 2
    if not fixed or x.name not in program.activations:
        return op
    maker = program.producer(weight.name)
    if maker and _transposes(maker):
        args = (x, maker.args[0], bias)
        return replace(op, kind="linear", target=aten.linear.default, args=args)
    return replace(op, kind="linear_t", target=linear_t, args=(x, weight, bias))


def _transposes(op: Op) -> bool:
    swaps = op.kind == "transpose" and (op.args[1] - op.args[2]) % 2 == 1
    return swaps or op.kind == "t" or (op.kind == "permute" and op.args[1][0] % 2 == 1)


def linear_t(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A linear layer whose weight is stored as (in, out)."""
    return x @ weight if bias is None else x @ weight + bias
