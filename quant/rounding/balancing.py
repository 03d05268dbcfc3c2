"""Giving the channels between two convolutions the same range, where nothing else lies between.

They share one grid, on which a small channel would get only a few steps. With no activation in the
way, dividing a channel by its range and multiplying the next weights by it changes nothing else.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graphs.ir.kinds import CONVOLUTIONS
from graphs.ir.program import Op, Program
from graphs.ir.runner import quickly, run
from mlbase.batches import Batch
from mlbase.data.sampling import first_samples

_SAMPLES = 32
# Of the largest range. A dead channel has none to go by.
_LEAST_RANGE = 1e-4


@torch.no_grad()
def balanced(folded: Program, sample: Sequence[Batch]) -> Program:
    """Its convolutions have biases, as `fold` leaves them."""

    def is_plain(op: Op | None) -> bool:
        return bool(
            op and op.kind in CONVOLUTIONS and all(folded.owns(op, x) for x in op.args[1:3])
        )

    readers = ((op.name, folded.only_user(op.name)) for op in folded.ops if is_plain(op))
    if not (pairs := {name: x for name, x in readers if x and is_plain(x)}):
        return folded
    ranges, tensors = dict[str, Tensor](), dict(folded.tensors)

    def note(op: Op, args: tuple[Any, ...], output: Tensor) -> None:
        if op.name in pairs:
            own = output.movedim(1 - args[1].ndim, 0).flatten(1).nan_to_num(0, 0, 0).abs().amax(1)
            ranges[op.name] = own.maximum(ranges.get(op.name, own))

    for batch in first_samples(sample, _SAMPLES):
        run(folded, batch, quickly, note)
    for name, reader in pairs.items():
        scale = (ranges[name] / (ranges[name].max() + 1e-30)).clamp_min(_LEAST_RANGE)
        for own in folded.op(name).args[1:3]:
            tensors[own.name] = (tensors[own.name].movedim(0, -1) / scale).movedim(-1, 0)
        weight, groups = tensors[reader.args[1].name], reader.argument("groups")
        by_filter = scale.view(groups, -1).repeat_interleave(len(weight) // groups, 0)
        tensors[reader.args[1].name] = weight * by_filter[(..., *[None] * (weight.ndim - 2))]
    return folded.with_tensors(tensors)
