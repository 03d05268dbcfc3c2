"""A network's exact cost, as a function of the sets that it keeps."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from energy.macs import example_macs, mac_terms, samples_in
from graphs.channels.coupling import Coupling, spread
from graphs.ir.program import Op, Program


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
    """A sum of `terms`, for the network that has only the sets in the mask `kept` (S,)."""

    terms: Sequence[Term]
    kept: Tensor

    @classmethod
    def of(cls, kind: str, model: nn.Module, program: Program, coupling: Coupling) -> "Cost":
        """What a budget of this kind counts. MACs stand in for a cost that has to be measured."""
        if kind == "prune":
            parts = [("", len(sets), [sets]) for sets in coupling.families]
        elif kind == "params":
            sizes = ((name, x.numel()) for name, x in model.named_parameters())
            parts = [(name, n, [*coupling.axes.get(name, {}).values()]) for name, n in sizes]
        else:
            parts = [
                (op.name, *x) for op in program.ops for x in mac_products(op, program, coupling)
            ]
        return cls([Term.product(*x) for x in parts], torch.ones(coupling.count, dtype=torch.bool))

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

    def _evaluate(self, kept: Tensor) -> Tensor:
        costs = (t.at(*(spread(kept, sets, 1).sum() for sets in t.axes)) for t in self.terms)
        return sum(costs, kept.new_zeros(()))


def is_mostly(program: Program, holds: Callable[[Op, Program], bool]) -> bool:
    """Whether the operators for which this `holds` do over half of the MACs."""
    macs = {op: example_macs(op, program) for op in program.ops}
    return 2 * sum(own for op, own in macs.items() if holds(op, program)) > sum(macs.values())
