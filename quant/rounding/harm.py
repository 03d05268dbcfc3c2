"""Finding the values and weights that 8 bits harm.

One trial shows whether there is any harm, as the task's distance from the float network. Only
then does one backward pass share it out. A rounding that changes a value by e adds about
(g . e)^2 / 2 to the distance, where g is the gradient of the task's random projection. Bisection
then finds how many of the worst must keep more. So n layers take about log2(n) passes.
"""

import math
import warnings
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from graphs.ir.program import Op, Program
from graphs.ir.runner import run
from mlbase.batches import Batch, tensors_in, with_tensors
from mlbase.errors import explain
from mlbase.progress import track
from pruning.core.calibration import Calibration
from pruning.core.evaluator import Evaluator
from quant.network.grids import ACTIVATION_BITS, SMALLEST_SCALE, code_range, quantize, quantize_rows
from quant.network.layers import Layer
from quant.network.placement import FLOAT, PER_ROW, Kept, keeping
from quant.network.quantizer import QBits
from quant.rounding.ranges import growing_values
from quant.rounding.reconstruction import can_regress, fitted_tensors, regressions_alone
from quant.rounding.schemes import Scheme

# Each task's distance has its own unit, so harm is a share of the distance of a network that gives
# every sample the mean output. One rounding may cost the first share, and all of them the second.
_MOST_FOR_ONE, _MOST_FOR_ALL = 0.002, 0.015
# Bisection aims lower, since it picks the roundings on the very samples that judge it.
_GOAL = 0.004
# A weight with less harm than this at its nearest codes is not worth fitting twice.
_NEGLIGIBLE = _MOST_FOR_ONE / 10
_SHARE_OF_LOST = 0.25
_TINY = 1e-30

Exemption = tuple[str, str]
"""A value or a weight, and the form that it keeps."""


@dataclass(frozen=True)
class Tolerance:
    """Harm that is small beside the distance that a cut has `lost` already is not worth the time of
    floats, and nor is any that a search has `room` for. Where that left too much, only a `share` of
    it may stay."""

    lost: float = 0.0
    room: float = 0.0
    share: float = 1.0


@torch.no_grad()
def find_harm(
    scheme: Scheme,
    bits: Mapping[str, QBits],
    evaluator: Evaluator,
    stated: Collection[str],
    *,
    per_row: bool,
    tolerance: Tolerance,
) -> list[Exemption]:
    """What must keep more than `bits`, the worst first. With `per_row`, a matrix's input may get a
    scale for each row before it gets floats.

    Widths that the user set, by an override or among the `stated` keys, stay. So do those under 8.
    Their share of the distance is left out.
    """

    def is_open(layer: Layer, key: str, width: int | None) -> bool:
        return width == ACTIVATION_BITS and key not in {*stated, *layer.overridden}

    program, readers = scheme.program, defaultdict(list)
    settled = set(program.activations if "bits_activations" in stated else ())
    for layer in scheme.layers:
        for op in layer.calls if (width := bits[layer.name].activations) else ():
            readers[op.args[0].name].append(layer)
            if not is_open(layer, "bits_activations", width):
                settled.add(op.args[0].name)
    by_row = {name for name, own in readers.items() if per_row and all(x.is_matrix for x in own)}
    layers = [
        layer
        for layer in scheme.layers
        if layer.quantizer.is_plain and is_open(layer, "bits_weights", bits[layer.name].weights)
    ]
    judged = evaluator.calibration.sample
    weights = {layer.weight: {layer.weight: _nearest(layer, program)} for layer in layers}
    roundings = _Roundings(scheme, bits, settled, by_row, weights, evaluator, tolerance.lost)

    static = [op.args[0].name for op in roundings.staged({}).ops if op.target is quantize]
    growing = growing_values(program, {name: scheme.ranges[name] for name in static}, judged[0])
    first = [(name, PER_ROW if name in by_row else FLOAT) for name in growing]
    allowed = tolerance.room / roundings.unit if roundings.unit > 0 else 0
    is_strict = tolerance.share < 1
    ignored = 0 if is_strict else max(_MOST_FOR_ONE, allowed)

    def is_settled(gains: Mapping[Exemption, float]) -> bool:
        return not gains or (_is_harmless(gains, allowed) and not is_strict)

    if is_settled(gains := roundings.gains(first, ignored)):
        return first
    # Reconstruction may mend a weight, which costs the file nothing.
    blamed = [x for x in layers if gains.get((x.weight, FLOAT), 0) > _NEGLIGIBLE]
    if blamed := [x for x in blamed if x.quantizer.reconstructs and can_regress(x, program)]:
        fitted = Calibration(program, scheme.sample, evaluator.calibration.task, scheme.seed)
        for layer, regression in regressions_alone(fitted.first(sum(map(len, judged))), blamed):
            tensors = fitted_tensors(layer, program, regression, 8, thorough=False)
            weights[layer.weight] = {n: x for n, x in tensors.items() if n in program.tensors}
        if is_settled(gains := roundings.gains(first, ignored)):
            return first
    # Every step costs some time. Floats also slow their products, and make the file larger.
    total, macs = (sum(getattr(x, size) for x in scheme.layers) for size in ("elements", "macs"))
    price = {
        (name, FLOAT): sum(x.macs for x in own) / max(1, macs) for name, own in readers.items()
    }
    price |= {(layer.weight, FLOAT): 3 * layer.elements / total for layer in layers}
    worth = {step: x / (1 / len(gains) + price.get(step, 0)) for step, x in gains.items()}
    steps = sorted(gains, key=lambda x: (gains[x] > _MOST_FOR_ONE, worth[x]), reverse=True)

    @cache
    def harm_after(count: int) -> float:
        return roundings.harm(first + steps[:count])

    def fewest(goal: float, start: int) -> int:
        return bisect_left(range(len(steps)), True, start, key=lambda n: harm_after(n) <= goal)

    count = 0
    if not _is_harmless(gains, allowed):
        count = sum(gain > _MOST_FOR_ONE for gain in gains.values())
        if not count or harm_after(count) > max(_MOST_FOR_ALL, allowed):
            small = _SHARE_OF_LOST * tolerance.lost / roundings.unit
            count = fewest(max(_GOAL, allowed, small), count)
    if is_strict:
        count = fewest(tolerance.share * harm_after(count), count)
    return first + steps[:count]


def _is_harmless(gains: Mapping[Exemption, float], allowed: float) -> bool:
    total = sum(gains.values())
    return total <= allowed or (total <= _MOST_FOR_ALL and max(gains.values()) <= _MOST_FOR_ONE)


def kept_by(steps: Sequence[Exemption]) -> dict[str, str]:
    return dict(steps) | {name: form for name, form in steps if form == FLOAT}


def describe_kept(scheme: Scheme, kept: Kept) -> dict[str, str]:
    """By layer, what it keeps. A value that no layer reads goes by the operator that makes it."""
    said, unread = defaultdict(list), set(kept)
    for layer in scheme.layers:
        if layer.weight in kept:
            said[layer.name].append("float weights")
        sources = [op.args[0].name for op in layer.calls]
        if forms := {kept[name] for name in sources if name in kept}:
            said[layer.name].append("a float input" if FLOAT in forms else "a scale for each row")
        unread -= {layer.weight, *sources}
    owners = {op.name: layer.name for layer in scheme.layers for op in layer.calls}
    for name in (name for name in kept if name in unread):
        said[owners.get(name, name.lstrip(":"))].append("a float output")
    return {layer: " and ".join(dict.fromkeys(parts)) for layer, parts in said.items()}


@dataclass(frozen=True)
class _Roundings:
    """The network at `bits`, as the `evaluator` sees it beside the float one.

    The `settled` values stay in float, and those `by_row` may get a scale for each row. Only the
    `weights` are rounded, each to the tensors that it maps to.
    """

    scheme: Scheme
    bits: Mapping[str, QBits]
    settled: Collection[str]
    by_row: Collection[str]
    weights: Mapping[str, Mapping[str, Tensor]]
    evaluator: Evaluator
    lost: float

    def staged(self, kept: Kept) -> Program:
        """With its weights in float."""
        kept = {**kept, **dict.fromkeys(self.settled, FLOAT)}
        bits = {x.name: keeping(x, self.bits[x.name], kept) for x in self.scheme.layers}
        return self.scheme.staged(bits, kept)[1]

    @cached_property
    def unit(self) -> float:
        judged = self.evaluator.calibration
        outputs = judged.outputs
        unit = judged.task.mean_distance(_mean_outputs(outputs), outputs, judged.sample)
        return max(unit, _SHARE_OF_LOST * self.lost / _MOST_FOR_ALL)

    def harm(self, steps: Sequence[Exemption]) -> float:
        """The distance after these steps, in the `unit`."""
        # Outputs that never vary, or that cannot be compared, give nothing to judge by.
        if not self.unit > 0:
            return 0
        kept = kept_by(steps)
        program, tensors = self.staged(kept), {}
        for layer in (x for x in self.scheme.layers if x.weight in self.weights.keys() - kept):
            # The bit that a weight gains beside a float input halves its error.
            is_finer = self._gains_a_bit(layer) and kept.get(layer.calls[0].args[0].name) == FLOAT
            for name, x in self.weights[layer.weight].items():
                tensors[name] = x.lerp(program.tensors[name], 0.5) if is_finer else x
        distance = self.evaluator.distance(program.with_tensors(tensors))
        return distance / self.unit if math.isfinite(distance) else 1

    def gains(self, taken: Sequence[Exemption], ignored: float) -> dict[Exemption, float]:
        """Each further step's share of the `harm`. There is none if so much may be `ignored`."""
        if (harm := self.harm(taken)) <= ignored:
            return {}
        staged, gains = self.staged(kept_by(taken)), defaultdict[Exemption, float](lambda: _TINY)
        for batch in track(self.evaluator.calibration.sample, "finding what 8 bits harm"):
            for step, estimate in self._estimates(staged, batch):
                gains[step] += estimate
        # A scale for each row leaves some noise, which only floats take away.
        for name in [name for name, form in gains if form == PER_ROW]:
            gains[name, PER_ROW] = max(gains[name, PER_ROW] - gains[name, FLOAT], 0)
        for layer in filter(self._gains_a_bit, self.scheme.layers):
            weight, source = (layer.weight, FLOAT), (layer.calls[0].args[0].name, FLOAT)
            if weight in gains and source in gains:
                gains[source] += 0.75 * gains[weight]
                gains[weight] *= 0.25
        total = sum(gains.values())
        return {step: harm * gain / total for step, gain in gains.items()}

    def _gains_a_bit(self, layer: Layer) -> bool:
        """Whether its codes would fill all 8 bits if its input were kept in float."""
        may_saturate = bool(layer.calls) and not layer.quantizer.full_range
        return may_saturate and not self.scheme.symmetric

    @torch.enable_grad()
    def _estimates(self, staged: Program, batch: Batch) -> list[tuple[Exemption, float]]:
        """Runs in float, and adds each rounding's error times a gate of zeros. A gate's gradient
        is then g . e for each index of the value's first axis, and the estimate sums its square."""
        gates: list[tuple[Exemption, Tensor]] = []

        def gated(value: Tensor, step: Exemption, changed: Tensor) -> Tensor:
            if not value.is_floating_point():
                return value
            gate = value.new_zeros((*value.shape[:1], *[1] * (value.ndim - 1)), requires_grad=True)
            gates.append((step, gate))
            return value.addcmul(gate, (changed - value.detach()).nan_to_num(0, 0, 0))

        def call(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if op.kind == "quantize":
                value, name = args[0], op.args[0].name
                rounded = op.target(value.detach(), *args[1:])
                if name in self.by_row and op.target is quantize:
                    value, rounded = gated(value, (name, PER_ROW), rounded), quantize_rows(value)
                return gated(value, (name, FLOAT), rounded.detach())
            output = op.target(*args, **kwargs)
            for name in filter(self.weights.__contains__, dict.fromkeys(op.reads)):
                swaps = {id(staged.tensors[n]): x for n, x in self.weights[name].items()}
                with torch.no_grad():
                    changed = tensors_in(op.target(*_swapped(args, swaps), **kwargs))
                pairs = zip(tensors_in(output), changed, strict=True)
                output = with_tensors(output, [gated(x, (name, FLOAT), y) for x, y in pairs])
            return output

        projection = self.evaluator.calibration.task.projection(run(staged, batch, call), batch)
        leaves = slopes = tuple(gate for _, gate in gates)
        try:
            slopes = torch.autograd.grad(projection, leaves, materialize_grads=True)
        except RuntimeError as error:
            message = f"The network has no gradient: {explain(error)}. So more layers than need it "
            warnings.warn(f"{message}may keep more than 8 bits, from the first on.", stacklevel=2)
        squares = (float(slope.detach().nan_to_num(0, 0, 0).norm()) ** 2 for slope in slopes)
        return [(step, square) for (step, _), square in zip(gates, squares, strict=True)]


def _swapped(args: Any, by_identity: Mapping[int, Tensor]) -> Any:
    return map_aggregate(args, lambda x: by_identity.get(id(x), x))


def _nearest(layer: Layer, program: Program) -> Tensor:
    """The weight at its nearest 8-bit codes, with no search for the scales."""
    weight, axis = program.tensors[layer.weight], layer.layout.filter_axis
    largest = weight.abs().amax([x for x in range(weight.ndim) if x != axis], keepdim=True)
    step = (largest / code_range(layer.quantizer.code_bits(8))[1]).clamp_min(SMALLEST_SCALE)
    return (weight / step).round_().mul_(step)


def _mean_outputs(outputs: Sequence[Any]) -> Iterator[Any]:
    """Each output with its rows at their mean, over all the batches whose rows have that shape.
    A lone sample's own positions stand in for other samples."""
    sums, counts = defaultdict[Any, Any](int), Counter[Any]()
    for output in outputs:
        for index, x in enumerate(map(torch.atleast_1d, tensors_in(output))):
            sums[index, x.shape[1:]] += x.float().nan_to_num(0, 0, 0).sum(0)
            counts[index, x.shape[1:]] += len(x)

    def at_mean(index: int, x: Tensor) -> Tensor:
        mean, count = sums[index, x.shape[1:]], counts[index, x.shape[1:]]
        return (mean / count if count > 1 else mean.mean(0)).to(x).expand_as(x).contiguous()

    for output in outputs:
        parts = enumerate(tensors_in(output))
        yield with_tensors(
            output, [at_mean(i, x) if x.is_floating_point() else x for i, x in parts]
        )
