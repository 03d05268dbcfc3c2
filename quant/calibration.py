"""The ranges of activations."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from graphs import Execution, Op, Program
from quant.rounding import activation_grid
from trainloop import Batch, track

# Attention masks stand in for minus infinity with values like these.
_MASK_MAGNITUDE = 1e4


@torch.no_grad()
def calibrate(
    program: Program, names: Collection[str], sample: Sequence[Batch]
) -> dict[str, tuple[Tensor, Tensor]]:
    """The scale and zero point of each named value. One that holds a mask is left out.

    A range is the mean of each batch's extremes, so that one outlier does not coarsen the grid.
    """
    extremes = defaultdict(list)
    wanted = set(names)

    def observe(name: str, value: Any) -> None:
        if name in wanted:
            extremes[name].append(torch.stack([value.min(), value.max()]))

    def after(op: Op, _: tuple[Any, ...], output: Any) -> None:
        observe(op.name, output)

    for batch in track(sample, "calibrating"):
        start = Execution.start(program, batch)
        for name, value in start.values.items():
            observe(name, value)
        start.advance(program, hook=after)
    grids = {}
    for name in names:
        seen = torch.stack(extremes[name])
        if name in program.inputs or seen.min() > -_MASK_MAGNITUDE:
            grids[name] = activation_grid(*seen.mean(0))
    return grids
