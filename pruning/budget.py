"""Budgets, and the exact cost of a network as a function of the sets that it keeps."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor, nn

from energy import mac_terms, samples_in
from graphs import Coupling, Program, spread
from trainloop import InputError

Kind = Literal["prune", "macs", "params"]


class UnreachableBudget(InputError):
    """No choice of channels meets the budget. The message gives the best reachable value."""


@dataclass(frozen=True)
class Budget:
    """`prune`: remove this fraction of the sets. `macs`, `params`: keep at most this fraction."""

    kind: Kind
    value: float

    def __post_init__(self) -> None:
        if not isinstance(self.value, int | float) or not 0 < self.kept_fraction <= 1:
            bounds = "from 0 to below 1" if self.kind == "prune" else "above 0 and at most 1"
            raise InputError(f"A {self.kind} budget is a fraction {bounds}, not {self.value!r}.")

    @property
    def kept_fraction(self) -> float:
        return 1 - self.value if self.kind == "prune" else self.value

    def limit(self, total: int) -> int:
        # Rounding first keeps 1 - 0.9 from falling just short of a tenth.
        return math.floor(round(self.kept_fraction * total, 6))

    def __str__(self) -> str:
        if self.kind == "prune":
            return f"removing {100 * self.value:g}% of the channels"
        unit = "MACs" if self.kind == "macs" else "parameters"
        return f"keeping at most {100 * self.value:g}% of the {unit}"


class Cost:
    """The sum over terms of (full cost) x (the product of the kept fractions of its axes)."""

    def __init__(self, count: int, terms: Iterable[tuple[int, list[Tensor]]]) -> None:
        self.count = count
        self._fixed = 0
        self._terms: list[tuple[float, list[Tensor]]] = []
        for full, axes in terms:
            if axes:
                self._terms.append((full / math.prod(map(len, axes)), axes))
            else:
                self._fixed += full

    @classmethod
    def of(cls, kind: Kind, model: nn.Module, program: Program, coupling: Coupling) -> "Cost":
        if kind == "prune":
            return cls(coupling.count, [(coupling.count, [torch.arange(coupling.count)])])
        if kind == "params":
            sizes = (
                (p.numel(), [*coupling.axes.get(n, {}).values()])
                for n, p in model.named_parameters()
            )
            return cls(coupling.count, sizes)
        terms = []
        for op in program.ops:
            for term in mac_terms(op, program):
                macs = math.prod(program.examples[name].shape[axis] for name, axis in term)
                axes = [coupling.axes.get(name, {}).get(axis) for name, axis in term]
                shrinking = [sets for sets in axes if sets is not None]
                terms.append(
                    (macs // samples_in(op, program, len(program.signature.example)), shrinking)
                )
        return cls(coupling.count, terms)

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
        total = kept.new_tensor(self._fixed)
        for unit, axes in self._terms:
            total = total + unit * math.prod(spread(kept, sets, 1).sum() for sets in axes)
        return total
