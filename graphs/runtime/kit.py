"""Measure layer costs, and check a finished ONNX file, on the machine that will run it.

    python kit.py measure            writes table.json, for --latency-table
    python kit.py check model.onnx   compares its speed and outputs with the original's

This file needs only NumPy and ONNX Runtime. gnnprune times with the same functions.
"""

import argparse
import base64
import json
import platform
import re
import statistics
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime

Feed = Mapping[str, np.ndarray]
Stopwatch = Callable[[], float]
"""Runs a network once, and returns the milliseconds per sample."""

PROBES_FILE, ORIGINAL_FILE, SAMPLE_FILE = "probes.json", "original.onnx", "sample.npz"
_TABLE_KEYS = {"format", "machine", "threads", "batch", "whole_ms", "layer_ms"}
_ROUNDS = 15
_ROUND_MS = 30.0
_PROBE_MS = 6.0
_PROBE_PASSES = 2
_AT_THE_ENDS = re.compile("Reorder|^Transpose|uantizeLinear")
# Integer kernels round a little differently from float ones. Saturation is far beyond this.
_KERNEL_TOLERANCE = 0.15


class Timing(NamedTuple):
    """Milliseconds per sample: the median, and the distance between the quartiles."""

    median: float
    spread: float


def describe_processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return model[1] if model else platform.processor() or platform.machine()


def open_session(
    model: Path | bytes, threads: int = 1, *, exact: bool = False, **settings: Any
) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Every error that it would log is raised too.
    options.log_severity_level = 4
    # An idle session's threads would spin on the cores of the one whose turn it is.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.x64quantprecision", str(int(exact)))
    for name, value in settings.items():
        setattr(options, name, value)
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def stopwatch_of(
    forward: Callable[[], object], samples: int, now: Callable[[], float] = time.perf_counter
) -> Stopwatch:
    def measure() -> float:
        start = now()
        forward()
        return 1000 * (now() - start) / samples

    return measure


def clock_of(session: Any) -> Callable[[], float]:
    """On one thread, that thread's own time. Other programs interrupt a long call more often than
    a short one, which would swell a speed-up. Windows counts that time too coarsely."""
    is_alone = session.get_session_options().intra_op_num_threads == 1
    return time.thread_time if is_alone and sys.platform != "win32" else time.perf_counter


def session_stopwatch(session: Any, inputs: Sequence[np.ndarray], samples: int) -> Stopwatch:
    feed = _feed(session, inputs)
    return stopwatch_of(lambda: session.run(None, feed), samples, clock_of(session))


def time_interleaved(stopwatches: Sequence[Stopwatch]) -> list[Timing]:
    """After a warm-up they take turns, so that a change in load touches all alike."""
    repeats = []
    for stopwatch in stopwatches:
        stopwatch()
        start = time.perf_counter()
        stopwatch(), stopwatch()
        repeats.append(max(1, min(50, round(_ROUND_MS / 500 / (time.perf_counter() - start)))))
    times: list[list[float]] = [[] for _ in stopwatches]
    for _ in range(_ROUNDS):
        for stopwatch, count, seen in zip(stopwatches, repeats, times, strict=True):
            seen += [stopwatch() for _ in range(count)]
    quartiles = (statistics.quantiles(seen, n=4) for seen in times)
    return [Timing(median, high - low) for low, median, high in quartiles]


def time_probes(probes: Mapping[str, bytes], threads: int) -> dict[str, float]:
    """Each one-layer model's milliseconds a call, in the better of two passes."""
    passes = [
        {name: _time_kernel(model, threads) for name, model in probes.items()}
        for _ in range(_PROBE_PASSES)
    ]
    return {name: min(times[name] for times in passes) for name in probes}


def kernel_events(session: Any) -> list[dict[str, Any]]:
    """Ends the session's profile, and gives an event for each run of each kernel."""
    events = json.loads(Path(session.end_profiling()).read_text())
    return [event for event in events if event["name"].endswith("_kernel_time")]


def _time_kernel(model: bytes, threads: int) -> float:
    """Without the changes of layout and type around it, which a network pays at its ends."""
    with tempfile.TemporaryDirectory() as folder:
        prefix = str(Path(folder) / "profile")
        session = open_session(model, threads, enable_profiling=True, profile_file_prefix=prefix)
        feed = {"x": np.ones(session.get_inputs()[0].shape, np.float32)}
        stopwatch = stopwatch_of(lambda: session.run(None, feed), 1)
        runs = 2 + max(2, min(30, round(_PROBE_MS / min(stopwatch(), stopwatch()))))
        for _ in range(runs - 2):
            stopwatch()
        events = kernel_events(session)
    kernels: dict[str, list[int]] = {}
    for event in events:
        if not _AT_THE_ENDS.search(event["args"]["op_name"]):
            kernels.setdefault(event["name"], []).append(event["dur"])
    # Durations are whole microseconds, so the mean of the faster half is finer than a median.
    return sum(statistics.fmean(sorted(us)[: runs // 2]) for us in kernels.values()) / 1000


def _feed(session: Any, inputs: Sequence[np.ndarray]) -> Feed:
    return {slot.name: array for slot, array in zip(session.get_inputs(), inputs, strict=True)}


def _open_kit(folder: Path) -> tuple[dict[str, Any], list[np.ndarray], list[np.ndarray]]:
    """The kit's description, the inputs to time, and the inputs to compare outputs on."""
    with np.load(folder / SAMPLE_FILE) as arrays:
        timed, compared = ([arrays[n] for n in arrays if n.startswith(k)] for k in "tc")
    return json.loads((folder / PROBES_FILE).read_text()), timed, compared


def measure(folder: Path, threads: int) -> dict[str, Any]:
    kit, timed, _ = _open_kit(folder)
    original = open_session(folder / ORIGINAL_FILE, threads)
    [whole] = time_interleaved([session_stopwatch(original, timed, 1)])
    probes = {name: base64.b64decode(model) for name, model in kit["probes"].items()}
    return {
        "format": kit["format"],
        "machine": f"{describe_processor()}, ONNX Runtime {onnxruntime.__version__}",
        "threads": threads,
        "batch": kit["batch"],
        "whole_ms": whole.median,
        "layer_ms": time_probes(probes, threads),
    }


def check(folder: Path, model: Path, threads: int, max_latency: float | None) -> list[str]:
    """Print the comparison, and return what is wrong."""
    kit, timed, compared = _open_kit(folder)
    sessions = [open_session(path, threads) for path in (folder / ORIGINAL_FILE, model)]
    before, after = time_interleaved([session_stopwatch(s, timed, kit["batch"]) for s in sessions])
    print(f"Per sample at batch {kit['batch']} on {threads} thread(s), median and spread:")
    for name, timing in (("original", before), (model.name, after)):
        print(f"  {name}: {timing.median:.3f} ms, {timing.spread:.3f} ms")
    print(f"Speed-up: {before.median / after.median:.2f}")

    unfused = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    sessions.append(open_session(model, threads, graph_optimization_level=unfused))
    original, fast, plain = (s.run(None, _feed(s, compared))[0] for s in sessions)
    if fast.shape != original.shape:
        return [f"The output has shape {fast.shape}, and the original's {original.shape}."]
    print(f"Relative difference from the original's output: {_difference(fast, original):.3f}")
    if fast.ndim == 2:
        same = np.mean(fast.argmax(1) == original.argmax(1))
        print(f"Same top class as the original: {same:.0%} of {len(fast)} samples")

    problems = []
    if not _difference(fast, plain) <= _KERNEL_TOLERANCE:
        problems.append(
            "This machine's fast kernels give other outputs than its plain ones. Full-range int8 "
            "weights do that without VNNI: set the session option session.x64quantprecision to 1."
        )
    if max_latency and after.median > max_latency * before.median:
        problems.append(f"It takes {after.median / before.median:.3f} of the original's time.")
    return problems


def _difference(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) + 1e-30))


def _checksum(table: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(table).encode())


def _may_replace(path: Path) -> bool:
    """Only a table that nobody changed. This file runs alone, without gnnprune's own check."""
    if path.is_symlink() or not path.is_file():
        return not (path.is_symlink() or path.exists())
    if not (content := path.read_bytes()):
        return True
    try:
        table = dict(json.loads(content))
    except (ValueError, TypeError):
        return False
    stated = table.pop("crc32", None)
    return table.keys() == _TABLE_KEYS and stated in (None, _checksum(table))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=("measure", "check"))
    parser.add_argument("model", nargs="?", type=Path, help="the ONNX file to check")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--max-latency", type=float, help="fail above this fraction of the time")
    parser.add_argument("--out", type=Path, help="default: table.json beside this file")
    given, folder = parser.parse_args(), Path(__file__).parent
    if not (folder / PROBES_FILE).is_file():
        parser.error(f"{PROBES_FILE} must lie beside this file: copy the whole kit")
    if given.action == "measure":
        out = given.out or folder / "table.json"
        if not _may_replace(out):
            parser.error(f"{out} is not a table as this wrote it. Move it, or give another --out")
        table = measure(folder, given.threads)
        out.write_text(json.dumps({**table, "crc32": _checksum(table)}, indent=1))
        print(f"Wrote {out}. Give it to evaluate.py as --latency-table.")
        return 0
    if not (given.model and given.model.is_file()):
        parser.error("check needs the path of an ONNX file")
    problems = check(folder, given.model, given.threads, given.max_latency)
    print("\n".join(problems) or "Passed.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
