"""Fitting a calibration sample to bounded memory."""

from collections.abc import Iterable, Sequence

from graphs.ir.program import Program
from trainloop import Batch, first_samples, split, tensors_in

_BACKWARD_BYTES = 1.5 * 2**30
_CACHE_BYTES = 2**29


def micro_batches(program: Program, sample: Sequence[Batch]) -> list[Batch]:
    """The sample, in batches whose activations all fit in memory for a backward pass."""
    if program.fixed_batch:
        size = len(program.signature.example)
        return [batch.resized(size) for batch in split(sample, size)]
    size = int(_BACKWARD_BYTES / _bytes_per_sample(program, program.activations))
    return split(sample, max(2, size))


def cacheable(program: Program, sample: Sequence[Batch]) -> list[Batch]:
    """As much of the sample as can be held paused at any operator."""
    live, peak = set(program.inputs), 1.0
    for op in program.ops:
        if op.name in program.activations:
            live.add(op.name)
        live.difference_update(program.last_reads[op.name])
        peak = max(peak, _bytes_per_sample(program, live))
    # A multiple of 8 cuts no batch short whose size is fixed.
    return first_samples(sample, 8 * max(1, int(_CACHE_BYTES / peak / 8)))


def _bytes_per_sample(program: Program, names: Iterable[str]) -> float:
    examples = tensors_in([program.examples[name] for name in names])
    return sum(tensor.nbytes for tensor in examples) / len(program.signature.example)
