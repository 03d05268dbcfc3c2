"""Fitting a calibration sample to bounded memory."""

import io
import shutil
import tempfile
import warnings
import weakref
from bisect import bisect_right
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from graphs.ir.program import Program
from mlbase.batches import Batch, tensors_in
from mlbase.data.sampling import first_samples, split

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
    """As much of the sample as memory can hold paused at any operator, beside its outputs."""
    size = _peak_bytes(program) + _bytes_per_sample(program, program.output_names)
    if program.fixed_batch:
        return list(sample[: max(1, int(_CACHE_BYTES / size) // len(sample[0]))])
    return first_samples(sample, max(2, int(_CACHE_BYTES / size)))


@dataclass(frozen=True)
class _Spilled:
    """A tensor that waits in a file: where it starts, its layout, and where it belongs."""

    start: int
    like: Tensor
    device: torch.device


class Store:
    """Nested tensors by key. What its `share` of the cache cannot hold waits in a temporary file.

    The file has no name, so a kill leaves nothing behind.
    """

    def __init__(self, share: float = 1.0) -> None:
        self._room = share * _CACHE_BYTES
        self._values: dict[Hashable, Any] = {}
        self._held: dict[Hashable, int] = {}
        # A key is written again in its own slot, so the file is no larger than what it holds.
        self._slots: dict[Hashable, range] = {}
        self._end = 0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._values

    def __getitem__(self, key: Hashable) -> Any:
        return tree_map_only(_Spilled, self._read, self._values[key])

    def get(self, key: Hashable, default: Any) -> Any:
        return self[key] if key in self._values else default

    def __setitem__(self, key: Hashable, value: Any) -> None:
        self.discard(key)
        size = sum(x.nbytes for x in tensors_in(value) if x.layout == torch.strided)
        if size <= self._room:
            self._values[key], self._held[key], self._room = value, size, self._room - size
            return
        if size > len(self._slots.get(key, ())):
            # Room to grow takes no disk until it is written.
            self._slots[key] = range(self._end, self._end + 2 * size)
            self._end += 2 * size
        self._file.seek(self._slots.get(key, range(0)).start)
        self._values[key] = tree_map_only(Tensor, self._write, value)

    def discard(self, key: Hashable) -> None:
        self._values.pop(key, None)
        self._room += self._held.pop(key, 0)

    @cached_property
    def _file(self) -> io.BufferedRandom:
        file = tempfile.TemporaryFile()  # noqa: SIM115 - it lasts as long as the store
        weakref.finalize(self, file.close)
        return cast(io.BufferedRandom, file)

    def _write(self, tensor: Tensor) -> Tensor | _Spilled:
        if tensor.layout != torch.strided or not tensor.numel():
            return tensor
        # This keeps the order of the axes in memory, and closes any gaps.
        like = torch.empty_like(tensor, device="meta")
        dense = tensor.detach().cpu()
        if dense.stride() != like.stride():
            dense = torch.empty_like(like, device="cpu").copy_(dense)
        spilled = _Spilled(self._file.tell(), like, tensor.device)
        self._file.write(_bytes_of(dense))
        return spilled

    def _read(self, spilled: _Spilled) -> Tensor:
        tensor = torch.empty_like(spilled.like, device="cpu")
        self._file.seek(spilled.start)
        self._file.readinto(_bytes_of(tensor))
        return tensor.to(spilled.device)


def pausable(program: Program, sample: Sequence[Batch], kept_bytes: float = 0) -> list[Batch]:
    """The first batches, as far as two paused runs of them fit half of the free disk, beside the
    `kept_bytes` that the whole sample would leave there."""
    folder, given = tempfile.gettempdir(), sum(map(len, sample))
    room = 2 * _CACHE_BYTES + shutil.disk_usage(folder).free / 2
    most = room / (2 * _peak_bytes(program) + kept_bytes / given)
    fitting = list(sample[: max(1, bisect_right(list(accumulate(map(len, sample))), most))])
    if (used := sum(map(len, fitting))) < given:
        warnings.warn(
            f"{folder} has room for the activations of only {used:,} of the {given:,} calibration "
            "samples, so layers are fitted on those. Set TMPDIR to a folder with more room.",
            stacklevel=2,
        )
    return fitting


def _bytes_of(dense: Tensor) -> memoryview:
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().data


def _peak_bytes(program: Program) -> float:
    """Per sample, of the values that are live at once."""
    live, peak = set(program.inputs), 1.0
    for op in program.ops:
        if op.name in program.activations:
            live.add(op.name)
        live.difference_update(program.last_reads[op.name])
        peak = max(peak, _bytes_per_sample(program, live))
    return peak


def _bytes_per_sample(program: Program, names: Iterable[str]) -> float:
    examples = tensors_in([program.examples[name] for name in names])
    return sum(tensor.nbytes for tensor in examples) / len(program.signature.example)
