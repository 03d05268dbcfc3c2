"""Evening out the ranges of the channels between convolutions.

They share one grid, on which a small channel would get only a few steps. Where nothing but a ReLU
or a pool lies between, dividing a channel by s > 0 and multiplying the next weights by s changes
nothing else. With nothing at all between, as in factors, s is the channel's range. Behind a ReLU
most channels are sparse, and a few samples do not show their ranges. There only the largest tenth
shrink, and halfway, since the weights that read them grow.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graphs.ir.kinds import CONVOLUTIONS, POOLS
from graphs.ir.program import Op, Program
from graphs.ir.runner import quickly, run
from mlbase.batches import Batch
from mlbase.data.sampling import first_samples

_SAMPLES = 32
# Of the largest range. A dead channel has none to go by.
_LEAST_RANGE = 1e-4
_USUAL_SHARE = 0.9
_PASSING = {"relu", "leaky_relu", *POOLS}


@torch.no_grad()
def balanced(folded: Program, sample: Sequence[Batch], *, past_relus: bool) -> Program:
    """Its convolutions have biases, as `fold` leaves them. Going `past_relus` spares the
    activations at the weights' cost, which pays only if those have 8 bits."""
    links = {op.name: _link(op, folded, past_relus) for op in folded.ops if _is_plain(op, folded)}
    if not (ends := {end: name for name, end in links.items() if end}):
        return folded
    ranges, tensors = dict[str, Tensor](), dict(folded.tensors)

    def note(op: Op, _: Any, output: Tensor) -> None:
        if op.name in ends:
            axis = 1 - tensors[folded.op(ends[op.name]).args[1].name].ndim
            own = output.movedim(axis, 0).flatten(1).nan_to_num(0, 0, 0).abs().amax(1)
            ranges[op.name] = own.maximum(ranges.get(op.name, own))

    for batch in first_samples(sample, _SAMPLES):
        run(folded, batch, quickly, note)
    for end, name in ends.items():
        scale = (ranges[end] / (ranges[end].max() + 1e-30)).clamp_min(_LEAST_RANGE)
        if end != name:
            scale = (scale / float(scale.cpu().quantile(_USUAL_SHARE))).clamp_min(1).sqrt()
        for own in folded.op(name).args[1:3]:
            tensors[own.name] = (tensors[own.name].movedim(0, -1) / scale).movedim(-1, 0)
        for reader in folded.users[end]:
            weight, groups = tensors[reader.args[1].name], reader.argument("groups")
            by_filter = scale.view(groups, -1).repeat_interleave(len(weight) // groups, 0)
            tensors[reader.args[1].name] = weight * by_filter[(..., *[None] * (weight.ndim - 2))]
    return folded.with_tensors(tensors)


def _is_plain(op: Op, program: Program) -> bool:
    return op.kind in CONVOLUTIONS and all(program.owns(op, x) for x in op.args[1:3])


def _link(writer: Op, program: Program, past_relus: bool) -> str | None:
    """The value that carries the convolution's channels to others of its kind, and to no more."""
    name = writer.name
    while past_relus and (op := program.only_user(name)) and op.kind in _PASSING:
        # A pool of another rank would mix channels.
        if op.kind in POOLS and op.kind[-2:] != writer.kind[-2:]:
            return None
        name = op.name
    readers = program.users[name]
    is_closed = all(x.kind == writer.kind and _is_plain(x, program) for x in readers)
    return name if readers and is_closed and name not in program.output_names else None
