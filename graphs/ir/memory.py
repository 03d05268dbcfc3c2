"""Fitting a calibration sample to bounded memory."""

import io
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import IO, Self

import torch

from graphs.ir.program import Program
from graphs.ir.runner import Execution
from mlbase.batches import Batch, tensors_in
from mlbase.data.sampling import first_samples, split

_BACKWARD_BYTES = 1.5 * 2**30
_CACHE_BYTES = 2**29
_GROUPS = 16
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
        # Neighbours share a file, so that few are open. It has no name, so a kill leaves nothing.
        self._newest: dict[int, IO[bytes]] = {}
        self._places: dict[int, tuple[IO[bytes], int, int]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for file in {*self._newest.values(), *(place[0] for place in self._places.values())}:
            file.close()

    def __getitem__(self, index: int) -> Execution:
        if index not in self._runs:
            return Execution.start(self._program, self._sample[index])
        if index in self._places:
            file, start, size = self._places[index]
            file.seek(start)
            values = torch.load(io.BytesIO(file.read(size)), weights_only=True)
            return replace(self._runs[index], values=values)
        return self._runs[index]

    def __setitem__(self, index: int, run: Execution) -> None:
        group = index * _GROUPS // len(self._sample)
        if index in self._places:
            # A file only grows. The next pass starts another, and closes this once it is through.
            file = self._places.pop(index)[0]
            if self._newest.get(group) is file:
                del self._newest[group]
            if all(place[0] is not file for place in self._places.values()):
                file.close()
        self._held[index] = sum(tensor.nbytes for tensor in tensors_in(run.values))
        if sum(self._held.values()) > _CACHE_BYTES:
            if group not in self._newest:
                self._newest[group] = tempfile.TemporaryFile()  # noqa: SIM115 - see __exit__
            # Straight to a file, torch would report a full disk as a RuntimeError.
            torch.save(run.values, content := io.BytesIO())
            file = self._newest[group]
            self._places[index] = (file, file.seek(0, io.SEEK_END), file.write(content.getbuffer()))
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
