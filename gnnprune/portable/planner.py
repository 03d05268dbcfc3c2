"""From scores and a budget to a stock model whose config states the cut."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from gnnprune.portable.blueprint import Blueprint, FieldPath
from gnnprune.portable.dimensions import SharedWidth, Stack, find_dimensions
from gnnprune.portable.fields import DepthField, WidthField
from gnnprune.portable.search import Ladder, Mixtures
from gnnprune.portable.stock import renamed, restated, states_sizes
from graphs.channels.coupling import Coupling
from mlbase.batches import float_outputs
from mlbase.devices import seeded
from mlbase.errors import InputError
from mlbase.modules import feed_copy
from mlbase.progress import track
from pruning.core.budget import Budget
from pruning.core.evaluator import Evaluator
from pruning.methods.channels.analysis import Analysis
from pruning.methods.channels.layers import RemoveLayer
from pruning.recovery.trials import Trials
from pruning.search.choice import Choice, check_scores, unreachable
from pruning.search.cutting import PruningReport
from pruning.search.planning import WidthRules

# The two models have the same tensors, and run the same operators.
_TOLERANCE = 1e-4
# Tokens or patches to judge on. A language model has hundreds in a sample, a sentence a dozen.
_POSITIONS, _FEWEST_SAMPLES, _MOST_SAMPLES = 4096, 8, 128
_FITTED_PER_JUDGED = 4


def check_portable(model: nn.Module, budgets: Iterable[Budget] = ()) -> Blueprint:
    """Refuse what needs no analysis to be refused."""
    name = type(model).__name__
    if (blueprint := Blueprint.of(model)) is None:
        raise InputError(
            f"A portable cut needs a model that transformers builds from its config, and this "
            f"{name} is not one. Prune it without portable, and open it with gnnprune.load."
        )
    if not states_sizes(blueprint, model):
        raise InputError(f"This {name} has other sizes than its config. Start from the original.")
    for budget in budgets:
        _check_counted(budget)
    return blueprint


def _check_counted(budget: Budget) -> None:
    if budget.is_measured:
        raise InputError(
            f"A portable cut meets a budget of channels, MACs or parameters, not of {budget.unit}."
        )


@dataclass(frozen=True, eq=False)
class PortablePlanner:
    """The removals of its `analysis` are whole layers, in the place of residual branches."""

    analysis: Analysis
    blueprint: Blueprint
    widths: Sequence[SharedWidth]
    stacks: Sequence[Stack]

    @classmethod
    def of(cls, analysis: Analysis, rules: WidthRules) -> "PortablePlanner":
        blueprint, name = check_portable(analysis.model), type(analysis.model).__name__
        if analysis.program.parts:
            raise InputError(f"A portable cut needs all of {name}: {analysis.program.why_parts}")
        widths, stacks = find_dimensions(analysis, blueprint, rules)
        if not widths and not stacks:
            raise InputError(
                f"No field of {name}'s config states a width or a depth that may be cut here. "
                "Prune it without portable."
            )
        layers = {x.branch.add: x for stack in stacks for x in stack.removals.values()}
        by_layers = copy.copy(analysis)
        vars(by_layers)["removals"] = layers
        return cls(by_layers, blueprint, widths, stacks)

    def check(self, budget: Budget) -> None:
        """Before any measurement: raise `UnreachableBudget` if the deepest cut costs too much."""
        orders = [list(x.removals.values())[: x.field.value - 1] for x in self.stacks]
        coupling = self.analysis.coupling
        self._search(budget, torch.zeros(coupling.count), coupling, orders)

    def choose(self, budget: Budget, scores: Tensor, coupling: Coupling) -> Choice:
        check_scores(scores, coupling)
        return self._search(budget, scores.detach().cpu(), coupling, self._orders).best()

    def as_stock(
        self, model: nn.Module, cut: PruningReport
    ) -> tuple[nn.Module, PruningReport, dict[str, tuple[int, int]]]:
        """The stock model that equals a cut of `choose`'s, its report, and each field of the
        config that changed, before and after."""
        changes: dict[FieldPath, Any] = {}
        sources: dict[str, str] = {}
        for width in self.widths:
            # A removed layer's family keeps nothing.
            if count := max(int(cut.choice.kept[sets].sum()) for sets in width.families):
                changes |= width.keeping(count)
        for stack in self.stacks:
            gone = [i for i, x in stack.removals.items() if x.branch.add in cut.choice.branches]
            fields, names = stack.without(gone)
            changes, sources = changes | fields, sources | names
        changed = {x.path: x.value for x in self._fields if changes.get(x.path, x.value) != x.value}
        stock = restated(model, self.blueprint.with_fields(changes), sources)
        self._check_equal(stock, model)
        places = {old: new for new, old in sources.items()} | dict.fromkeys(cut.stubs, "")
        staying = (
            x for x in cut.taps if not any(f"{x.module}.".startswith(f"{s}.") for s in cut.stubs)
        )
        taps = tuple(replace(tap, renamed=renamed(tap.module, places)) for tap in staying)
        summary = {".".join(path): (before, changes[path]) for path, before in changed.items()}
        return stock, replace(cut, taps=taps, moved=places), summary

    @property
    def _fields(self) -> list[WidthField | DepthField]:
        return [
            *(x for width in self.widths for x in width.fields),
            *(x.field for x in self.stacks),
        ]

    def _search(
        self,
        budget: Budget,
        scores: Tensor,
        coupling: Coupling,
        orders: Sequence[Sequence[RemoveLayer]],
    ) -> Mixtures:
        _check_counted(budget)
        ladders = [Ladder.of_width(x, x.above_floors(coupling), scores) for x in self.widths]
        search = Mixtures(
            self.analysis, self._trials, [*ladders, *map(Ladder.of_layers, orders)], budget
        )
        if search.least > search.limit:
            names = (".".join(field.path) for field in self._fields)
            rule = f"since a portable cut can change only {', '.join(names)}"
            raise unreachable(coupling, budget, search.least / search.counted.total, rule)
        return search

    @cached_property
    def _trials(self) -> Trials:
        analysis, program = self.analysis, self.analysis.program
        rows = (
            program.examples[x.op.name].numel() // len(x.sets) for x in analysis.coupling.writers
        )
        positions = max(1, max(rows) // len(program.signature.example))
        count = min(max(_POSITIONS // positions, _FEWEST_SAMPLES), _MOST_SAMPLES)
        judged = Evaluator(analysis.calibration.last(count))
        return replace(analysis.trials(_FITTED_PER_JUDGED * count), evaluator=judged)

    @cached_property
    def _orders(self) -> list[list[RemoveLayer]]:
        return [self._order(stack) for stack in self.stacks]

    def _order(self, stack: Stack) -> list[RemoveLayer]:
        """The layers that are least missed come first, as far as the stock model can lack them."""
        plain = replace(self._trials, layers=())
        losses = [plain.distance([x]) for x in track(stack.removals.values(), "weighing layers")]
        waiting = [number for _, number in sorted(zip(losses, stack.removals, strict=True))]
        gone: list[int] = []
        while len(gone) < stack.field.value - 1:
            able = (i for i in waiting if stack.can_lose([*gone, i], self.analysis, self.blueprint))
            if (number := next(able, None)) is None:
                break
            waiting.remove(number)
            gone.append(number)
        return [stack.removals[number] for number in gone]

    @torch.no_grad()
    def _check_equal(self, stock: nn.Module, model: nn.Module) -> None:
        outputs = []
        for network in (stock, model):
            with seeded(0):
                output = feed_copy(network, self.analysis.signature.example)
            outputs.append(
                torch.cat([x.flatten() for x in float_outputs(output)]).nan_to_num(0, 0, 0)
            )
        new, old = outputs
        if new.shape != old.shape or (new - old).norm() > _TOLERANCE * old.norm():
            raise InputError(
                f"{type(model).__name__}, built from the changed config, differs from the cut. "
                "Prune it without portable."
            )
