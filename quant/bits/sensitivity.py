"""How much each layer suffers at each precision."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from graphs import Execution, Op, Program, cacheable, run
from quant.network.grids import ACTIVATION_BITS, quantize
from quant.network.layers import Layer
from quant.network.quantizer import QBits
from quant.rounding.calibration import Range
from quant.rounding.reconstruction import can_regress, fitted_tensors, observe
from trainloop import (
    Batch,
    Task,
    task_of_output,
    track,
)


@dataclass(frozen=True)
class Outcome:
    """Accuracy is in percent, and None where the output is not a set of class scores."""

    accuracy: float | None
    loss: float


@dataclass(frozen=True)
class LayerTrials:
    """A layer's size, and the network's outcome with this layer alone at each other precision."""

    layer: str
    elements: int
    macs: int | None
    outcomes: Mapping[int, Outcome]


@dataclass(frozen=True)
class Sensitivities:
    """The outcome with every layer at the `base` precision, and each layer's trials."""

    base: int
    baseline: Outcome
    layers: tuple[LayerTrials, ...]

    @property
    def precisions(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys([self.base, *(b for x in self.layers for b in x.outcomes)]))


@torch.no_grad()
def measure_sensitivities(
    program: Program,
    layers: Sequence[Layer],
    choices: Mapping[str, Mapping[int, QBits]],
    ranges: Mapping[str, Range],
    sample: Sequence[Batch],
    task: Task,
) -> Sensitivities:
    """`choices` gives each free layer's bits at each precision, the base one first.

    The loss is the task's distance from the float network. It needs no labels, and it is far less
    noisy than cross-entropy on a few hundred samples. Each trial resumes just before its layer.
    """
    sample = cacheable(program, sample)
    references = [run(program, batch) for batch in sample]
    free = [layer for layer in layers if layer.name in choices]
    base_bits = next(iter(choices[free[0].name]))
    variants = _variants(program, free, choices, sample)
    base = program.with_tensors(
        {n: t for x in free for n, t in variants[x.name, base_bits].items()}
    )
    narrowed: dict[str, int | None] = {}

    def select(layer: Layer, bits: int) -> None:
        narrowed.update({op.name: choices[layer.name][bits].activations for op in layer.calls})

    def round_input(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (bits := narrowed.get(op.name)) and bits < ACTIVATION_BITS and op.args[0].name in ranges:
            args = (quantize(args[0], *ranges[op.args[0].name].grid(bits), bits), *args[1:])
        return op.target(*args, **kwargs)

    def outcome(trial: Program) -> Outcome:
        outputs = [execution.finish(trial, round_input) for execution in paused]
        return judge(outputs, references, sample, task)

    for layer in free:
        select(layer, base_bits)
    paused = [Execution.start(program, batch) for batch in sample]
    baseline, trials = outcome(base), []
    for layer in track(
        sorted(free, key=lambda x: _first_use(x, program)), "measuring sensitivities"
    ):
        paused = [e.advance(base, _first_use(layer, program), round_input) for e in paused]
        outcomes = {}
        for bits in list(choices[layer.name])[1:]:
            select(layer, bits)
            outcomes[bits] = outcome(base.with_tensors(variants[layer.name, bits]))
        select(layer, base_bits)
        trials.append(LayerTrials(layer.name, layer.elements, layer.macs, outcomes))
    return Sensitivities(base_bits, baseline, tuple(trials))


def judge(
    outputs: Sequence[Any],
    references: Sequence[Any],
    sample: Sequence[Batch],
    task: Task | None = None,
) -> Outcome:
    """Without labels, accuracy is agreement with the float network's answers."""
    task = task or task_of_output(outputs[0], sample[0].target)
    loss = task.mean_distance(outputs, references, sample)
    hits = [x for x in map(task.hits, outputs, references, sample) if x is not None and len(x)]
    # Eight digits come back from a file, and from a spreadsheet, as they went in.
    accuracy = float(f"{100 * torch.cat(hits).double().mean():.8g}") if hits else None
    return Outcome(accuracy, round(float(f"{loss:.8g}"), 9))


def _variants(
    program: Program,
    layers: Sequence[Layer],
    choices: Mapping[str, Mapping[int, QBits]],
    sample: Sequence[Batch],
) -> dict[tuple[str, int], dict[str, torch.Tensor]]:
    variants, paused = {}, [Execution.start(program, batch) for batch in sample]
    for layer in track(layers, "rounding at each precision"):
        regression = None
        if can_regress(layer, program):
            paused = [e.advance(program, program.position[layer.calls[0].name]) for e in paused]
            regression = observe(layer, program, sample, ((e, None) for e in paused))
        for bits in choices[layer.name]:
            tensors = fitted_tensors(layer, program, regression, bits, thorough=False)
            variants[layer.name, bits] = {n: t for n, t in tensors.items() if n in program.tensors}
    return variants


def _first_use(layer: Layer, program: Program) -> int:
    return program.position[program.users[layer.weight][0].name]
