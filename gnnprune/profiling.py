"""What a network costs per sample."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from torch import nn

from energy import (
    HardwareModel,
    LayerCounts,
    count_operations,
    onnx_stopwatch,
    time_interleaved,
    torch_stopwatch,
)
from gnnprune.saved import ONNX_FILE, stored_tensors
from graphs import Signature, capture_whole_or_parts, export_onnx
from quant import QuantizedNetwork
from trainloop import Batch, InputError, device_of, working_copy

Runtime = Literal["onnxruntime", "torch"]


@dataclass(frozen=True)
class LayerProfile:
    name: str
    macs: int
    energy_pj: float
    counts: LayerCounts


@dataclass(frozen=True)
class Profile:
    """Costs per sample. Energy is an estimate by the model `hardware`, without `uncounted` ops.

    Times are medians at batch 1, and None where they were not measured.
    """

    macs: int
    params: int
    bytes: int
    energy_pj: float
    hardware: str
    layers: tuple[LayerProfile, ...]
    uncounted: tuple[str, ...]
    cpu_ms: float | None = None
    gpu_ms: float | None = None


def count_costs(model: nn.Module, sample: Sequence[Batch], hardware: HardwareModel) -> Profile:
    """Everything but the times."""
    if isinstance(model, QuantizedNetwork):
        counts = count_operations(model.program, Signature.of(sample).example, model.value_bits())
        params = model.float_params
    else:
        program, _ = capture_whole_or_parts(working_copy(model), [Signature.of(sample).example])
        counts = count_operations(program, program.signature.example)
        params = sum(parameter.numel() for parameter in model.parameters())
    layers = tuple(LayerProfile(c.layer, c.macs, hardware.energy_pj(c), c) for c in counts.layers)
    size = sum(tensor.nbytes for tensor in stored_tensors(model).values())
    energy = sum(layer.energy_pj for layer in layers)
    return Profile(counts.macs, params, size, energy, hardware.name, layers, counts.uncounted)


def with_times(
    profile: Profile, model: nn.Module, signature: Signature, runtime: Runtime
) -> Profile:
    one = signature.example.resized(1)
    if runtime == "torch":
        [cpu_ms] = time_interleaved([torch_stopwatch(working_copy(model).cpu(), one)])
    else:
        with tempfile.TemporaryDirectory() as folder:
            try:
                export_onnx(model, signature, Path(folder) / ONNX_FILE)
            except InputError as error:
                raise InputError(f"{error} Pass runtime='torch' to time it in PyTorch.") from error
            [cpu_ms] = time_interleaved([onnx_stopwatch(Path(folder) / ONNX_FILE, one)])
    return replace(profile, cpu_ms=cpu_ms, gpu_ms=gpu_time(model, one))


def gpu_time(model: nn.Module, batch: Batch) -> float | None:
    if device_of(model).type != "cuda":
        return None
    return time_interleaved([torch_stopwatch(working_copy(model), batch)])[0]
