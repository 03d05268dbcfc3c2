"""The pruning that the Python API and `evaluate.py` share."""

from dataclasses import dataclass
from functools import cached_property

from energy import Bench, HardwareModel, LatencyTable
from gnnprune.pipeline.energy_search import EnergySearch
from gnnprune.results.networks import Pruned
from gnnprune.results.saved import Origin
from gnnprune.settings import QuantizationSettings
from pruning import Analysis, Budget, Choice, Planner, WidthRules, prune_by


@dataclass(frozen=True)
class Deployment:
    """Where time and energy are spent. A `table` stands for another machine, in `bench`'s place.

    A budget of energy is for the network as `quantization` will leave it.
    """

    bench: Bench
    table: LatencyTable | None
    hardware: HardwareModel
    quantization: QuantizationSettings


def check_reachable(
    analysis: Analysis, budget: Budget, shape: WidthRules, target: Deployment
) -> None:
    """Before any scoring: raise `UnreachableBudget` if even the cheapest sets cost too much."""
    cheapest = -analysis.cost(budget.kind).per_set.log1p()
    PruneStage(Planner(analysis, cheapest, shape), budget, target).check_reachable()


@dataclass(frozen=True)
class PruneStage:
    planner: Planner
    budget: Budget
    target: Deployment
    refit: bool = True

    def check_reachable(self) -> None:
        """Raise `UnreachableBudget` if that shows without a clock. Any scores serve for this."""
        planner, budget = self.planner, self.budget
        if budget.kind == "energy":
            self._energy_search.check_reachable()
        elif budget.kind != "latency":
            planner.choose(budget, planner.analysis.coupling)
        elif self.target.table:
            self.choose()

    def choose(self) -> Choice:
        """For a budget that is measured, which takes a while and may differ from run to run."""
        if self.budget.kind == "latency":
            return self.planner.for_latency(self.budget, self.target.bench, self.target.table)
        return self._energy_search.choose()

    def run(self, origin: Origin, choice: Choice | None = None) -> Pruned:
        analysis, budget = self.planner.analysis, self.budget
        if budget.is_measured:
            chosen = choice or self.choose()
            model, cut = prune_by(analysis, lambda _: chosen, budget, refit=self.refit)
        else:
            model, cut = self.planner.prune(budget, refit=self.refit)
        precisions = self.target.quantization.precisions if budget.is_measured else ()
        energy = self._energy_search.limit if budget.kind == "energy" and precisions else None
        parts = analysis.program.parts
        return Pruned(
            model, analysis.signature, origin, cut, analysis.model, parts, None, precisions, energy
        )

    @cached_property
    def _energy_search(self) -> EnergySearch:
        hardware, settings = self.target.hardware, self.target.quantization
        return EnergySearch(self.planner, self.budget, hardware, settings, self.refit)
