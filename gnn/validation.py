"""How far to trust what training on one network has changed.

Training sees the gated network before refit, and refit repairs some cuts far better than others.
So the strength of its change is chosen by the distance that is left after a real refit.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch_geometric.data import Data

from gnn.scorer import GNNScorer
from mlbase.progress import track
from pruning.methods.channels.analysis import Analysis
from pruning.search.choice import edits_by

STRENGTHS = (0.125, 0.35, 1.0)
_KEPT_MACS = 0.45
_SAMPLES = 192


@torch.no_grad()
def choose_strength(
    scorer: GNNScorer,
    start: Mapping[str, Tensor],
    graphs: Sequence[Data],
    analyses: Sequence[Analysis],
) -> float:
    """Apply the best of `STRENGTHS`, on calibration samples. It scales the `full` features'
    correction, and for any others the step that each weight took from the `start`."""
    network = scorer.network
    end = {name: tensor.clone() for name, tensor in network.state_dict().items()}

    def apply(strength: float) -> None:
        if scorer.features == "full":
            network.strength.fill_(strength)
        else:
            network.load_state_dict({name: start[name].lerp(end[name], strength) for name in end})

    trials, distances = [analysis.trials(_SAMPLES) for analysis in analyses], {}
    for strength in track(STRENGTHS, "validating the scorer"):
        apply(strength)
        distances[strength] = math.prod(
            trial.distance(edits_by(analysis, scorer.logits(graph), _KEPT_MACS))
            for analysis, graph, trial in zip(analyses, graphs, trials, strict=True)
        )
    apply(best := min(distances, key=distances.__getitem__))
    return best
