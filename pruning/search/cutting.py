"""Choose, refit, cut and check."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from graphs import Coupling, Pin, Site, spread, without_branches
from pruning.recovery import refitting
from pruning.recovery.training.taps import Tap, find_taps
from pruning.removal.branches import with_stubs
from pruning.removal.surgery import cut
from pruning.search.analysis import Analysis
from pruning.search.budget import Budget
from pruning.search.choice import Choice
from trainloop import Batch, InputError, seeded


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
    name of each layer of a stack that was numbered again, or "" for one that went.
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
        program = without_branches(analysis.program, (x.branch for x in removals))
        # What lies inside a removed branch goes with its stubs, and needs no cutting.
        kept = torch.stack([choice.kept, *(x.interior for x in removals)]).any(0)
        refitted: set[str] = set()
        if refit and (removals or not kept.all()):
            with seeded(analysis.seed):
                program, refitted = refitting.refit(
                    analysis.program,
                    coupling,
                    kept,
                    sample or analysis.sample,
                    program,
                    shrinks_huge_tokens=analysis.task.shrinks_huge_tokens,
                )
        model = with_stubs(cut(analysis.model, program, coupling, kept), removals)
        if (problem := analysis.verifier.mismatch(model, program, coupling, kept)) is None:
            return model, _describe(analysis, coupling, choice, budget, refitted)
        coupling = _without_faults(analysis, coupling, kept, problem)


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
