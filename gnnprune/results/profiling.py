"""What a network costs per sample."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import nn

from energy.counts import FLOAT_BITS, LayerCounts, Widths, count_operations, metering_batch
from energy.hardware import ASICModel, HardwareModel
from energy.meters import read_meters
from gnnprune.reports.text import align
from gnnprune.results.saved import stored_tensors
from graphs.ir.program import Program
from graphs.ir.signature import Signature
from graphs.ir.tracing.parts import capture_whole_or_parts
from graphs.runtime.kit import time_interleaved
from graphs.runtime.layer_times import time_operators
from graphs.runtime.timing import Bench
from mlbase.batches import Batch
from mlbase.errors import InputError
from mlbase.io.ownership import check_writable
from mlbase.modules import count_parameters, device_of, working_copy
from quant.network.module import QuantizedNetwork
from quant.network.parts import quantized_parts


@dataclass(frozen=True)
class LayerProfile:
    """One operator, under the name of the layer that called it. Its times are PyTorch's."""

    name: str
    macs: int
    energy_pj: float
    counts: LayerCounts
    cpu_ms: float | None = None
    gpu_ms: float | None = None

    @property
    def meters(self) -> dict[str, float]:
        return read_meters([self.counts])


@dataclass(frozen=True, repr=False)
class Profile:
    """Costs per sample. Energy is an estimate by the model `hardware`, without `uncounted` ops.

    Times are medians, taken as `timing` says, and None where they were not measured. The spread
    is the distance between the quartiles.
    """

    macs: int
    params: int
    bytes: int
    energy_pj: float
    hardware: str
    layers: tuple[LayerProfile, ...]
    uncounted: tuple[str, ...]
    program: Program = field(compare=False)
    cpu_ms: float | None = None
    cpu_ms_spread: float | None = None
    gpu_ms: float | None = None
    timing: str = ""

    @property
    def meters(self) -> dict[str, float]:
        return read_meters(layer.counts for layer in self.layers)

    @property
    def asic(self) -> dict[str, float]:
        """The basic `ASICModel`'s estimate with all four switches on, all off, and their ratio."""
        on, off = (
            sum(ASICModel().switched(state).energy_pj(layer.counts) for layer in self.layers)
            for state in (True, False)
        )
        return {"on_pj": on, "off_pj": off, "ratio": on / off if off else 1.0}

    def __repr__(self) -> str:
        rows = [["layer", "operator", "MACs", "energy uJ", "non-zero inputs", "CPU ms", "GPU ms"]]
        for x in self.layers:
            costs = (f"{x.macs:,}", f"{x.energy_pj / 1e6:.3f}", f"{x.counts.input_density:.0%}")
            times = ("" if ms is None else f"{ms:.3f}" for ms in (x.cpu_ms, x.gpu_ms))
            rows.append([x.name or "forward", x.counts.kind, *costs, *times])
        asic = self.asic
        lines = [
            align([row[: -1 if self.gpu_ms is None else None] for row in rows]),
            "",
            f"Size:    {self.macs:,} MACs, {self.params:,} parameters, {self.bytes / 1e3:,.0f} kB",
            f"Energy:  {self.energy_pj / 1e6:,.2f} uJ, an estimate by the {self.hardware} model",
            f"         The basic ASIC model estimates {asic['on_pj'] / 1e6:,.2f} uJ if zeros are "
            f"skipped and compressed, and {asic['off_pj'] / 1e6:,.2f} uJ if not: "
            f"a ratio of {asic['ratio']:.3f}",
            "Meters:  "
            + ", ".join(f"{n} {v:,.{0 if v > 99 else 3}f}" for n, v in self.meters.items()),
        ]
        if self.cpu_ms is not None:
            lines.append(
                f"CPU:     {self.cpu_ms:.3f} ms, spread {self.cpu_ms_spread:.3f}, in {self.timing}"
            )
        if self.gpu_ms is not None:
            lines.append(f"GPU:     {self.gpu_ms:.3f} ms, in PyTorch")
        if self.uncounted:
            lines.append(f"Not counted: {', '.join(self.uncounted)}")
        return "\n".join([*lines, "All figures are per sample. The layers' times are PyTorch's."])


def count_costs(
    model: nn.Module, sample: Sequence[Batch], hardware: HardwareModel, bits: int = FLOAT_BITS
) -> Profile:
    """Everything but the times. Float values are taken as `bits` wide."""
    batch = metering_batch(sample)
    if isinstance(model, QuantizedNetwork):
        program, widths, params = model.program, model.widths, model.float_params
    elif quantized_parts(model):
        raise InputError("A network that is quantized in parts cannot be profiled whole.")
    else:
        program, _ = capture_whole_or_parts(working_copy(model), [Signature.of(sample).example])
        widths, params = Widths(), count_parameters(model)
        batch = program.signature.example if program.parts or program.fixed_batch else batch
    counts = count_operations(program, batch, replace(widths, default=bits))
    layers = tuple(LayerProfile(c.layer, c.macs, hardware.energy_pj(c), c) for c in counts.layers)
    size = sum(tensor.nbytes for tensor in stored_tensors(model).values())
    energy = sum(layer.energy_pj for layer in layers)
    return Profile(
        counts.macs, params, size, energy, hardware.name, layers, counts.uncounted, program
    )


def with_times(
    profile: Profile,
    model: nn.Module,
    signature: Signature,
    bench: Bench,
    trace: Path | None = None,
) -> Profile:
    """`bench` is for the CPU. A model on a GPU is timed there too, at the same batch."""
    if trace:
        check_writable(trace.parent, [trace.name])
    [cpu] = time_interleaved([bench.stopwatch(model, signature)])
    gpu_ms = gpu_time(model, signature, bench.batch)
    return replace(
        with_layer_times(profile, bench.batch, trace),
        cpu_ms=cpu.median,
        cpu_ms_spread=cpu.spread,
        gpu_ms=gpu_ms,
        timing=str(bench),
    )


def with_layer_times(profile: Profile, batch_size: int, trace: Path | None = None) -> Profile:
    program = profile.program
    on_gpu = any(tensor.is_cuda for tensor in program.tensors.values())
    example = program.signature.example
    batch = example if program.fixed_batch else example.resized(batch_size)
    on_cpu = program.with_tensors({name: tensor.cpu() for name, tensor in program.tensors.items()})
    cpu_times = time_operators(on_cpu, batch.to(torch.device("cpu")), None if on_gpu else trace)
    gpu_times = time_operators(program, batch, trace) if on_gpu else {}
    layers = tuple(
        replace(x, cpu_ms=cpu_times[x.counts.op], gpu_ms=gpu_times.get(x.counts.op))
        for x in profile.layers
    )
    return replace(profile, layers=layers)


def gpu_time(model: nn.Module, signature: Signature, batch: int) -> float | None:
    if device_of(model).type != "cuda":
        return None
    bench = Bench("torch", batch, device_of(model))
    return time_interleaved([bench.stopwatch(model, signature)])[0].median
