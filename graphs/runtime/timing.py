"""Timing whole networks, in ONNX Runtime and in PyTorch."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import nn

from graphs.ir.generation.stepwise import Generating, Stepwise
from graphs.ir.signature import Signature
from graphs.runtime.generating import GeneratingRuntime, token_stopwatch
from graphs.runtime.kit import Stopwatch, stopwatch_of
from graphs.runtime.onnx_files import Runtime
from mlbase.errors import InputError
from mlbase.modules import device_of, working_copy
from mlbase.threads import muted

RuntimeName = Literal["onnxruntime", "torch"]


@dataclass(frozen=True)
class Bench:
    """How a network is timed. ONNX Runtime runs on one CPU thread, and PyTorch on `device` with
    the threads that it has. A model that is `generating` is timed for one token, with a cache."""

    runtime: RuntimeName = "onnxruntime"
    batch: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    generating: Generating | None = None

    def __post_init__(self) -> None:
        if self.runtime not in ("onnxruntime", "torch"):
            raise InputError(f"The runtime is onnxruntime or torch, not '{self.runtime}'.")
        if not isinstance(self.batch, int) or self.batch < 1:
            raise InputError(f"The batch for timing is 1 or more, not {self.batch!r}.")

    @classmethod
    def for_model(cls, model: nn.Module, runtime: RuntimeName | None, batch: int = 1) -> "Bench":
        """The default runtime is PyTorch for a model on a GPU, and else ONNX Runtime."""
        device = device_of(model)
        runtime = runtime or ("torch" if device.type == "cuda" else "onnxruntime")
        return cls(runtime, batch, device if runtime == "torch" else torch.device("cpu"))

    def stopwatch(self, model: nn.Module, signature: Signature) -> Stopwatch:
        batch = signature.example.resized(self.batch)
        if self.generating:
            return self._token_stopwatch(model, signature, self.generating)
        if self.runtime == "torch":
            network, batch = working_copy(model).to(self.device), batch.to(self.device)
            return device_clock(lambda: batch.feed(network), self.device, len(batch))
        # The file that a user gets: its free axes cost time. Its warnings come with that export.
        with tempfile.TemporaryDirectory() as folder, muted():
            try:
                Runtime.write(model, signature, path := Path(folder) / "timed.onnx")
            except InputError as error:
                raise InputError(f"{error} The runtime 'torch' needs no export.") from error
            return Runtime(path).stopwatch(batch)

    def _token_stopwatch(
        self, model: nn.Module, signature: Signature, generating: Generating
    ) -> Stopwatch:
        batch = signature.example.resized(self.batch).to(self.device)
        if self.runtime == "torch":
            step = Stepwise.of(working_copy(model).to(self.device), signature, generating).decoder
            inputs = generating.keywords(batch)
            return token_stopwatch(step, inputs, lambda call, n: device_clock(call, self.device, n))
        with tempfile.TemporaryDirectory() as folder, muted():
            GeneratingRuntime.write(model, signature, generating, Path(folder))
            return GeneratingRuntime(Path(folder), generating).stopwatch(batch)

    def __str__(self) -> str:
        if self.runtime == "onnxruntime":
            return f"ONNX Runtime on 1 thread at batch {self.batch}"
        on_gpu = self.device.type == "cuda"
        where = "the GPU" if on_gpu else f"{torch.get_num_threads()} thread(s)"
        return f"PyTorch on {where} at batch {self.batch}"


def device_clock(call: Callable[[], object], device: torch.device, samples: int) -> Stopwatch:
    """On a GPU it waits for earlier work, and reads CUDA events."""
    forward = torch.no_grad()(call)
    if device.type != "cuda":
        return stopwatch_of(forward, samples)

    def measure() -> float:
        with torch.cuda.device(device):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda.synchronize()
            start.record()
            forward()
            end.record()
            end.synchronize()
        return start.elapsed_time(end) / samples

    return measure
