"""Quantizing a network that cannot be captured whole, such as a detector, part by part."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from torch import nn

from graphs.ir.signature import Signature
from graphs.ir.tracing.capture import NotCapturable
from graphs.ir.tracing.parts import calls_of_parts, find_parts
from mlbase.batches import Batch
from mlbase.data.sampling import draw_sample
from mlbase.errors import InputError
from mlbase.modules import working_copy
from mlbase.tasks.task import Task
from pruning.stubs import stubs_in
from quant.bits.allocation import Problem
from quant.bits.sensitivity import Outcome, Sensitivities
from quant.network.module import QuantizedNetwork
from quant.network.parts import Alone, put_parts
from quant.network.placement import Kept
from quant.network.quantizer import Quantizer, UnknownArgument
from quant.planning import BitPlanner
from quant.report import BitReport
from quant.rounding.training import Training

# A part may see many rows for each sample, as a detector's regions.
_MOST_ROWS = 2048


class PartsPlanner:
    """Used like a `BitPlanner`. Each part has its own, from `plan`, and is judged at its own
    outputs. They share one budget, which covers the parts' layers."""

    energy = None

    def __init__(
        self,
        model: nn.Module,
        sample: Sequence[Batch],
        quantizer: Quantizer,
        plan: Callable[[nn.Module, Sequence[Batch], Quantizer], BitPlanner],
        why: NotCapturable,
        task: Task,
        seed: int = 0,
    ) -> None:
        self.model, self.task, self.seed, self.why = model, task, seed, why
        self.signature, network = Signature.of(sample), working_copy(model)
        self.parts = find_parts(network, self.signature.example)
        # An override is unused only if no part has a use for it.
        names, shared = list[str](), copy.copy(quantizer)
        vars(shared)["check_all_used"] = lambda own, **_: names.extend(own)
        self._planners: dict[str, BitPlanner] = {}
        for name, calls in calls_of_parts(network, self.parts, sample).items():
            part = Alone(network.get_submodule(name), name)
            if not any(weight.ndim > 1 for weight in part.parameters()):
                continue
            try:
                _check_alike(calls)
                rows = draw_sample(calls, _MOST_ROWS, seed=seed)
                self._planners[name] = plan(part, rows, shared)
            except UnknownArgument:
                raise
            except InputError as error:
                warnings.warn(f"{name} stays in float. {error}", stacklevel=2)
        if not self._planners:
            raise why
        quantizer.check_all_used(names, is_cut=bool(stubs_in(model)))
        listed = ", ".join(self._planners)
        warnings.warn(
            f"{str(why).rstrip('.')}. So only its parts are quantized: {listed}.", stacklevel=2
        )

    @cached_property
    def sizes(self) -> Problem:
        return _joined([planner.sizes for planner in self._planners.values()])

    @property
    def kept(self) -> Mapping[str, Kept]:
        return {name: planner.kept for name, planner in self._planners.items()}

    @kept.setter
    def kept(self, by_part: Mapping[str, Kept]) -> None:
        for name, planner in self._planners.items():
            planner.kept = by_part[name]

    @cached_property
    def problem(self) -> Problem:
        return _joined([planner.problem for planner in self._planners.values()])

    @cached_property
    def sensitivities(self) -> Sensitivities:
        """Each loss is the rise over the baseline of its own part."""
        layers = []
        for found in (planner.sensitivities for planner in self._planners.values()):
            for layer in found.layers:
                outcomes, base = layer.outcomes.items(), found.baseline.loss
                rises = {bits: Outcome(None, x.loss - base) for bits, x in outcomes}
                layers.append(replace(layer, outcomes=rises))
        return Sensitivities(found.base, Outcome(None, 0.0), tuple(layers))

    def build(
        self, policy: Mapping[str, int], training: Training | None = None
    ) -> tuple[nn.Module, BitReport]:
        assert training is None
        built = {
            name: planner.build({layer: policy[layer] for layer in planner.choices})
            for name, planner in self._planners.items()
        }
        parts = {name: x for name, (x, _) in built.items() if isinstance(x, QuantizedNetwork)}
        reports = [report for _, report in built.values()]
        layers = tuple(layer for report in reports for layer in report.layers)
        kept = {layer: what for report in reports for layer, what in report.kept.items()}
        report = BitReport(reports[0].unit, self.problem.compression(policy), layers, kept=kept)
        return put_parts(working_copy(self.model), parts), report


def _check_alike(calls: Sequence[Batch]) -> None:
    """One capture has to serve them all."""
    if not calls:
        raise InputError("No sample reaches it.")
    first = Signature.of(calls[:1])
    for call in calls:
        first.check_constants(first.arrange(call.args, call.kwargs))
        if [x.ndim for x in call.inputs] != [x.ndim for x in first.example.inputs]:
            raise InputError("Its inputs have other ranks from one call to the next.")


def _joined(problems: Sequence[Problem]) -> Problem:
    return Problem(
        {layer: options for problem in problems for layer, options in problem.options.items()},
        sum(problem.float_size for problem in problems),
        sum(problem.fixed_size for problem in problems),
    )
