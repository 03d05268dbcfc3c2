"""Quantization-aware training, and bit pruning."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn

from energy.products import set_bits
from graphs.ir.program import Program
from graphs.ir.runner import run
from mlbase.batches import Batch
from mlbase.loop import EpochBatches, EpochObserver, TrainingStep, fit
from mlbase.optimizing.schedule import Schedule
from mlbase.tasks.task import Task
from quant.network.grids import code_range, dequantize
from quant.network.layers import Layer
from quant.network.meters import best_epoch, quality_terms, validate, work_meters

_PEAK_RATE = 1e-3
# Biases are in the activations' units, where a step of the weights' size would be too large.
_BIAS_STEP = 0.3
# Makes a bit sparsity of 1 about as strong as the noise in the gradient of the data term.
_PULL = 1e5


@dataclass(frozen=True)
class Training:
    """`checkpoint` lets it resume. `on_epoch` hears each epoch's meters, named `phase/meter`."""

    batches: EpochBatches
    validation: Sequence[Batch]
    checkpoint: Path | None = None
    on_epoch: EpochObserver | None = None
    epochs: int = 1
    bit_sparsity: float = 0.0
    seed: int = 0


@cache
def sparser_codes(bits: int) -> Tensor:
    """For each code q, from the lowest: the c with the least set_bits(c) + ((c - q) / reach)^2."""
    low, high = code_range(bits)
    codes, reach = torch.arange(low, high + 1), max(1.2, 2**bits / 64)
    return codes[(set_bits(codes) + ((codes - codes[:, None]) / reach).square()).argmin(1)]


class _FloatCopy(nn.Module):
    """Each weight as a float, in units of its largest code, and each bias as an offset."""

    def __init__(self, staged: Program, layers: Sequence[Layer], bits: Mapping[str, int]) -> None:
        super().__init__()
        self.staged, self.layers, self.bits = staged, layers, bits
        self.bias_names = [bias for layer in layers if (bias := layer.bias(staged))]
        self.offsets = nn.ParameterList(
            torch.zeros_like(staged.tensors[n]) for n in self.bias_names
        )
        self.weights = nn.ParameterList(
            staged.tensors[f"{x.weight}:codes"] / 2 ** (bits[x.weight] - 1) for x in layers
        )

    def tensors(self) -> tuple[dict[str, Tensor], Tensor]:
        """The tensors with rounded weights, and the mean squared distance to sparser codes."""
        stored = self.staged.tensors
        offsets = zip(self.bias_names, self.offsets, strict=True)
        tensors = {name: stored[name] + _BIAS_STEP * offset for name, offset in offsets}
        distance = torch.zeros((), device=self.weights[0].device)
        for layer, weight in zip(self.layers, self.weights, strict=True):
            bits = self.bits[layer.weight]
            ideal, (low, high) = weight * 2 ** (bits - 1), code_range(bits)
            codes = ideal.detach().round().clamp(low, high)
            target = sparser_codes(bits).to(codes)[codes.long() - low]
            distance = distance + ((ideal - target) / 2 ** (bits - 1)).square().sum()
            scale, axis = stored[f"{layer.weight}:scale"], layer.layout.filter_axis
            tensors[layer.weight] = dequantize(codes + (ideal - ideal.detach()), scale, axis)
            tensors[f"{layer.weight}:codes"] = codes.to(torch.int8)
        return tensors, distance / sum(layer.elements for layer in self.layers)


def train_quantized(
    folded: Program,
    staged: Program,
    layers: Sequence[Layer],
    weight_bits: Mapping[str, int],
    training: Training,
    task: Task,
) -> tuple[Program, list[dict[str, float]]]:
    """Distil `staged` from the float network, with straight-through rounding and fixed scales.

    Returns the last epoch's weights, since the penalty on set bits grows to the end, and the
    meters of every epoch.
    """
    layers = [layer for layer in layers if layer.weight in weight_bits]
    widths = {x.weight: x.quantizer.code_bits(weight_bits[x.weight]) for x in layers}
    copy = _FloatCopy(staged, layers, widths)

    schedule = Schedule(training.epochs, _PEAK_RATE, "adam")
    latest: deque[Batch] = deque(maxlen=1)
    history: list[dict[str, float]] = []

    def objective(batch: Batch, step: TrainingStep) -> dict[str, Tensor]:
        latest.append(batch)
        with torch.no_grad():
            reference = run(folded, batch)
        tensors, distance = copy.tensors()
        terms = quality_terms(task, run(staged.with_tensors(tensors), batch), reference, batch)
        terms["op_loss"] = _PULL * training.bit_sparsity * step.progress * distance
        terms["lr"] = torch.tensor(schedule.rate(step.epoch, step.progress))
        loss = terms["data_loss"] + terms["op_loss"]
        return {"loss": loss} | {f"train/{name}": term.detach() for name, term in terms.items()}

    @torch.no_grad()
    def measure() -> dict[str, float]:
        tensors, distance = copy.tensors()
        program = staged.with_tensors(tensors)
        valid = validate(task, program, folded, training.validation)
        valid["op_loss"] = _PULL * training.bit_sparsity * float(distance)
        phases = {"train": work_meters(program, latest), "valid": valid}
        return {
            f"{p}/{name}": value for p, meters in phases.items() for name, value in meters.items()
        }

    def record(epoch: int, meters: Mapping[str, float]) -> None:
        history.append(dict(meters))
        history[-1]["valid/best_epoch"] = best_epoch(history)
        if training.on_epoch:
            training.on_epoch(epoch, history[-1])

    fit(
        copy,
        objective,
        training.batches,
        schedule,
        seed=training.seed,
        checkpoint=training.checkpoint,
        on_epoch=record,
        validate=measure,
        label="quantized training",
    )
    with torch.no_grad():
        return staged.with_tensors(copy.tensors()[0]), history
