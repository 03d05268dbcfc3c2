"""Fitting a calibration sample to bounded memory."""

import shutil
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import IO, Self

import torch

from graphs.ir.program import Program
from graphs.ir.runner import Execution
from trainloop.batches import Batch, tensors_in
from trainloop.sampling import first_samples, split

_BACKWARD_BYTES = 1.5 * 2**30
_CACHE_BYTES = 2**29
# A loss makes about this many, which matters where each token has a score for every word.
_OUTPUT_COPIES = 8


def micro_batches(program: Program, sample: Sequence[Batch]) -> list[Batch]:
    """The sample, in batches whose activations all fit in memory for a backward pass."""
    if program.fixed_batch:
        size = len(program.signature.example)
        return [batch.resized(size) for batch in split(sample, size)]
    names = [*program.activations, *_OUTPUT_COPIES * list(program.output_names)]
    size = int(_BACKWARD_BYTES / _bytes_per_sample(program, names))
    return split(sample, max(2, size))


def cacheable(program: Program, sample: Sequence[Batch]) -> list[Batch]:
    """As much of the sample as memory can hold paused at any operator."""
    return _fitting(_CACHE_BYTES, program, sample)


class PausedRuns:
    """For each batch, a run that is paused somewhere in the program, at first at its start.

    Those that do not fit in memory wait in temporary files, so a layer-by-layer method can use
    the whole sample in a time that is linear in depth.
    """

    def __init__(self, program: Program, sample: Sequence[Batch]) -> None:
        self._program, self._sample = program, sample
        self._runs: dict[int, Execution] = {}
        self._held: dict[int, int] = {}
        self._files: dict[int, IO[bytes]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for file in self._files.values():
            file.close()

    def __getitem__(self, index: int) -> Execution:
        if index not in self._runs:
            return Execution.start(self._program, self._sample[index])
        if file := self._files.get(index):
            file.seek(0)
            return replace(self._runs[index], values=torch.load(file, weights_only=True))
        return self._runs[index]

    def __setitem__(self, index: int, run: Execution) -> None:
        if file := self._files.pop(index, None):
            file.close()
        self._held[index] = sum(tensor.nbytes for tensor in tensors_in(run.values))
        if sum(self._held.values()) > _CACHE_BYTES:
            self._files[index] = file = tempfile.TemporaryFile()  # noqa: SIM115 - see __exit__
            torch.save(run.values, file)
            self._held[index], run = 0, replace(run, values={})
        self._runs[index] = run


def pausable(program: Program, sample: Sequence[Batch]) -> list[Batch]:
    """The sample, unless two `PausedRuns` of it could take over half of the free disk."""
    folder = tempfile.gettempdir()
    fitting = _fitting(_CACHE_BYTES + shutil.disk_usage(folder).free / 4, program, sample)
    if (used := sum(map(len, fitting))) < (given := sum(map(len, sample))):
        warnings.warn(
            f"{folder} has room for the activations of only {used:,} of the {given:,} calibration "
            "samples, so layers are fitted on those. Set TMPDIR to a folder with more room.",
            stacklevel=2,
        )
    return fitting


def _fitting(room: float, program: Program, sample: Sequence[Batch]) -> list[Batch]:
    live, peak = set(program.inputs), 1.0
    for op in program.ops:
        if op.name in program.activations:
            live.add(op.name)
        live.difference_update(program.last_reads[op.name])
        peak = max(peak, _bytes_per_sample(program, live))
    # A multiple of 8 cuts no batch short whose size is fixed.
    return first_samples(sample, 8 * max(1, int(room / peak / 8)))


def _bytes_per_sample(program: Program, names: Iterable[str]) -> float:
    examples = tensors_in([program.examples[name] for name in names])
    return sum(tensor.nbytes for tensor in examples) / len(program.signature.example)
