"""The kinds of budget. Each class knows its price, its check and its wording.

A new kind is a subclass of `Budget` here, and a flag in `gnnprune/settings/evaluation.py`.
"""

import math
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

from torch import Tensor, nn

from graphs.channels.coupling import Coupling
from graphs.ir.program import Program
from graphs.runtime.probes import natural_step
from mlbase.batches import Batch
from mlbase.errors import InputError
from pruning.core.budget import Budget, Term
from pruning.methods.channels.analysis import Analysis
from pruning.search.choice import Choice
from pruning.search.energy_search import EnergySearch
from pruning.search.instruments import Instruments
from pruning.search.planning import Planner


class ChannelBudget(Budget):
    """Its `value` is the fraction of the sets to remove. Its users want fewer MACs too, so sets
    are still priced by those."""

    name, keyword, unit = "prune", "ratio", "channels"
    bounds, rounds = "from 0 to below 1", True

    @classmethod
    def terms(cls, model: nn.Module, program: Program, coupling: Coupling) -> Iterable[Term]:
        return (Term.product("", len(sets), [sets]) for sets in coupling.families)

    @property
    def kept_fraction(self) -> float:
        return 1 - self.value

    def step(self, full: int, width: int) -> int:
        """Finer as a layer narrows, so that every width has one nearby."""
        return natural_step(width)

    def worth(self, per_price: Tensor, analysis: Analysis) -> Tensor:
        """Every set counts as one."""
        return per_price

    def describe_best(self, kept: float) -> str:
        return f"the most is {1 - kept:.4g}"

    def __str__(self) -> str:
        return f"removing {100 * self.value:g}% of the {self.unit}"


class MacBudget(Budget):
    name, keyword, unit = "macs", "max_macs", "MACs"

    def recount(self, model: nn.Module, analysis: Analysis) -> float | None:
        """The capture may lack some of the network, and a cut may send rows to other experts."""
        before = analysis.real_macs_before
        return analysis.real_macs(model) / before if before > 0 else None


class ParameterBudget(Budget):
    name, keyword, unit = "params", "max_params", "parameters"
    priced_by = "params"

    @classmethod
    def terms(cls, model: nn.Module, program: Program, coupling: Coupling) -> Iterable[Term]:
        return (
            Term.product(name, p.numel(), [*coupling.axes.get(name, {}).values()])
            for name, p in model.named_parameters()
        )


class LatencyBudget(Budget):
    name, keyword, unit = "latency", "max_latency", "time"
    own_keywords = ("latency_table",)
    is_measured, rounds = True, True

    def step(self, full: int, width: int) -> int:
        return natural_step(full)

    def choose(
        self, planner: Planner, coupling: Coupling, instruments: Instruments, refit: bool
    ) -> Choice:
        rounded = bool(instruments.precisions)
        return planner.for_latency(self, instruments.bench, instruments.table, rounded=rounded)

    def check(self, planner: Planner, instruments: Instruments) -> None:
        if instruments.table:
            super().check(planner, instruments)


class EnergyBudget(Budget):
    """With precisions, it is for the quantized network. Without, the float one must meet it."""

    name, keyword, unit = "energy", "max_energy", "energy"
    own_keywords = ("precisions", "hardware")
    is_measured = True

    def choose(
        self, planner: Planner, coupling: Coupling, instruments: Instruments, refit: bool
    ) -> Choice:
        return EnergySearch(planner, self, instruments, refit).choose()

    def check(self, planner: Planner, instruments: Instruments) -> None:
        EnergySearch(planner, self, instruments).check_reachable()

    def limit_for_bits(self, analysis: Analysis, instruments: Instruments) -> Any:
        if not instruments.precisions:
            return None
        original = instruments.energy_pj(analysis.model, analysis.whole_sample)
        return instruments.energy_limit(original, self.value)

    def remeasure(
        self,
        model: nn.Module,
        original: nn.Module,
        sample: Sequence[Batch],
        instruments: Instruments,
    ) -> float | None:
        """Training moves the zeros that some hardware models skip."""
        if instruments.precisions:
            return None
        return instruments.energy_pj(model, sample) / instruments.energy_pj(original, sample)


class DropBudget(Budget):
    """Its `value` is the quality that may be lost. A search over the other kinds meets it."""

    name, keyword, unit = "drop", "max_drop", "quality"

    def __post_init__(self) -> None:
        is_number = isinstance(self.value, Real) and not isinstance(self.value, bool)
        if not (is_number and 0 <= self.value < math.inf):
            raise InputError(
                "max_drop= is 0 or more, in points for a measure in percent, and else in percent "
                f"of the original's value. It cannot be {self.value!r}."
            )

    @property
    def kept_fraction(self) -> float:
        return 1.0

    def check(self, planner: Planner, instruments: Instruments) -> None:
        raise InputError("prune does not search. Call gnnprune.compress(model, data, max_drop=).")

    def __str__(self) -> str:
        return f"losing at most {self.value:g} in {self.unit}"
