"""How far to trust a trained correction to the Fisher ranking.

Training sees the gated network before refit, and refit repairs some cuts far better than others.
So the correction's strength is chosen by the loss that is left after a real refit.
"""

import math

import torch
from torch import Tensor

from gnn.scorer import GNNScorer
from graphs import Data, gate_hook, run
from pruning import Analysis, cut_to_limit, refit
from trainloop import distillation_loss, first_samples, seeded, track

STRENGTHS = (0.125, 0.25, 0.5, 1.0)
_KEPT_MACS = (0.6, 0.35)
_SAMPLES = 256


@torch.no_grad()
def choose_strength(scorer: GNNScorer, graph: Data, analysis: Analysis) -> None:
    """Set the network's `strength` to the best of `STRENGTHS`, on calibration samples."""
    losses = {}
    for strength in track(STRENGTHS, "validating the scorer"):
        scorer.network.strength.fill_(strength)
        scores = scorer.logits(graph)
        losses[strength] = math.prod(loss_after_refit(analysis, scores, k) for k in _KEPT_MACS)
    scorer.network.strength.fill_(min(losses, key=losses.__getitem__))


def loss_after_refit(analysis: Analysis, scores: Tensor, kept_macs: float) -> float:
    """Refit on the sample's first batches, and measure the distillation loss on its last."""
    program, coupling, cost = analysis.program, analysis.coupling, analysis.cost("macs")
    kept = cut_to_limit(scores, coupling, cost, kept_macs * cost.total)
    with seeded(analysis.seed):
        fitted, _ = refit(program, coupling, kept, first_samples(analysis.sample, _SAMPLES))
    gates = gate_hook(coupling, kept)
    return sum(
        float(distillation_loss(run(fitted, batch, gates), run(program, batch), batch.target))
        for batch in first_samples(reversed(analysis.sample), _SAMPLES)
    )
