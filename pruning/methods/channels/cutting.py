"""Choose, refit, cut and check."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from graphs.channels.coupling import Coupling, Pin, Site, spread
from graphs.channels.gating import gate_hook
from graphs.ir.branches import Branch, without_branches
from graphs.ir.program import Program
from graphs.ir.runner import run
from mlbase.batches import Batch
from mlbase.data.sampling import both_ends
from mlbase.devices import seeded
from mlbase.errors import InputError
from pruning.core.budget import Budget
from pruning.methods.channels.analysis import Analysis
from pruning.methods.channels.branches import with_stubs
from pruning.methods.channels.surgery import cut
from pruning.recovery import refitting
from pruning.recovery.training.taps import Tap, find_taps
from pruning.search.choice import Choice, cut_to_limit


@dataclass(frozen=True)
class LayerCut:
    """A layer's output channels: how many it had, and the indices of those that stay."""

    layer: str
    before: int
    kept: tuple[int, ...]
    refitted: bool


@dataclass(frozen=True)
class PruningReport:
    """What was asked and achieved. Each pair is (before, after).

    `why_parts` is the reason, if only parts of the network could be captured. `stubs` are the
    layers of the residual branches that went, and `taps` are for retraining. `moved` gives the new
    name of each layer of a stack that was numbered again, or "" for one that went. If the scorer
    gave way to a closed form, that is the `prior`, and `why_prior` is the reason.
    """

    budget: Budget
    channels: tuple[int, int]
    macs: tuple[int, int]
    params: tuple[int, int]
    layers: tuple[LayerCut, ...]
    pins: tuple[Pin, ...]
    choice: Choice = field(compare=False, repr=False)
    why_parts: str = ""
    stubs: tuple[str, ...] = ()
    taps: tuple[Tap, ...] = field(default=(), compare=False, repr=False)
    moved: dict[str, str] = field(default_factory=dict, compare=False, repr=False)
    prior: str = ""
    why_prior: str = ""


def prune_by(
    analysis: Analysis,
    choose: Callable[[Coupling], Choice],
    budget: Budget,
    *,
    refit: bool = True,
    sample: Sequence[Batch] | None = None,
) -> tuple[nn.Module, PruningReport]:
    """A physically smaller copy of the analysed module, proven equal to the gated network.

    If some widths break the module, `choose` is asked again with floors that rule them out.
    Refit takes `sample`, or else the whole calibration sample.
    """
    coupling = analysis.coupling
    while True:
        choice = choose(coupling)
        removals = [analysis.removals[add] for add in choice.branches]
        # What lies inside a removed branch goes with its stubs, and needs no cutting.
        kept = torch.stack([choice.kept, *(x.interior for x in removals)]).any(0)
        fitted = (sample or analysis.sample) if refit else ()
        program, refitted = _refitted(analysis, kept, [x.branch for x in removals], fitted)
        model = with_stubs(cut(analysis.model, program, coupling, kept), removals)
        if (problem := analysis.verifier.mismatch(model, program, coupling, kept)) is None:
            return model, _describe(analysis, coupling, choice, budget, refitted)
        coupling = _without_faults(analysis, coupling, kept, problem)


@dataclass(frozen=True)
class TrialCuts:
    """Cuts that are real but for the surgery: refitted on `fitted`, and measured on `judged`."""

    analysis: Analysis
    fitted: Sequence[Batch]
    judged: Sequence[Batch]

    @classmethod
    def on(cls, analysis: Analysis, samples: int) -> "TrialCuts":
        """With at most so many of the calibration samples for each purpose."""
        fitted, judged = both_ends(analysis.sample, samples)
        return cls(analysis, fitted if analysis.refits else (), judged)

    @torch.no_grad()
    def distance(self, kept: Tensor, branches: Sequence[Branch] = ()) -> float:
        """The task's, with only the `kept` sets (S,), and without the `branches`."""
        program = _refitted(self.analysis, kept, branches, self.fitted)[0]
        gates = gate_hook(self.analysis.coupling, kept)
        outputs = (run(program, batch, gates) for batch in self.judged)
        return self.analysis.task.mean_distance(outputs, self._references, self.judged)

    def distance_by(self, scores: Tensor, kind: str, kept: float) -> float:
        """Where the lowest `scores` go, until this fraction of a `kind` of cost is `kept`."""
        cost = self.analysis.cost(kind)
        return self.distance(cut_to_limit(scores, self.analysis.coupling, cost, kept * cost.total))

    @cached_property
    def _references(self) -> list[Any]:
        return [run(self.analysis.program, batch) for batch in self.judged]


def _refitted(
    analysis: Analysis, kept: Tensor, branches: Sequence[Branch], sample: Sequence[Batch]
) -> tuple[Program, set[str]]:
    program, shrinks = (
        without_branches(analysis.program, branches),
        analysis.task.shrinks_huge_tokens,
    )
    if not sample or (kept.all() and not branches):
        return program, set()
    with seeded(analysis.seed):
        return refitting.refit(
            analysis.program, analysis.coupling, kept, sample, program, shrinks_huge_tokens=shrinks
        )


def _describe(
    analysis: Analysis, coupling: Coupling, choice: Choice, budget: Budget, refitted: set[str]
) -> PruningReport:
    removals = [analysis.removals[add] for add in choice.branches]
    gone = {name for removal in removals for name in removal.names}

    def kept_indices(site: Site) -> tuple[int, ...]:
        stays = spread(choice.kept, site.sets, True) & (site.op.name not in gone)
        return tuple(stays.nonzero().flatten().tolist())

    layers = {
        site.operand: LayerCut(
            site.layer, len(site.sets), kept_indices(site), site.op.name in refitted
        )
        for site in coupling.writers
    }
    channels, macs, params = (
        (cost.total, cost.without(gone)(choice.kept))
        for cost in (analysis.cost("prune"), analysis.cost("macs"), analysis.cost("params"))
    )
    return PruningReport(
        budget,
        channels,
        macs,
        params,
        tuple(layers.values()),
        tuple(dict.fromkeys(coupling.pins)),
        choice,
        analysis.program.why_parts,
        tuple(name for removal in removals for name in removal.stubs),
        find_taps(analysis.program, coupling, choice.kept, choice.branches),
    )


def _without_faults(analysis: Analysis, coupling: Coupling, kept: Tensor, problem: str) -> Coupling:
    """Some faults show only at certain widths, as when `squeeze()` meets a single channel.

    Such a family must then keep twice as many sets as it did.
    """
    faults = analysis.verifier.find_faults(coupling, kept)
    ignored = any(spread(kept, sets, True).sum() < least for sets, least in coupling.floors)
    if ignored or not faults:
        name = type(analysis.model).__name__
        raise InputError(f"{name} fails its check after refit: {problem}. Try refit=False.")
    floors, pins = list(coupling.floors), list(coupling.pins)
    for sets, fault in faults:
        least = min(len(sets), 2 * int(kept[sets].sum()) or 1)
        floors.append((sets, least))
        pins += [
            Pin(site.layer, least, f"with fewer, {fault}")
            for site in coupling.writers
            if torch.isin(site.sets, sets).any()
        ]
    return replace(coupling, floors=tuple(floors), pins=tuple(pins))
