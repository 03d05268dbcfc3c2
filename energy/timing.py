"""Measured time per sample."""

import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import onnxruntime
import torch
from torch import nn

from trainloop import Batch, device_of

Stopwatch = Callable[[], float]
"""Runs a network once, and returns the milliseconds per sample."""

_ROUNDS = 15
_ROUND_MS = 30.0


def onnx_stopwatch(path: Path, batch: Batch) -> Stopwatch:
    """Times an ONNX file in ONNX Runtime, on one CPU thread."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    inputs = zip(session.get_inputs(), batch.inputs, strict=True)
    feed = {slot.name: tensor.cpu().numpy() for slot, tensor in inputs}
    return _wall_clock(lambda: session.run(None, feed), len(batch))


def torch_stopwatch(model: nn.Module, batch: Batch) -> Stopwatch:
    """Times a module in its present mode on its own device, with CUDA events on a GPU."""
    device = device_of(model)
    batch = batch.to(device)
    forward = torch.no_grad()(lambda: batch.feed(model))
    if device.type != "cuda":
        return _wall_clock(forward, len(batch))

    def measure() -> float:
        with torch.cuda.device(device):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda.synchronize()
            start.record()
            forward()
            end.record()
            end.synchronize()
        return start.elapsed_time(end) / len(batch)

    return measure


def time_interleaved(stopwatches: Sequence[Stopwatch]) -> list[float]:
    """The median time of each. They take turns, so that a change in load touches all alike."""
    repeats = []
    for stopwatch in stopwatches:
        warm = min(stopwatch() for _ in range(3))
        repeats.append(max(1, min(50, round(_ROUND_MS / warm))))
    times: list[list[float]] = [[] for _ in stopwatches]
    for _ in range(_ROUNDS):
        for stopwatch, count, seen in zip(stopwatches, repeats, times, strict=True):
            seen += [stopwatch() for _ in range(count)]
    return [statistics.median(seen) for seen in times]


def _wall_clock(forward: Callable[[], object], samples: int) -> Stopwatch:
    def measure() -> float:
        start = time.perf_counter()
        forward()
        return 1000 * (time.perf_counter() - start) / samples

    return measure
