"""Tables of measured layer times: made here and cached, or made on another machine by the kit."""

import base64
import hashlib
import math
import os
import statistics
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from graphs.ir.program import Program
from graphs.ir.signature import Signature
from graphs.ir.tracing.capture import capture
from graphs.runtime import kit
from graphs.runtime.onnx_files import Runtime
from graphs.runtime.probes import Probe, probes_of
from graphs.runtime.timing import Bench, device_clock
from mlbase.batches import Batch
from mlbase.data.sampling import with_largest_samples
from mlbase.errors import InputError
from mlbase.io.files import read_json, reading, write_json
from mlbase.io.ownership import check_writable
from mlbase.io.writing import staged
from mlbase.modules import working_copy
from mlbase.progress import track

KIT_FILES = ("kit.py", kit.PROBES_FILE, kit.ORIGINAL_FILE, kit.SAMPLE_FILE)
_TORCH_RUNS = 12
_PROBES_AT_ONCE = 16
_COMPARED_SAMPLES = 16
_NOISE = 1.2
# A machine's speed changes with its load. So this layer is timed beside all else, and every time is
# scaled to the speed that the machine had when the cache was begun.
_REFERENCE = Probe(64, 64, 1, (28, 28), (3, 3), (1, 1), (1, 1), (1, 1))

WidthCost = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From input and output widths to milliseconds."""


@dataclass(frozen=True)
class LatencyTable:
    """Milliseconds a call, for each probe by name and for the `whole` original network, in float
    or as an `integer` file. If it was made here, on a `bench`, other layers can be timed too."""

    machine: str
    batch: int
    whole_ms: float
    layer_ms: dict[str, float]
    integer: bool = False
    bench: Bench | None = None

    @classmethod
    def read(cls, path: str | Path, batch: int = 1) -> "LatencyTable":
        """A `batch` other than the default must be the table's own."""
        content = read_json(Path(path))
        with reading(Path(path)):
            layers = {name: float(ms) for name, ms in dict(content["layer_ms"]).items()}
            machine = f"{content['machine']}, {content['threads']} thread(s)"
            table = cls(machine, int(content["batch"]), float(content["whole_ms"]), layers)
        if not table.whole_ms or not all(
            0 <= t < math.inf for t in (table.whole_ms, *layers.values())
        ):
            raise InputError(f"{path} holds a time that cannot be a measurement.")
        if batch not in (1, table.batch):
            raise InputError(f"{path} was measured at batch {table.batch}.")
        return table

    def check_covers(self, program: Program) -> None:
        if missing := probes_of(program, self.batch, self.integer).keys() - self.layer_ms.keys():
            raise InputError(
                f"The latency table was made for another network or input size: it lacks "
                f"{min(missing)}. Make a kit for this one with `gnnprune kit`."
            )

    def times(self, layers: Sequence[Probe]) -> list[float]:
        """Of layers that are given for one sample and in float."""
        assert self.bench
        probes = [replace(x, rows=x.rows * self.batch, integer=self.integer) for x in layers]
        if missing := [x for x in probes if x.name not in self.layer_ms]:
            self.layer_ms.update(_time_layers(missing, self.bench))
        return [self.layer_ms[x.name] for x in probes]

    def cost_of(self, layer: Probe) -> WidthCost:
        """Bilinear between the measured widths, and level below the narrowest."""
        across, down = layer.widths
        times = np.reshape([self.layer_ms[probe.name] for probe in layer.grid()], (len(across), -1))
        # Noise must not make a narrower layer look slower than a wider one. Some really are, since
        # they fall off a fast kernel.
        level = np.minimum.accumulate(np.minimum.accumulate(times[::-1, ::-1], 0), 1)[::-1, ::-1]
        times = np.where(times > _NOISE * level, times, level)

        def shares(widths: np.ndarray, grid: list[int]) -> np.ndarray:
            return np.stack([np.interp(widths, grid, corner) for corner in np.eye(len(grid))], -1)

        def cost(inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
            return (shares(inputs, across) @ times * shares(outputs, down)).sum(-1)

        return cost


def measure_table(
    program: Program, bench: Bench, whole: kit.Stopwatch, integer: bool = False
) -> LatencyTable:
    known = _time_layers([_REFERENCE, *probes_of(program, bench.batch, integer).values()], bench)
    timing, reference = kit.time_interleaved([whole, lambda: _time_now([], bench)[_REFERENCE.name]])
    whole_ms = timing.median * bench.batch * known[_REFERENCE.name] / reference.median
    return LatencyTable(_machine(bench), bench.batch, whole_ms, known, integer, bench)


def _machine(bench: Bench) -> str:
    version = Runtime.version if bench.runtime == "onnxruntime" else torch.__version__
    on_gpu = bench.device.type == "cuda"
    processor = torch.cuda.get_device_name(bench.device) if on_gpu else kit.describe_processor()
    return f"{processor}, {bench}, version {version}"


def _time_layers(probes: Iterable[Probe], bench: Bench) -> dict[str, float]:
    """Probes that this machine has timed before come from the user's cache folder."""
    machine, known = _machine(bench), dict[str, float]()
    with _optional_cache():
        if (path := _cache_file(machine)).exists():
            with reading(path):
                known = {name: float(ms) for name, ms in read_json(path)["layer_ms"].items()}
    missing = [probe for probe in dict.fromkeys(probes) if probe.name not in known]
    for start in track(range(0, len(missing), _PROBES_AT_ONCE), "timing layers"):
        times = _time_now(missing[start : start + _PROBES_AT_ONCE], bench)
        scale = known.get(_REFERENCE.name, times[_REFERENCE.name]) / times[_REFERENCE.name]
        known |= {name: scale * ms for name, ms in times.items()}
    if missing:
        with _optional_cache():
            write_json(_cache_file(machine), {"machine": machine, "layer_ms": known})
    return known


def _time_now(probes: Sequence[Probe], bench: Bench) -> dict[str, float]:
    """These and the reference."""
    named = {probe.name: probe for probe in (_REFERENCE, *probes)}
    if bench.runtime == "onnxruntime":
        return kit.time_probes({name: x.to_onnx() for name, x in named.items()}, threads=1)
    return {name: _time_in_torch(x, bench.device) for name, x in named.items()}


def _cache_file(machine: str) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    # Virtual machines hide the processor's model, but not its vector width.
    identity = f"{machine} {torch.backends.cpu.get_cpu_capability()}".encode()
    return home / "gnnprune" / f"latency-{hashlib.sha256(identity).hexdigest()[:16]}.json"


@contextmanager
def _optional_cache() -> Iterator[None]:
    """The cache only saves time. A user with no home folder gets a RuntimeError from pathlib."""
    try:
        yield
    except (OSError, InputError, RuntimeError) as error:
        warnings.warn(f"Layer times are measured afresh, with no cache: {error}", stacklevel=1)


def _time_in_torch(probe: Probe, device: torch.device) -> float:
    stopwatch = device_clock(probe.to_torch(device), device, 1)
    return statistics.median([stopwatch() for _ in range(_TORCH_RUNS)][2:])


def write_kit(folder: Path, model: nn.Module, sample: Sequence[Batch], batch: int) -> None:
    """A folder in which `kit.py` runs. It holds a few of the sample's inputs."""
    check_writable(folder, KIT_FILES)
    program = capture(working_copy(model), Signature.of(sample))
    probes = {
        n: base64.b64encode(p.to_onnx()).decode() for n, p in probes_of(program, batch).items()
    }
    batches = {
        "timed": program.signature.example.resized(batch),
        "compared": with_largest_samples(sample).take(slice(_COMPARED_SAMPLES)),
    }
    arrays = {
        f"{use}_{index}": tensor.cpu().numpy()
        for use, inputs in batches.items()
        for index, tensor in enumerate(inputs.inputs)
    }
    with staged(folder, KIT_FILES[0]) as scratch:
        Runtime.write(model, program.signature, scratch / kit.ORIGINAL_FILE)
        write_json(scratch / kit.PROBES_FILE, {"batch": batch, "probes": probes})
        np.savez_compressed(scratch / kit.SAMPLE_FILE, allow_pickle=False, **arrays)
        (scratch / KIT_FILES[0]).write_bytes(Path(kit.__file__).read_bytes())
