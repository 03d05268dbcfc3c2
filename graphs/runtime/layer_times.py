"""Each operator's time in PyTorch, from `torch.profiler`."""

import gzip
import json
import os
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function

from graphs.ir.program import Op, Program
from graphs.ir.runner import Execution, run
from mlbase.batches import Batch
from mlbase.io import stamps
from mlbase.io.writing import atomic

_WARM_UP = 2
_RUNS = 5
_ABOUT_THE_MACHINE = ("host_name", "traceName")


@torch.no_grad()
def time_operators(program: Program, batch: Batch, trace: Path | None = None) -> dict[str, float]:
    """Median milliseconds per sample on the program's device, by operator name.

    Each operator has a range of its own, and none holds another, so the times add up.
    `trace` is a file for Perfetto or Chrome's trace viewer.
    """

    def labelled(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with record_function(op.name):
            return op.target(*args, **kwargs)

    # The profiler's library reads this when it first starts, and else logs each start and stop.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    on_gpu = Execution.start(program, batch).device.type == "cuda"
    for _ in range(_WARM_UP):
        run(program, batch)
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]
    # There is one cycle, but without `acc_events` torch 2.10 warns of losing others.
    with profile(activities=activities, acc_events=True) as profiler:
        for _ in range(_RUNS):
            run(program, batch, labelled)
        if on_gpu:
            torch.cuda.synchronize()
    if trace:
        _write_trace(profiler, trace)

    events = defaultdict(list)
    for event in profiler.events():
        # On a GPU each range appears again, as an event of the device.
        if event.name in program.position and event.device_type == DeviceType.CPU:
            events[event.name].append(event.device_time_total if on_gpu else event.cpu_time_total)
    return {name: statistics.median(us) / 1000 / len(batch) for name, us in events.items()}


def _write_trace(profiler: profile, path: Path) -> None:
    """Without the names of this machine and its folders. A `.gz` file is compressed."""
    is_packed = path.suffix == ".gz"
    with atomic(path, None if is_packed else stamps.JSON) as temporary:
        profiler.export_chrome_trace(str(temporary))
        unpack, pack = (gzip.decompress, gzip.compress) if is_packed else (bytes, bytes)
        trace = json.loads(unpack(temporary.read_bytes()))
        shared = {key: value for key, value in trace.items() if key not in _ABOUT_THE_MACHINE}
        temporary.write_bytes(pack(json.dumps(shared, indent=0).encode()))
