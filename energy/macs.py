"""Multiply-accumulates of one operator."""

import math
from typing import Any

from graphs import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS, Op

_PRODUCTS = {"matmul": 0, "mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "linear": 0}
"""Matrix products, and the position of their left operand."""


def count_macs(op: Op, args: tuple[Any, ...], output: Any) -> int:
    """MACs for the whole batch. Only shapes are read, so meta tensors serve."""
    if op.kind in CONVOLUTIONS:
        return output.numel() * math.prod(args[1].shape[1:])
    if op.kind in TRANSPOSED_CONVOLUTIONS:
        return args[0].numel() * math.prod(args[1].shape[1:])
    if op.kind in _PRODUCTS:
        return output.numel() * args[_PRODUCTS[op.kind]].shape[-1]
    if op.kind == "scaled_dot_product_attention":
        query, key = args[:2]
        return (query.numel() + output.numel()) * key.shape[-2]
    if op.kind in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        steps = math.prod(args[0].shape[:-1])
        return steps * sum(weight.numel() for weight in args[2] if weight.ndim == 2)
    return 0
