"""What every budget knows, and a network's exact cost as a function of the sets that it keeps."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from energy.macs import mac_terms, samples_in
from graphs.channels.coupling import Coupling, spread
from graphs.ir.program import Op, Program
from mlbase.batches import Batch
from mlbase.errors import InputError
from pruning.core.scores import floored

if TYPE_CHECKING:
    from pruning.methods.channels.analysis import Analysis
    from pruning.search.choice import Choice
    from pruning.search.instruments import Instruments
    from pruning.search.planning import Planner


class UnreachableBudget(InputError):
    """No choice of channels meets the budget. The message gives the best reachable value."""


@dataclass(frozen=True)
class Budget:
    """Keep at most the fraction `value` of some cost. `Budget(kind, value)` gives an instance of
    that kind's class, from `budget_kinds.py`.

    The defaults here suit a cost that `terms` counts exactly from the widths.
    """

    kind: str
    value: float

    kinds: ClassVar[dict[str, type["Budget"]]] = {}
    name: ClassVar[str]
    keyword: ClassVar[str]
    """Its argument of `gnnprune.prune`."""
    own_keywords: ClassVar[tuple[str, ...]] = ()
    """Further arguments, which have a use only with this kind."""
    unit: ClassVar[str]
    bounds: ClassVar[str] = "above 0 and at most 1"
    priced_by: ClassVar[str] = "macs"
    """The kind whose cost per set a scorer weighs each set against."""
    is_measured: ClassVar[bool] = False
    """Whether only a measurement shows that it is met, and no count of the kept sets."""
    rounds: ClassVar[bool] = False
    """Whether widths are multiples of `step`, unless the user says."""

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            Budget.kinds[cls.name] = cls

    def __new__(cls, kind: str = "", value: float = 1.0) -> "Budget":
        return super().__new__(cls.of_kind(kind) if cls is Budget else cls)

    def __post_init__(self) -> None:
        if not isinstance(self.value, int | float) or not 0 < self.kept_fraction <= 1:
            raise InputError(
                f"A {self.kind} budget is a fraction {self.bounds}, not {self.value!r}."
            )

    @classmethod
    def of_kind(cls, kind: str) -> type["Budget"]:
        if kind not in cls.kinds:
            raise InputError(f"A budget's kind is one of {', '.join(cls.kinds)}, not {kind!r}.")
        return cls.kinds[kind]

    @classmethod
    def terms(cls, model: nn.Module, program: Program, coupling: Coupling) -> Iterable["Term"]:
        """The cost as a function of the widths. MACs stand in for one that has to be measured."""
        return (
            Term.product(op.name, macs, axes)
            for op in program.ops
            for macs, axes in mac_products(op, program, coupling)
        )

    @property
    def kept_fraction(self) -> float:
        return self.value

    def limit(self, total: int) -> int:
        # Rounding first keeps 1 - 0.9 from falling just short of a tenth.
        return math.floor(round(self.kept_fraction * total, 6))

    def step(self, full: int, width: int) -> int:
        """What `width` must be a multiple of, in a layer that had `full` channels."""
        return 1

    def worth(self, per_price: Tensor, analysis: "Analysis") -> Tensor:
        """(S,): what each set is worth, from that per unit of its price."""
        return per_price * floored(analysis.price(self.kind))

    def choose(
        self, planner: "Planner", coupling: Coupling, instruments: "Instruments", refit: bool
    ) -> "Choice":
        return planner.choose(self, coupling)

    def check(self, planner: "Planner", instruments: "Instruments") -> None:
        """Raise `UnreachableBudget` if that shows quickly, without a clock. Any scores serve."""
        self.choose(planner, planner.analysis.coupling, instruments, False)

    def recount(self, model: nn.Module, analysis: "Analysis") -> float | None:
        """The fraction that the real `model` keeps, if that can differ from what `terms` give."""
        return None

    def limit_for_bits(self, analysis: "Analysis", instruments: "Instruments") -> Any:
        """What it leaves for quantization to meet, if the cut alone does not meet it."""
        return None

    def remeasure(
        self,
        model: nn.Module,
        original: nn.Module,
        sample: Sequence[Batch],
        instruments: "Instruments",
    ) -> float | None:
        """The fraction that a retrained `model` achieves, if its weights' values matter."""
        return None

    def describe_best(self, kept: float) -> str:
        return f"the least is {kept:.4g}"

    def __str__(self) -> str:
        return f"keeping at most {100 * self.value:g}% of the {self.unit}"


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


class Cost:
    """The exact count of channels, MACs or parameters: a sum of products of kept widths."""

    def __init__(self, count: int, terms: Iterable[Term]) -> None:
        self.count, self.terms = count, list(terms)

    @classmethod
    def of(cls, kind: str, model: nn.Module, program: Program, coupling: Coupling) -> "Cost":
        return cls(coupling.count, Budget.of_kind(kind).terms(model, program, coupling))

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
