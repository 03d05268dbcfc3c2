"""Budgets, and the exact cost of a network as a function of the sets that it keeps."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor, nn

from energy import mac_terms, samples_in
from graphs import Coupling, Op, Program, spread
from trainloop import InputError

Kind = Literal["prune", "macs", "params", "latency", "energy"]
_UNITS = {"macs": "MACs", "params": "parameters", "latency": "time", "energy": "energy"}


class UnreachableBudget(InputError):
    """No choice of channels meets the budget. The message gives the best reachable value."""


@dataclass(frozen=True)
class Budget:
    """`prune`: remove this fraction of the sets. Any other kind: keep at most this fraction."""

    kind: Kind
    value: float

    def __post_init__(self) -> None:
        if not isinstance(self.value, int | float) or not 0 < self.kept_fraction <= 1:
            bounds = "from 0 to below 1" if self.kind == "prune" else "above 0 and at most 1"
            raise InputError(f"A {self.kind} budget is a fraction {bounds}, not {self.value!r}.")

    @property
    def kept_fraction(self) -> float:
        return 1 - self.value if self.kind == "prune" else self.value

    @property
    def is_measured(self) -> bool:
        """Whether only a measurement shows that it is met, and no count of the kept sets."""
        return self.kind in ("latency", "energy")

    def limit(self, total: int) -> int:
        # Rounding first keeps 1 - 0.9 from falling just short of a tenth.
        return math.floor(round(self.kept_fraction * total, 6))

    def __str__(self) -> str:
        if self.kind == "prune":
            return f"removing {100 * self.value:g}% of the channels"
        return f"keeping at most {100 * self.value:g}% of the {_UNITS[self.kind]}"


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
    return [
        (
            math.prod(program.examples[name].shape[axis] for name, axis in term) // samples,
            [coupling.axes[n][axis] for n, axis in term if axis in coupling.axes.get(n, {})],
        )
        for term in mac_terms(op, program)
    ]


class Cost:
    """The exact count of channels, MACs or parameters: a sum of products of kept widths."""

    def __init__(self, count: int, terms: Iterable[Term]) -> None:
        self.count, self.terms = count, list(terms)

    @classmethod
    def of(cls, kind: Kind, model: nn.Module, program: Program, coupling: Coupling) -> "Cost":
        if kind == "prune":
            terms = (Term.product("", len(sets), [sets]) for sets in coupling.families)
        elif kind == "params":
            terms = (
                Term.product(name, p.numel(), [*coupling.axes.get(name, {}).values()])
                for name, p in model.named_parameters()
            )
        else:
            terms = (
                Term.product(op.name, macs, axes)
                for op in program.ops
                for macs, axes in mac_products(op, program, coupling)
            )
        return cls(coupling.count, terms)

    def without(self, owners: Collection[str]) -> "Cost":
        return Cost(self.count, (term for term in self.terms if term.owner not in owners))

    def __call__(self, kept: Tensor) -> int:
        """The cost of the network that keeps the sets in this mask (S,)."""
        return round(float(self._evaluate(kept.cpu().double())))

    @cached_property
    def total(self) -> int:
        return self(torch.ones(self.count))

    @cached_property
    def per_set(self) -> Tensor:
        """(S,): what removing each set from the whole network saves, to first order."""
        kept = torch.ones(self.count, dtype=torch.float64)
        return torch.func.grad(self._evaluate)(kept).float()

    def _evaluate(self, kept: Tensor) -> Tensor:
        costs = (t.at(*(spread(kept, sets, 1).sum() for sets in t.axes)) for t in self.terms)
        return sum(costs, kept.new_zeros(()))
