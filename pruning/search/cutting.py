"""Choose, refit, cut and check."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from graphs.channels.coupling import Coupling, Pin, Site, spread
from mlbase.errors import InputError
from mlbase.modules import clone, count_parameters
from pruning.core.budget import Budget
from pruning.core.edits import Edit, applied, priced
from pruning.core.methods import CHANNELS
from pruning.methods.channels.analysis import Analysis
from pruning.recovery.refitting import QUICK_SHARE, refit
from pruning.recovery.training.taps import Tap, find_taps
from pruning.recovery.weights import LayerWeight
from pruning.search.choice import Choice
from pruning.search.savings import Saving, savings_of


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

    `edits` are as they are saved, and the `scorer` chose their channels. `why_parts` is the reason,
    if only parts of the network could be captured. `stubs` are the layers of the residual branches
    that went, and `taps` are for retraining. `moved` gives the new name of each layer of a stack
    that was numbered again, or "" for one that went. `savings` say what each method saved,
    and `passed_over` why any other that was asked for could not apply.
    """

    budget: Budget
    channels: tuple[int, int]
    macs: tuple[int, int]
    params: tuple[int, int]
    layers: tuple[LayerCut, ...]
    pins: tuple[Pin, ...]
    choice: Choice = field(compare=False, repr=False)
    edits: tuple[dict[str, Any], ...] = field(compare=False, repr=False)
    why_parts: str = ""
    stubs: tuple[str, ...] = ()
    taps: tuple[Tap, ...] = field(default=(), compare=False, repr=False)
    moved: dict[str, str] = field(default_factory=dict, compare=False, repr=False)
    scorer: str = ""
    savings: tuple[Saving, ...] = field(default=(), repr=False)
    passed_over: dict[str, str] = field(default_factory=dict, repr=False)


def prune_by(
    analysis: Analysis,
    choose: Callable[[Coupling], Choice],
    budget: Budget,
    *,
    refits: bool = True,
    quick: bool = False,
) -> tuple[nn.Module, PruningReport]:
    """A physically smaller copy of the analysed module, proven equal to the simulated one.

    If some widths break the module, `choose` is asked again with floors that rule them out. A
    `quick` cut serves a trial, and if it is not refitted, only its shapes are right.
    """
    coupling, original = analysis.coupling, analysis.program
    effort = QUICK_SHARE * refits if quick else 1.0
    while True:
        choice = choose(coupling)
        edits = analysis.edits(choice.kept, choice.branches, choice.plans, effort)
        program = refit(analysis.calibration, edits, analysis.layers if refits else (), quick=quick)
        new = {n: x for n, x in program.tensors.items() if x is not original.tensors.get(n)}
        model = applied(analysis.model, [edit for edit in edits if not edit.thins], new)
        if (problem := analysis.verifier.mismatch(model, program)) is None:
            model = _thinned(analysis, model, [edit for edit in edits if edit.thins])
            if refits and analysis.refits and any(edit.changes_gain for edit in edits):
                analysis.gain.restore(model)
            return clone(model), _describe(analysis, coupling, choice, edits, budget, new, model)
        interiors = (analysis.removals[add].interior for add in choice.branches)
        kept = torch.stack([choice.kept, *interiors]).any(0)
        coupling = _without_faults(analysis, coupling, kept, problem)


def _thinned(analysis: Analysis, model: nn.Module, edits: Sequence[Edit]) -> nn.Module:
    """Each of these edits was tried on the original alone."""
    if edits and (problem := analysis.verifier.failure(model := applied(model, edits), False)):
        methods = " and ".join(edit.method for edit in edits)
        raise InputError(
            f"{type(model).__name__} fails under {methods} with the other edits: {problem}. "
            "Name fewer methods."
        )
    return model


def _describe(
    analysis: Analysis,
    coupling: Coupling,
    choice: Choice,
    edits: Sequence[Edit],
    budget: Budget,
    new: Collection[str],
    model: nn.Module,
) -> PruningReport:
    removals = [analysis.removals[add] for add in choice.branches]
    gone = {name for removal in removals for name in removal.names}
    weights = ((op, LayerWeight.of(op, analysis.program)) for op in analysis.layers)
    refitted = {op.name for op, weight in weights if weight and weight.name in new}
    refitted |= {name for edit in edits for name in edit.replaces}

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
        (cost.total, priced(cost, own).total)
        for cost, own in (
            (analysis.cost("prune"), [edit for edit in edits if edit.method == CHANNELS]),
            (analysis.cost("macs"), edits),
            (analysis.cost("params"), edits),
        )
    )
    if any(edit.thins for edit in edits):
        # Their prices are estimates.
        macs = macs[0], round(macs[0] * analysis.real_macs(model) / analysis.real_macs_before)
        params = params[0], count_parameters(model)
    return PruningReport(
        budget,
        channels,
        macs,
        params,
        tuple(layers.values()),
        tuple(dict.fromkeys(coupling.pins)),
        choice,
        tuple({"kind": edit.kind, **edit.to_json()} for edit in edits),
        analysis.program.why_parts,
        tuple(name for removal in removals for name in removal.stubs),
        find_taps(analysis.program, coupling, choice.kept, choice.branches),
        savings=savings_of(analysis.program, analysis.cost("macs"), edits),
        passed_over=dict(analysis.passed_over),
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
