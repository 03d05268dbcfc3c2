"""Choose, refit, cut and check."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from graphs import Coupling, Pin, spread
from pruning import refitting
from pruning.analysis import Analysis
from pruning.budget import Budget
from pruning.choice import choose
from pruning.surgery import cut
from trainloop import InputError, seeded


@dataclass(frozen=True)
class LayerCut:
    """A layer's output channels: how many it had, and the indices of those that stay."""

    layer: str
    before: int
    kept: tuple[int, ...]
    refitted: bool


@dataclass(frozen=True)
class Cut:
    """What was asked and achieved. Each pair is (before, after).

    `why_parts` is the reason, if only parts of the network could be captured.
    """

    budget: Budget
    channels: tuple[int, int]
    macs: tuple[int, int]
    params: tuple[int, int]
    layers: tuple[LayerCut, ...]
    pins: tuple[Pin, ...]
    why_parts: str = ""


def prune_to(
    analysis: Analysis, scores: Tensor, budget: Budget, *, refit: bool = True
) -> tuple[nn.Module, Cut]:
    """A physically smaller copy of the analysed module, proven equal to the gated network."""
    program, coupling = analysis.program, analysis.coupling
    while True:
        kept = choose(scores, coupling, analysis.cost(budget.kind), budget)
        refitted: set[str] = set()
        if refit and not kept.all():
            with seeded(analysis.seed):
                program, refitted = refitting.refit(
                    analysis.program, coupling, kept, analysis.sample
                )
        model = cut(analysis.model, program, coupling, kept)
        if (problem := analysis.verifier.mismatch(model, program, coupling, kept)) is None:
            break
        coupling = _without_faults(analysis, coupling, kept, problem)

    layers = {
        site.operand: LayerCut(
            site.layer,
            len(site.sets),
            tuple(spread(kept, site.sets, True).nonzero().flatten().tolist()),
            site.op.name in refitted,
        )
        for site in coupling.writers
    }
    channels, macs, params = (
        (cost.total, cost(kept))
        for cost in (analysis.cost("prune"), analysis.cost("macs"), analysis.cost("params"))
    )
    pins = tuple(dict.fromkeys(coupling.pins))
    return model, Cut(
        budget, channels, macs, params, tuple(layers.values()), pins, program.why_parts
    )


def _without_faults(analysis: Analysis, coupling: Coupling, kept: Tensor, problem: str) -> Coupling:
    """Some faults show only at certain widths, as when `squeeze()` meets a single channel.

    Such a family must then keep twice as many sets as it did.
    """
    faults = analysis.verifier.find_faults(coupling, kept)
    if not faults:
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
