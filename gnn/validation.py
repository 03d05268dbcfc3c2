"""How far to trust a trained correction to the `residual` ranking.

Training sees the gated network before refit, and refit repairs some cuts far better than others.
So the correction's strength is chosen by the loss that is left after a real refit.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gnn.scorer import GNNScorer
from graphs import Data, gate_hook, run
from pruning import Analysis, cut_to_limit, refit
from trainloop import both_ends, seeded, track

STRENGTHS = (0.125, 0.35, 1.0)
_KEPT_MACS = 0.45
_SAMPLES = 192


@torch.no_grad()
def choose_strength(
    scorer: GNNScorer, graphs: Sequence[Data], analyses: Sequence[Analysis]
) -> None:
    """Set the network's `strength` to the best of `STRENGTHS`, on calibration samples."""
    losses = {}
    for strength in track(STRENGTHS, "validating the scorer"):
        scorer.network.strength.fill_(strength)
        losses[strength] = math.prod(
            loss_after_refit(analysis, scorer.logits(graph), _KEPT_MACS)
            for graph, analysis in zip(graphs, analyses, strict=True)
        )
    scorer.network.strength.fill_(min(losses, key=losses.__getitem__))


def loss_after_refit(analysis: Analysis, scores: Tensor, kept_macs: float) -> float:
    """Refit on the sample's first batches, and measure the task's distance on its last."""
    program, coupling, cost = analysis.program, analysis.coupling, analysis.cost("macs")
    kept = cut_to_limit(scores, coupling, cost, kept_macs * cost.total)
    fitting, judging = both_ends(analysis.sample, _SAMPLES, judged_per_fitted=2)
    with seeded(analysis.seed):
        fitted, _ = refit(
            program, coupling, kept, fitting, shrinks_huge_tokens=analysis.task.shrinks_huge_tokens
        )
    gates = gate_hook(coupling, kept)
    return sum(
        float(analysis.task.distance(run(fitted, batch, gates), run(program, batch), batch))
        for batch in judging
    )
