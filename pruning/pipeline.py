"""Choose, refit, cut and check."""

from dataclasses import dataclass

from torch import Tensor, nn

from graphs import Pin, spread
from pruning import refitting
from pruning.analysis import Analysis
from pruning.budget import Budget
from pruning.choice import choose
from pruning.surgery import cut
from pruning.verification import find_mismatch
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
    """What was asked and achieved. Each pair is (before, after)."""

    budget: Budget
    channels: tuple[int, int]
    macs: tuple[int, int]
    params: tuple[int, int]
    layers: tuple[LayerCut, ...]
    pins: tuple[Pin, ...]


def prune_to(
    analysis: Analysis, scores: Tensor, budget: Budget, *, refit: bool = True
) -> tuple[nn.Module, Cut]:
    """A physically smaller copy of the analysed module, proven equal to the gated network."""
    program, coupling = analysis.program, analysis.coupling
    kept = choose(scores, coupling, analysis.cost(budget.kind), budget)
    refitted: set[str] = set()
    if refit and not kept.all():
        with seeded(analysis.seed):
            program, refitted = refitting.refit(program, coupling, kept, analysis.sample)
    model = cut(analysis.model, program, coupling, kept)
    if problem := find_mismatch(model, program, coupling, kept, analysis.sample[0]):
        raise InputError(
            f"{type(model).__name__} does not work at the chosen widths: {problem}. Its forward "
            "depends on a width in a way that a trial cut did not show. Protect those layers "
            "with `keep`."
        )

    layers = {
        site.op.args[1].name: LayerCut(
            site.op.layer,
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
    return model, Cut(budget, channels, macs, params, tuple(layers.values()), pins)
