"""The ranges of activations."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import torch
from torch import Tensor
from torch.utils._pytree import tree_structure

from graphs.ir.kinds import NORMS, SOFTMAXES
from graphs.ir.module import ProgramModule
from graphs.ir.padding import real_rows
from graphs.ir.program import Program, Ref
from graphs.ir.runner import Execution, quickly
from graphs.ir.tracing.agreement import output_if_it_runs
from graphs.ir.tracing.resizing import axis_groups, with_size
from mlbase.batches import Batch, tensors_in
from mlbase.progress import track
from quant.network.grids import ACTIVATION_BITS, activation_grid, quantize

# Attention masks stand in for minus infinity with values like these.
_MASK_MAGNITUDE = 1e4
_VALUES_PER_BATCH = 1024
# Halfway from a value that stays as it is to one that doubles with the input's size.
_GROWTH = 1.5
_COUNTING = {"arange", "linspace", "cumsum", "sum"}
_BOUNDED = {"embedding", "sin", "cos", "sigmoid", "tanh", *SOFTMAXES, *NORMS} - {"batch_norm"}


@dataclass(frozen=True)
class ActivationRange:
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
            value = (execution := execution.advance(program, stop, quickly)).values[name]
            # Values that are no numbers stay in, so that they rule a grid out.
            numbers = value.nan_to_num(0, 0, 0) if not value.sum().isfinite() else value
            real = real_rows(program, batch, name, -1, numbers) if value.ndim > 1 else None
            if (value := value if real is None else value[real]).numel():
                yield name, value


@torch.no_grad()
def calibrate(
    program: Program, names: Collection[str], sample: Sequence[Batch]
) -> dict[str, ActivationRange]:
    """The range of each named value, without padding. One that holds a mask or NaN is left out."""
    # Made at once, since small tensors that outlive large ones would split up the heap.
    device = Execution.start(program, sample[0]).device
    noted = {name: torch.empty(len(sample), 2 + _VALUES_PER_BATCH, device=device) for name in names}
    counts = Counter[str]()
    for name, value in counted_values(program, names, track(sample, "calibrating")):
        places = torch.randint(value.numel(), (_VALUES_PER_BATCH,), device=value.device)
        ends = torch.stack([value.amin(), value.amax()])
        noted[name][counts[name]] = torch.cat([ends, value.flatten()[places]])
        counts[name] += 1
    ranges = {}
    for name, count in counts.items():
        (low, high), values = noted[name][:count, :2].T, noted[name][:count, 2:]
        is_mask = name not in program.inputs and low.min() <= -_MASK_MAGNITUDE
        if not is_mask and (high - low).isfinite().all():
            # A batch may send an expert a single row, whose extremes say little.
            span = (low.min(), high.max()) if name in program.routed else (low.mean(), high.mean())
            ranges[name] = ActivationRange(*span, values.flatten())
    return ranges


@torch.no_grad()
def growing_values(
    program: Program, ranges: Mapping[str, ActivationRange], batch: Batch
) -> list[str]:
    """The values that outgrow their range on a larger input, as positions in an image do.

    One sample is stretched to twice its size along each free axis, which adds nothing else to it.
    """
    counts = _made_by_counting(program)
    ranges = {name: own for name, own in ranges.items() if name in counts}
    batch = program.signature.arrange(batch.args, batch.kwargs).resized(1)
    if not (ranges and (groups := axis_groups(batch, program.signature.other_free_axes))):
        return []
    outputs = tuple(map(Ref, ranges))
    structure = tree_structure(outputs)
    probe = ProgramModule(replace(program, outputs=outputs, output_structure=structure))

    def spans(batch: Batch) -> Tensor | None:
        if (values := output_if_it_runs(probe, batch)) is None:
            return None
        ends = (torch.cat([x.flatten(), x.new_zeros(1)]).aminmax() for x in values)
        return torch.stack([high - low for low, high in ends])

    if (usual := spans(batch)) is None:
        return []
    covered = torch.stack([x.high.clamp_min(0) - x.low.clamp_max(0) for x in ranges.values()])
    grows = torch.zeros_like(covered, dtype=torch.bool)
    for axes, size in groups:
        if (larger := spans(with_size(batch, axes, 2 * size))) is not None:
            grows |= larger > _GROWTH * usual.maximum(covered)
    return list(compress(ranges, grows.tolist()))


def _made_by_counting(program: Program) -> set[str]:
    """The values that positions or sums reach, with nothing on the way that bounds them."""
    names = set[str]()
    for op in program.ops:
        has_numbers = any(x.dtype != torch.bool for x in tensors_in(program.examples[op.name]))
        is_reached = op.kind in _COUNTING or names.intersection(op.reads)
        if is_reached and has_numbers and op.kind not in _BOUNDED:
            names.add(op.name)
    return names
