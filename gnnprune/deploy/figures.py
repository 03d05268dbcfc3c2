"""The size and the time of a folder's files, in words."""

from pathlib import Path

from graphs.ir.generation.stepwise import Generating
from graphs.runtime import kit
from graphs.runtime.generating import DECODER_ONLY, GeneratingRuntime
from graphs.runtime.onnx_files import Runtime
from mlbase.batches import Batch


def describe_size(folder: Path) -> str:
    return f"Size: {sum(x.stat().st_size for x in folder.iterdir()) / 1e6:.3g} MB of ONNX."


def describe_time(folder: Path, example: Batch, generating: Generating | None) -> str:
    batch = example.resized(1)
    if generating:
        opened = GeneratingRuntime(folder, generating)
        step, first = kit.time_interleaved([opened.stopwatch(batch), opened.first_stopwatch(batch)])
        time = f"{step.median:.3g} ms a token, and {first.median:.3g} ms to the first,"
    else:
        [timing] = kit.time_interleaved([Runtime(folder / DECODER_ONLY).stopwatch(batch)])
        time = f"{timing.median:.3g} ms"
    return f"Time: {time} for an input of shape {tuple(batch.inputs[0].shape)}."


def describe_timer() -> str:
    return f"Timed in ONNX Runtime {Runtime.version}, on one thread of {kit.describe_processor()}."
