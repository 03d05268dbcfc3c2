"""How much each layer suffers at each precision."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from graphs.ir.program import Op, Program
from mlbase.batches import Batch
from mlbase.progress import track
from mlbase.tasks.task import Task
from pruning.core.calibration import Calibration
from pruning.core.evaluator import Evaluator
from quant.network.grids import ACTIVATION_BITS, quantize
from quant.network.layers import Layer
from quant.network.quantizer import QBits
from quant.rounding.reconstruction import fitted_tensors, regressions_alone
from quant.rounding.schemes import Scheme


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


def outcome_of(task: Task, compared: Iterable[tuple[Any, Any, Batch]]) -> Outcome:
    """From each batch's output, the float network's, and the batch. Without labels, accuracy is
    agreement with the float network's answers."""
    samples = answers = correct = distance = 0.0
    for output, reference, batch in compared:
        samples += len(batch)
        distance += len(batch) * float(task.distance(output, reference, batch))
        if (hits := task.hits(output, reference, batch)) is not None:
            answers, correct = answers + len(hits), correct + int(hits.sum())
    # Eight digits come back from a file, and from a spreadsheet, as they went in.
    accuracy = float(f"{100 * correct / answers:.8g}") if answers else None
    return Outcome(accuracy, round(float(f"{distance / samples:.8g}"), 9))


@torch.no_grad()
def measure_sensitivities(
    scheme: Scheme, choices: Mapping[str, Mapping[int, QBits]], calibration: Calibration, count: int
) -> Sensitivities:
    """`choices` gives each free layer's bits at each precision, the base one first. Weights are
    rounded on `count` samples, and judged on as many others.

    The loss is the task's distance from the float network. It needs no labels, and it is far less
    noisy than cross-entropy on a few hundred samples.
    """
    program = base = scheme.program
    free = sorted(
        (x for x in scheme.layers if x.name in choices), key=lambda x: _first_use(x, program)
    )
    base_bits, *other_bits = choices[free[0].name]
    weights = {}
    for layer, regression in track(
        regressions_alone(calibration.first(count), free), "rounding at each precision"
    ):
        for bits in choices[layer.name]:
            tensors = fitted_tensors(layer, program, regression, bits, thorough=False)
            weights[layer, bits] = {n: x for n, x in tensors.items() if n in program.tensors}

    def at(changed: Program, layer: Layer, bits: int) -> Program:
        ops, width = list(changed.ops), choices[layer.name][bits].activations
        for op in layer.calls:
            ops[program.position[op.name]] = _with_narrow_input(program.op(op.name), scheme, width)
        return replace(changed, ops=tuple(ops)).with_tensors(weights[layer, bits])

    def outcome(changed: Program) -> Outcome:
        return outcome_of(calibration.task, evaluator.outputs(changed))

    for layer in free:
        base = at(base, layer, base_bits)
    evaluator = Evaluator(calibration.last(count), base)
    trials = tuple(
        LayerTrials(x.name, x.elements, x.macs, {b: outcome(at(base, x, b)) for b in other_bits})
        for x in track(free, "measuring sensitivities")
    )
    return Sensitivities(base_bits, outcome(base), trials)


def _with_narrow_input(op: Op, scheme: Scheme, bits: int | None) -> Op:
    """Inputs of 8 bits add too little to be worth simulating."""
    if not (bits and bits < ACTIVATION_BITS and (found := scheme.ranges.get(op.args[0].name))):
        return op
    grid = found.grid(bits, scheme.symmetric)
    return replace(op, target=lambda x, *rest: op.target(quantize(x, *grid, bits), *rest))


def _first_use(layer: Layer, program: Program) -> int:
    return program.position[program.users[layer.weight][0].name]
