"""The new tokens' rows of a value that follows from positions.

A mask has a row and a column for every token, so making all of it at each step would take time in
the square of the length. The choice of rows therefore moves back, towards the count of positions.
"""

import sys
from collections.abc import Callable
from dataclasses import replace

import torch

from graphs.ir.generation.flow import Flow
from graphs.ir.kinds import COPIES, UNTAGGED_POINTWISE
from graphs.ir.program import Op, Ref, substitute

_BROADCASTING = COPIES | UNTAGGED_POINTWISE | {"zeros_like", "ones_like", "full_like", "expand"}


def of_rows(flow: Flow, op: Op, axis: int, rows: Callable[[Ref, int], Ref]) -> Op | None:
    """The operator on some `rows` of its operands, if that gives those of its result's `axis`."""
    rank, is_tagged = (
        len(flow.shapes[op.name]),
        torch.Tag.pointwise in getattr(op.target, "tags", ()),
    )
    if is_tagged or op.kind in _BROADCASTING or (op.kind in ("min", "max") and op.reads[1:]):
        axes = {x: axis - rank + len(flow.shapes[x]) for x in op.reads if x in flow.shapes}
    elif op.kind == "unsqueeze":
        axes = {op.reads[0]: axis - (op.args[1] % rank < axis)}
    elif op.kind == "slice" and op.args[2:] == (0, sys.maxsize, 1):
        axes = {op.reads[0]: axis}
    elif op.kind == "permute":
        axes = {op.reads[0]: op.args[1][axis] % rank}
    elif op.kind == "embedding" and axis < rank - 1:
        axes = {op.args[1].name: axis}
    else:
        return None
    axes = {name: own for name, own in axes.items() if own in flow.token_axes(name)}
    if not axes:
        return None
    args = substitute(op.args, lambda x: rows(x, axes[x.name]) if x.name in axes else x)
    if op.kind == "expand":
        args = (args[0], [-1 if place == axis else n for place, n in enumerate(args[1])])
    return replace(op, args=args)
