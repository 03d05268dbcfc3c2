"""The ranges of activations."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graphs import Execution, Op, Program
from quant.network.grids import ACTIVATION_BITS, activation_grid, quantize
from trainloop import Batch, track

# Attention masks stand in for minus infinity with values like these.
_MASK_MAGNITUDE = 1e4
_VALUES_PER_BATCH = 1024


@dataclass(frozen=True)
class Range:
    """The mean of each batch's extremes, so that one outlier does not coarsen the grid, and a
    sample of the `values`."""

    low: Tensor
    high: Tensor
    values: Tensor

    def grid(self, bits: int = ACTIVATION_BITS) -> tuple[Tensor, Tensor]:
        """The scale and zero point. Below 8 bits, the range is clipped for the least error."""
        parts = torch.linspace(1, 0.1, 19 if bits < ACTIVATION_BITS else 1).tolist()
        grids = [activation_grid(part * self.low, part * self.high, bits) for part in parts]
        return min(
            grids,
            key=lambda g: float((quantize(self.values, g[0], g[1], bits) - self.values).norm()),
        )


@torch.no_grad()
def calibrate(
    program: Program, names: Collection[str], sample: Sequence[Batch]
) -> dict[str, Range]:
    """The range of each named value. One that holds a mask is left out."""
    extremes, values = defaultdict(list), defaultdict(list)
    wanted = set(names)

    def observe(name: str, value: Any) -> None:
        if name in wanted:
            extremes[name].append(torch.stack([value.amin(), value.amax()]))
            places = torch.randint(value.numel(), (_VALUES_PER_BATCH,), device=value.device)
            values[name].append(value.take(places))

    def after(op: Op, _: tuple[Any, ...], output: Any) -> None:
        observe(op.name, output)

    for batch in track(sample, "calibrating"):
        start = Execution.start(program, batch)
        for name, value in start.values.items():
            observe(name, value)
        start.advance(program, hook=after)
    ranges = {}
    for name, seen in extremes.items():
        low, high = torch.stack(seen).T
        if name in program.inputs or low.min() > -_MASK_MAGNITUDE:
            ranges[name] = Range(low.mean(), high.mean(), torch.cat(values[name]))
    return ranges
