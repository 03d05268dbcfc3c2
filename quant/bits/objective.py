"""From sensitivities to the integer program's costs and sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from energy.counts import FLOAT_BITS
from mlbase.errors import InputError
from quant.bits.allocation import SMALLEST_RISE, Option, Problem
from quant.bits.sensitivity import Outcome, Sensitivities
from quant.network.grids import ACTIVATION_BITS
from quant.network.quantizer import QBits


@dataclass(frozen=True)
class Objective:
    """Minimise the rise in `loss` or the fall in `acc`, within a budget of `weights` bits or of
    `bops`: MACs x weight bits x activation bits. With `layer_activations`, a layer's input takes
    the precision of its weights."""

    method: Literal["loss", "acc"] = "loss"
    budget: Literal["weights", "bops"] = "weights"
    layer_activations: bool = False

    def size(self, elements: int, macs: int | None, weights: int | None, inputs: int | None) -> int:
        if self.budget == "weights":
            return elements * (weights or FLOAT_BITS)
        if macs is None:
            raise InputError("A budget of bit operations needs the MACs of every layer.")
        return macs * (weights or FLOAT_BITS) * (inputs or FLOAT_BITS)

    def cost(self, outcome: Outcome, baseline: Outcome) -> float:
        """Leaving the base precision is never free, whatever the noise in a measurement says."""
        if self.method == "loss":
            return max(outcome.loss - baseline.loss, SMALLEST_RISE)
        if outcome.accuracy is None or baseline.accuracy is None:
            raise InputError("The method 'acc' needs accuracies, which only a classifier has.")
        return max(baseline.accuracy - outcome.accuracy, SMALLEST_RISE)

    def problem(
        self,
        found: Sensitivities,
        choices: Mapping[str, Mapping[int, QBits]] | None = None,
        fixed: Sequence[tuple[int, int, QBits]] = (),
    ) -> Problem:
        """`choices` are each precision's bits. `fixed` layers are (elements, MACs, bits)."""
        options: dict[str, dict[int, Option]] = {}
        for layer in found.layers:
            costs = {bits: self.cost(x, found.baseline) for bits, x in layer.outcomes.items()}
            options[layer.layer] = {}
            for bits, cost in {found.base: 0.0, **costs}.items():
                inputs: int | None = bits if self.layer_activations else ACTIVATION_BITS
                inputs = choices[layer.layer][bits].activations if choices else inputs
                size = self.size(layer.elements, layer.macs, bits, inputs)
                options[layer.layer][bits] = Option(cost, size)
        sizes = [*((x.elements, x.macs) for x in found.layers), *(x[:2] for x in fixed)]
        float_size = sum(self.size(elements, macs, None, None) for elements, macs in sizes)
        if not float_size:
            raise InputError("Every layer has a size of 0.")
        taken = sum(self.size(n, macs, bits.weights, bits.activations) for n, macs, bits in fixed)
        return Problem(options, float_size, taken)


def expected_outcome(found: Sensitivities, policy: Mapping[str, int]) -> Outcome:
    """The baseline, moved by the sum of what each layer's precision did alone."""
    base = found.baseline
    trials = [x.outcomes[policy[x.layer]] for x in found.layers if policy[x.layer] != found.base]
    loss = base.loss + sum(Objective("loss").cost(trial, base) for trial in trials)
    if base.accuracy is None or any(trial.accuracy is None for trial in trials):
        return Outcome(None, loss)
    return Outcome(base.accuracy - sum(Objective("acc").cost(t, base) for t in trials), loss)
