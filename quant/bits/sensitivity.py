"""How much each layer suffers at each precision."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch

from graphs.ir.memory import cacheable
from graphs.ir.program import Op, Program
from graphs.ir.runner import Execution, run
from mlbase.batches import Batch
from mlbase.progress import track
from mlbase.tasks.metrics import task_of_output
from mlbase.tasks.task import Task
from quant.network.grids import ACTIVATION_BITS, quantize
from quant.network.layers import Layer
from quant.network.quantizer import QBits
from quant.rounding.reconstruction import can_regress, fitted_tensors, observe_alone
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


class Verdict:
    """An `Outcome`, gathered a batch at a time. Without labels, accuracy is agreement with the
    float network's answers."""

    def __init__(self, task: Task) -> None:
        self.task, self.samples, self.distance, self.answers, self.correct = task, 0, 0.0, 0, 0

    def add(self, output: Any, reference: Any, batch: Batch) -> None:
        self.samples += len(batch)
        self.distance += len(batch) * float(self.task.distance(output, reference, batch))
        if (hits := self.task.hits(output, reference, batch)) is not None:
            self.answers, self.correct = self.answers + len(hits), self.correct + int(hits.sum())

    @property
    def outcome(self) -> Outcome:
        # Eight digits come back from a file, and from a spreadsheet, as they went in.
        accuracy = float(f"{100 * self.correct / self.answers:.8g}") if self.answers else None
        return Outcome(accuracy, round(float(f"{self.distance / self.samples:.8g}"), 9))


@torch.no_grad()
def measure_sensitivities(
    scheme: Scheme, choices: Mapping[str, Mapping[int, QBits]], sample: Sequence[Batch], task: Task
) -> Sensitivities:
    """`choices` gives each free layer's bits at each precision, the base one first.

    The loss is the task's distance from the float network. It needs no labels, and it is far less
    noisy than cross-entropy on a few hundred samples. Each trial resumes just before its layer.
    """
    program, sample = scheme.program, cacheable(scheme.program, sample)
    free = [layer for layer in scheme.layers if layer.name in choices]
    base_bits, *other_bits = choices[free[0].name]
    variants = _variants(program, free, choices, sample)
    base = program.with_tensors(
        {n: t for x in free for n, t in variants[x.name, base_bits].items()}
    )
    narrowed: dict[str, int | None] = {}

    def select(layer: Layer, bits: int) -> None:
        narrowed.update({op.name: choices[layer.name][bits].activations for op in layer.calls})

    def round_input(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_narrow = (bits := narrowed.get(op.name) or ACTIVATION_BITS) < ACTIVATION_BITS
        if is_narrow and (found := scheme.ranges.get(op.args[0].name)):
            args = (quantize(args[0], *found.grid(bits, scheme.symmetric), bits), *args[1:])
        return op.target(*args, **kwargs)

    for layer in free:
        select(layer, base_bits)
    free.sort(key=lambda layer: _first_use(layer, program))
    baseline, verdicts = Verdict(task), {key: Verdict(task) for key in variants}
    # One batch at a time, since a language model's outputs are too large to keep.
    for batch in track(sample, "measuring sensitivities"):
        reference, paused = run(program, batch), Execution.start(program, batch)
        baseline.add(paused.finish(base, round_input), reference, batch)
        for layer in free:
            paused = paused.advance(base, _first_use(layer, program), round_input)
            for bits in other_bits:
                select(layer, bits)
                output = paused.finish(base.with_tensors(variants[layer.name, bits]), round_input)
                verdicts[layer.name, bits].add(output, reference, batch)
            select(layer, base_bits)
    trials = (
        LayerTrials(
            x.name, x.elements, x.macs, {b: verdicts[x.name, b].outcome for b in other_bits}
        )
        for x in free
    )
    return Sensitivities(base_bits, baseline.outcome, tuple(trials))


def judge(
    outputs: Iterable[Any],
    references: Iterable[Any],
    sample: Iterable[Batch],
    task: Task | None = None,
) -> Outcome:
    """The `Verdict` on all the batches."""
    triples = zip(outputs, references, sample, strict=True)
    first = next(triples)
    verdict = Verdict(task or task_of_output(first[0], first[2].target))
    for triple in chain([first], triples):
        verdict.add(*triple)
    return verdict.outcome


def _variants(
    program: Program,
    layers: Sequence[Layer],
    choices: Mapping[str, Mapping[int, QBits]],
    sample: Sequence[Batch],
) -> dict[tuple[str, int], dict[str, torch.Tensor]]:
    variants, paused = {}, [Execution.start(program, batch) for batch in sample]
    for layer in track(layers, "rounding at each precision"):
        paused = [run.advance(program, _first_use(layer, program)) for run in paused]
        regression = (
            observe_alone(layer, program, sample, paused) if can_regress(layer, program) else None
        )
        for bits in choices[layer.name]:
            tensors = fitted_tensors(layer, program, regression, bits, thorough=False)
            variants[layer.name, bits] = {n: t for n, t in tensors.items() if n in program.tensors}
    return variants


def _first_use(layer: Layer, program: Program) -> int:
    return program.position[program.users[layer.weight][0].name]
