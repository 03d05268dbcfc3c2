"""Each family's sets in the order that they go, and what the statistics say at points along it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from graphs.channels.coupling import Coupling
from graphs.ir.program import Program
from graphs.pyg.structure import PLACE_FEATURES, place_features
from pruning.methods.channels.statistics import ChannelStatistics
from pruning.search.scores import floored

KNOTS = 6
KNOT_FEATURES = (
    *("share", "share squared", "worth so far", "steepness", "spread"),
    *("plain so far", "plain", "chained so far", "chained"),
    *("joint plain", "joint residual", "joint chained", "whole plain", "whole residual"),
    *("active", "redundancy", "activation mean", *PLACE_FEATURES),
)


@dataclass(frozen=True)
class Knots:
    """`KNOTS` points on each of F families, evenly spread over the share of it that is removed.

    `order` (F, W) lists each family's sets from the least `worth` (S,) up, and is padded with S.
    `place` (S,) is where each set lies among all the knots, as a number with a fraction.
    """

    worth: Tensor
    order: Tensor
    place: Tensor

    @classmethod
    def of(cls, coupling: Coupling, statistics: ChannelStatistics) -> "Knots":
        worth = floored(statistics.residual_fisher)
        width = max(map(len, coupling.families))
        order = torch.full((len(coupling.families), width), coupling.count)
        place = torch.zeros(coupling.count)
        for family, sets in enumerate(coupling.families):
            order[family, : len(sets)] = sets = sets[worth[sets].argsort(stable=True)]
            shares = (torch.arange(len(sets)) + 0.5) / len(sets)
            place[sets] = KNOTS * family + (KNOTS * shares - 0.5).clamp(0, KNOTS - 1)
        return cls(worth, order, place)


def knot_features(
    program: Program, coupling: Coupling, statistics: ChannelStatistics, knots: Knots
) -> Tensor:
    """(F * KNOTS, len(KNOT_FEATURES)). Those of the Fisher information are logarithms of ratios,
    which mean the same for any task and size."""
    places, rows = place_features(program, coupling), []
    shares = (torch.arange(KNOTS) + 0.5) / KNOTS
    plain, chained = floored(statistics.fisher), floored(statistics.chained_fisher)
    shifts = statistics.mean / statistics.deviation.clamp_min(1e-8)
    for sets in (order[order < coupling.count] for order in knots.order):
        ends = (shares * len(sets)).long()
        near = (torch.arange(len(sets)) - ends[:, None]).abs() <= len(sets) / (2 * KNOTS)
        local = near / near.sum(1, keepdim=True)
        worth, so_far = knots.worth[sets], knots.worth[sets].cumsum(0)
        gates = torch.stack([plain[sets], worth, chained[sets]])
        # Means of logarithms, since a few sets' figures can be far off.
        gains = (gates[::2] / worth).log().clamp(-6, 6)
        mean_gains = ((gains * worth).cumsum(1) / so_far)[:, ends]
        joint = (statistics.joint_fisher[:, sets] / gates.cumsum(1)).clamp(1e-2, 1e2).log()
        columns = [
            *(4 * (shares - 0.5), 8 * (shares - 0.5) ** 2, so_far[ends].log()),
            (local @ worth * (ends + 1) / so_far[ends]).log(),
            (local @ worth / worth.mean()).log(),
            *(mean_gains[0] / 2, local @ gains[0] / 2, mean_gains[1], local @ gains[1]),
            *(joint @ local.T),
            *joint[:2, -1:].expand(2, KNOTS),
            *(2 * local @ x[sets] - 1 for x in (statistics.active, statistics.redundancy)),
            local @ shifts[sets].abs().clamp(max=2),
        ]
        rows.append(torch.cat([torch.stack(columns, 1), places[sets[ends]]], 1))
    features = torch.stack(rows)
    level = features[..., KNOT_FEATURES.index("worth so far")]
    level.sub_(level[:, KNOTS // 2].median()).div_(2)
    return features.flatten(0, 1).nan_to_num(0).clamp(-4, 4)
