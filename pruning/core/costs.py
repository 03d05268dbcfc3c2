"""A network's exact cost, as a function of the sets that it keeps."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from energy.macs import example_macs, mac_terms, samples_in
from graphs.channels.coupling import PINNED, Coupling, spread
from graphs.ir.kinds import SOFTMAXES
from graphs.ir.layers import weight_layout
from graphs.ir.program import Op, Program
from graphs.runtime.probes import Probe

LayerPrices = Callable[[Sequence[Probe]], Sequence[float]]
"""What each of some new layers would cost. Their rows are those of one sample."""

# What a quantized file holds besides weights: a layer's operators, and each of its channels' scale,
# zero point and bias. In bytes, of which a weight takes a half.
_LAYER_BYTES, _CHANNEL_BYTES, _WEIGHT_BYTES = 1100, 9, 0.5


@dataclass(frozen=True, eq=False)
class Term:
    """A part of a cost, which goes if the operator or tensor `owner` does.

    `at` takes a size, or an array of sizes, for each of `axes`.
    """

    owner: str
    axes: tuple[Tensor, ...]
    at: Callable[..., Any]

    @classmethod
    def product(cls, owner: str, full: float, axes: Sequence[Tensor]) -> "Term":
        """The `full` cost, times the kept fraction of each axis."""
        unit = full / math.prod(map(len, axes))
        return cls(owner, tuple(axes), lambda *sizes: math.prod(sizes, start=unit))

    @property
    def full(self) -> float:
        return float(self.at(*map(len, self.axes)))

    def times(self, factor: float) -> "Term":
        return self if factor == 1 else replace(self, at=lambda *sizes: factor * self.at(*sizes))


def sets_on(name: str, axis: int, program: Program, coupling: Coupling) -> Tensor:
    shape = program.examples[name].shape
    return coupling.axes.get(name, {}).get(axis % len(shape), torch.full((shape[axis],), PINNED))


def mac_products(op: Op, program: Program, coupling: Coupling) -> list[tuple[int, list[Tensor]]]:
    """The operator's MACs per sample in parts, each with the axes that it is proportional to."""
    samples = samples_in(op, program, len(program.signature.example))
    load = program.loads.get(op.name, 1)
    return [
        (
            int(load * math.prod(program.examples[n].shape[axis] for n, axis in term)) // samples,
            [coupling.axes[n][axis] for n, axis in term if axis in coupling.axes.get(n, {})],
        )
        for term in mac_terms(op, program)
    ]


@dataclass(frozen=True, eq=False)
class Cost:
    """A sum of `terms`, for the network that has only the sets in the mask `kept` (S,).

    An edit that adds layers asks for their price `of_layers`. `scales` are what edits have
    multiplied each owner's terms by, which holds for the layers that replace it too.
    """

    terms: Sequence[Term]
    kept: Tensor
    of_layers: LayerPrices
    scales: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def whole(cls, terms: Sequence[Term], coupling: Coupling, of_layers: LayerPrices) -> "Cost":
        return cls(terms, torch.ones(coupling.count, dtype=torch.bool), of_layers)

    @classmethod
    def of(cls, kind: str, model: nn.Module, program: Program, coupling: Coupling) -> "Cost":
        """What a budget of this kind counts. MACs stand in for a cost that has to be measured."""
        if kind == "prune":
            parts = [("", len(sets), [sets]) for sets in coupling.families]
        elif kind in ("params", "size"):
            sizes = ((name, x.numel()) for name, x in model.named_parameters())
            parts = [(name, n, [*coupling.axes.get(name, {}).values()]) for name, n in sizes]
            parts += _file_overheads(program, coupling) if kind == "size" else []
        else:
            parts = [
                (op.name, *x) for op in program.ops for x in mac_products(op, program, coupling)
            ]

        def of_layers(probes: Sequence[Probe]) -> list[float]:
            if kind == "size":
                return [x.weights + sum(_overheads(x.outputs)) for x in probes]
            return [x.weights if kind == "params" else x.macs for x in probes]

        return cls.whole([Term.product(*x) for x in parts], coupling, of_layers)

    def __call__(self, kept: Tensor) -> int:
        """The cost of the network that keeps the sets in this mask (S,)."""
        return round(float(self._evaluate(kept.cpu().double())))

    @cached_property
    def total(self) -> int:
        return self(self.kept)

    @cached_property
    def per_set(self) -> Tensor:
        """(S,): what removing each set saves, to first order."""
        return torch.func.grad(self._evaluate)(self.kept.double()).float()

    @cached_property
    def full(self) -> float:
        """With every set."""
        return sum(term.full for term in self.terms)

    @cached_property
    def by_owner(self) -> dict[str, float]:
        found = defaultdict[str, float](float)
        for term in self.terms:
            found[term.owner] += float(term.at(*(int(n) for n in _sizes(term, self.kept))))
        return dict(found)

    def thinned(self, program: Program, shares: Mapping[str, float]) -> "Cost":
        """With only a share of some operators' positions: their pixels or tokens. Attention pairs
        the positions, so it falls with the square."""

        def factor(op: Op) -> float:
            is_product = mac_terms(op, program) and not weight_layout(op, program)
            return shares[op.name] ** (2 if is_product or op.kind in SOFTMAXES else 1)

        factors = {x.owner: factor(program.op(x.owner)) for x in self.terms if x.owner in shares}
        scales = {owner: x * self.scales.get(owner, 1) for owner, x in factors.items()}
        terms = [term.times(factors.get(term.owner, 1)) for term in self.terms]
        return replace(self, terms=terms, scales={**self.scales, **scales})

    def _evaluate(self, kept: Tensor) -> Tensor:
        return sum((term.at(*_sizes(term, kept)) for term in self.terms), kept.new_zeros(()))


def _overheads(channels: int) -> tuple[int, int]:
    """Of a layer and of its channels, as so many weights."""
    return round(_LAYER_BYTES / _WEIGHT_BYTES), round(channels * _CHANNEL_BYTES / _WEIGHT_BYTES)


def _file_overheads(program: Program, coupling: Coupling) -> list[tuple[str, int, list[Tensor]]]:
    parts: list[tuple[str, int, list[Tensor]]] = []
    for op in program.ops:
        if layout := weight_layout(op, program):
            sets = sets_on(op.name, layout.channel_axis, program, coupling)
            own, of_channels = _overheads(len(sets))
            parts += [(op.name, own, []), (op.name, of_channels, [sets])]
    return parts


def _sizes(term: Term, kept: Tensor) -> list[Tensor]:
    return [spread(kept, sets, 1).sum() for sets in term.axes]


def is_mostly(program: Program, holds: Callable[[Op, Program], bool]) -> bool:
    """Whether the operators for which this `holds` do over half of the MACs."""
    macs = {op: example_macs(op, program) for op in program.ops}
    return 2 * sum(own for op, own in macs.items() if holds(op, program)) > sum(macs.values())
