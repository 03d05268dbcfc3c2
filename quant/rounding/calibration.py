"""The ranges of activations."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from graphs.ir.padding import real_rows
from graphs.ir.program import Program
from graphs.ir.runner import Execution
from quant.network.grids import ACTIVATION_BITS, activation_grid, quantize
from trainloop.batches import Batch
from trainloop.progress import track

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

    def grid(self, bits: int = ACTIVATION_BITS, symmetric: bool = False) -> tuple[Tensor, Tensor]:
        """The scale and zero point. Below 8 bits, the range is clipped for the least error."""
        parts = torch.linspace(1, 0.1, 19 if bits < ACTIVATION_BITS else 1).tolist()
        grids = [
            activation_grid(part * self.low, part * self.high, bits, symmetric) for part in parts
        ]
        return min(
            grids,
            key=lambda g: float((quantize(self.values, g[0], g[1], bits) - self.values).norm()),
        )


def counted_values(
    program: Program, names: Collection[str], batches: Iterable[Batch]
) -> Iterator[tuple[str, Tensor]]:
    """Each named value for each batch. One with padding comes as its real tokens (M, C)."""
    stops = sorted((program.position.get(name, -1) + 1, name) for name in names)
    for batch in batches if stops else ():
        execution = Execution.start(program, batch)
        for stop, name in stops:
            value = (execution := execution.advance(program, stop)).values[name]
            # Values that are no numbers stay in, so that they rule a grid out.
            numbers = value.nan_to_num(0, 0, 0) if not value.sum().isfinite() else value
            real = real_rows(program, batch, name, -1, numbers) if value.ndim > 1 else None
            if (value := value if real is None else value[real]).numel():
                yield name, value


@torch.no_grad()
def calibrate(
    program: Program, names: Collection[str], sample: Sequence[Batch]
) -> dict[str, Range]:
    """The range of each named value, without padding. One that holds a mask or NaN is left out."""
    extremes, values = defaultdict(list), defaultdict(list)
    for name, value in counted_values(program, names, track(sample, "calibrating")):
        extremes[name].append(torch.stack([value.amin(), value.amax()]))
        places = torch.randint(value.numel(), (_VALUES_PER_BATCH,), device=value.device)
        values[name].append(value.take(places))
    ranges = {}
    for name, seen in extremes.items():
        low, high = torch.stack(seen).T
        is_mask = name not in program.inputs and low.min() <= -_MASK_MAGNITUDE
        if not is_mask and (high - low).isfinite().all():
            # A batch may send an expert a single row, whose extremes say little.
            ends = (low.min(), high.max()) if name in program.routed else (low.mean(), high.mean())
            ranges[name] = Range(*ends, torch.cat(values[name]))
    return ranges
