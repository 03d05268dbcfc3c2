"""Which layers can be factored, and at which ranks."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from energy.macs import macs_per_sample
from graphs.ir.layers import weight_layout
from graphs.ir.tracing.agreement import output_if_it_runs
from graphs.runtime.probes import Probe
from mlbase.data.sampling import first_samples
from mlbase.modules import clone, named_tensors
from mlbase.progress import track
from pruning.core.costs import Cost, sets_on
from pruning.core.edits import Edit, Masks
from pruning.core.methods import Inapplicable, Method, Subject
from pruning.methods.factors.decomposition import Whitened
from pruning.methods.factors.edits import Factor, Factorable
from pruning.methods.factors.modules import FACTORABLE, put_factors
from pruning.methods.factors.statistics import LayerStatistics

# A wider layer's Fisher matrix would take too much memory.
_WIDEST = 4096
_SWEEPS, _WEIGHING_SWEEPS = 40, 8
_FEWEST_SAMPLES, _MEASURING_MACS = 48, 15 * 10**10


class Factoring(Method):
    """A plan gives the rank of each layer that it factors, by the operator's name."""

    name, needs_statistics = Factor.method, True

    def __init__(self, subject: Subject, layers: Sequence[Factorable]) -> None:
        self._subject, self._layers = subject, {x.op.name: x for x in layers}
        self._fitted: dict[str, tuple[object, list[Tensor]]] = {}

    @classmethod
    def find(cls, subject: Subject) -> Self:
        if not (layers := [x for x in _plain_layers(subject) if len(x.ranks)]):
            raise Inapplicable(
                "it has no ungrouped convolution or matrix that is a module of its own, is used "
                "once, is not kept, and is large enough to gain"
            )
        if not (layers := _replaceable(subject, layers)):
            raise Inapplicable("its forward reads the weights of its layers itself")
        return cls(subject, layers)

    def plan(self, cost: Cost, limit: float) -> dict[str, int]:
        """Each step takes the rank that adds the least damage for what it saves. Saving more than
        is needed earns nothing, and what is left at the end is given back."""
        if cost.full <= limit:
            return {}
        prices, damage = self._prices(cost), self._damage
        rows, taken = np.arange(len(prices)), np.zeros(len(prices), dtype=int)

        def changes() -> tuple[np.ndarray, np.ndarray, float]:
            now = prices[rows, taken]
            excess = cost.full - (prices[:, 0] - now).sum() - limit
            return now[:, None] - prices, damage - damage[rows, taken, None], excess

        with np.errstate(divide="ignore", invalid="ignore"):
            while True:
                saved, added, excess = changes()
                if excess <= 0 or not (saved > 0).any():
                    break
                rates = np.where(saved > 0, added / saved.clip(max=excess), np.inf)
                row, taken[row] = np.unravel_index(rates.argmin(), rates.shape)
            while True:
                saved, added, excess = changes()
                if not (fits := (added < 0) & (saved >= excess)).any():
                    break
                rates = np.where(fits, added / saved.clip(max=-1e-100), -np.inf)
                row, taken[row] = np.unravel_index(rates.argmax(), rates.shape)
        return self._ranks(taken)

    def cheapest(self, cost: Cost) -> dict[str, int]:
        return self._ranks(self._prices(cost).argmin(1))

    def edits(self, plan: dict[str, int], masks: Masks, effort: float = 1.0) -> list[Edit]:
        """A layer that has lost so many channels that it is cheaper whole stays whole."""
        edits: list[Edit] = []
        for name, rank in plan.items():
            layer, examples = self._layers[name], self._subject.program.examples
            inputs, outputs = (
                masks.get(
                    (value, layer.channel_axis % examples[value].ndim), torch.ones(len(sets)).bool()
                )
                for value, sets in ((layer.op.args[0].name, layer.inputs), (name, layer.outputs))
            )
            shares = inputs.float().mean(), outputs.float().mean()
            first, *middle, last = (stage.weights for stage in layer.stages(rank))
            weights = first * shares[0] + sum(middle) + last * shares[1]
            if weights < layer.shape.weights * shares[0] * shares[1]:
                sweeps = max(1, round(effort * _SWEEPS))
                fit = partial(self._fit, layer, rank, inputs, outputs, sweeps)
                edits.append(Factor(layer, rank, inputs, outputs, fit))
        return edits

    def _ranks(self, columns: np.ndarray) -> dict[str, int]:
        pairs = zip(self._layers.items(), columns, strict=True)
        return {name: int(layer.ranks[column - 1]) for (name, layer), column in pairs if column}

    def _prices(self, cost: Cost) -> np.ndarray:
        """(L, 1 + R): each layer's as it is, and then at each of its ranks."""
        layers = self._layers.values()
        cost.of_layers([x for own in layers for row in own.priced_stages.values() for x in row])
        whole = ([sum(cost.by_owner.get(owner, 0) for owner in x.owners)] for x in layers)
        return _table(
            [*a, *x.prices(cost, x.ranks).sum(0)] for a, x in zip(whole, layers, strict=True)
        )

    @cached_property
    def _damage(self) -> np.ndarray:
        """As `_prices`: the distance that each would add, to second order."""
        layers = track(self._layers.values(), "weighing factors")
        return _table([0, *self._errors(layer) / 2] for layer in layers)

    def _errors(self, layer: Factorable) -> np.ndarray:
        """At each rank. For a matrix they are exact. For a kernel with taps they follow those of a
        matrix made from it, at the rate between the two ranks that one short fit shows."""
        whitened = self._whitened(layer, torch.ones(len(layer.inputs)).bool(), slice(None))
        tails, rate = whitened.tails(layer.shape.kernel).double().numpy(), 1.0
        if layer.has_taps:
            rank = int(layer.ranks[len(layer.ranks) // 3])
            error = whitened.fit(rank, _WEIGHING_SWEEPS, self._subject.calibration.seed)[1]
            rate = float(np.interp(-error, -tails, np.arange(len(tails)))) / rank
        return np.interp(rate * layer.ranks, np.arange(len(tails)), tails)

    def _fit(
        self, layer: Factorable, rank: int, inputs: Tensor, outputs: Tensor, sweeps: int
    ) -> list[Tensor]:
        """Each layer's latest is kept, since budgets that lie close share most ranks."""
        asked = rank, sweeps, inputs.tolist(), outputs.tolist()
        if self._fitted.get(layer.op.name, [None])[0] != asked:
            whitened, seed = self._whitened(layer, inputs, outputs), self._subject.calibration.seed
            self._fitted[layer.op.name] = asked, whitened.fit(rank, sweeps, seed)[0]
        return self._fitted[layer.op.name][1]

    @torch.no_grad()
    def _whitened(self, layer: Factorable, inputs: Tensor, outputs: Tensor | slice) -> Whitened:
        op, found = layer.op, self._statistics
        weight = self._subject.program.tensors[op.args[1].name][outputs]
        weight, fisher = (
            weight.reshape(*weight.shape[:2], -1),
            found.fisher(op)[outputs][:, outputs],
        )
        return Whitened.of(weight, fisher, found.moment(op), found.taps(op), inputs)

    @cached_property
    def _statistics(self) -> LayerStatistics:
        calibration = self._subject.calibration
        affordable = int(_MEASURING_MACS / macs_per_sample(calibration.program))
        sample = first_samples(calibration.sample, max(_FEWEST_SAMPLES, affordable))
        return LayerStatistics(calibration, [x.op for x in self._layers.values()], sample)


def _table(rows: Iterator[Sequence[float]]) -> np.ndarray:
    """Short rows repeat their first entry."""
    listed = list(rows)
    width = max(map(len, listed))
    return np.array([[*row, *[row[0]] * (width - len(row))] for row in listed], dtype=float)


def _plain_layers(subject: Subject) -> Iterator[Factorable]:
    """The layers whose module does nothing but multiply, once, by a weight of its own."""
    program, coupling = subject.program, subject.coupling
    calls = Counter(op.layer for op in program.ops)
    for op in program.ops:
        layout, shape = weight_layout(op, program), Probe.of(op, program, 1)
        if not (layout and shape and op.layer) or layout.transposed or layout.groups > 1:
            continue
        module, names = subject.model.get_submodule(op.layer), op.reads[1:]
        is_plain = isinstance(module, FACTORABLE) and calls[op.layer] == 1
        is_plain &= names == [f"{op.layer}.{name}" for name in named_tensors(module)]
        is_plain &= all(program.owns(op, x) for x in op.args[1:3] if x)
        is_free = not (op.layer in subject.protected or op.name in coupling.scales)
        is_steady = op.name not in program.varying and op.name not in program.unmatched
        if is_plain and is_free and is_steady and max(shape.inputs, shape.outputs) <= _WIDEST:
            values = op.args[0].name, op.name
            sets = (sets_on(name, layout.channel_axis, program, coupling) for name in values)
            yield Factorable(op, shape, *sets)


def _replaceable(subject: Subject, layers: list[Factorable]) -> list[Factorable]:
    """Those whose factors the user's code takes, by bisection."""
    model = clone(subject.model, share_tensors=True)
    put_factors(model, ((x.op.layer, 1) for x in layers))
    for layer in layers:
        for parameter in model.get_submodule(layer.op.layer).parameters():
            parameter.data.fill_(1e-3)
    if output_if_it_runs(model, subject.program.signature.example.resized(2)) is not None:
        return layers
    halves = layers[: len(layers) // 2], layers[len(layers) // 2 :]
    return [x for half in halves for x in _replaceable(subject, half)] if halves[0] else []
