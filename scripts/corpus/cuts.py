"""Real cuts of one network, and the distance that each leaves after refit."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path

import torch
from torch import Tensor

from graphs.channels.coupling import survivors
from graphs.ir.branches import find_branches
from mlbase.devices import seeded
from mlbase.errors import InputError
from mlbase.io.files import read_tensors, write_tensors
from mlbase.progress import track
from pruning.methods.channels.analysis import Analysis
from pruning.methods.channels.branches import interior_sets
from pruning.methods.channels.edits import RemoveBranch
from pruning.methods.channels.statistics import ChannelStatistics
from pruning.search.choice import cut_to_limit
from pruning.search.scores import per_cost

ALONE, BRANCH, TOGETHER = range(3)
_MOST_ALONE, _MOST_BRANCHES, _CUTS_TOGETHER = 22, 3, 20
_SHARES = ((0.5, 0.85), (0.15, 0.5))
_KEPT_MACS = (0.25, 0.8)
_SCATTER = 0.8


@dataclass(frozen=True)
class MeasuredCuts:
    """For n cuts: the masks (n, S) of the `removed` sets, and their `kinds` and `distances` (n,).

    A branch is given as the family in it that the scores value least, since it is silent without
    that. `families` (S,) numbers each set's family, to check that a later analysis agrees.
    """

    statistics: ChannelStatistics
    families: Tensor
    removed: Tensor
    kinds: Tensor
    distances: Tensor

    def write(self, path: Path) -> None:
        own = {name: value for name, value in vars(self).items() if name != "statistics"}
        write_tensors(path, "cuts", own | vars(self.statistics))

    @classmethod
    def read(cls, path: Path, analysis: Analysis) -> "MeasuredCuts":
        tensors, _ = read_tensors(path, "cuts")
        if not torch.equal(tensors["families"], analysis.coupling.family_of):
            raise InputError(f"{path} is of other channels than its network has. Delete it.")
        statistics = {field.name: tensors.pop(field.name) for field in fields(ChannelStatistics)}
        return cls(ChannelStatistics(**statistics), **tensors)


def measure_cuts(analysis: Analysis, samples: int) -> MeasuredCuts:
    """Cuts of one family, of one branch, and of all families together, in `residual`'s order.
    Each is refitted on so many `samples`, and judged on as many others."""
    coupling, worth = analysis.coupling, analysis.joint_statistics.residual_fisher
    if not samples:
        none = torch.empty(0, coupling.count, dtype=torch.bool), torch.empty(0), torch.empty(0)
        return MeasuredCuts(analysis.joint_statistics, coupling.family_of, *none)
    trials = analysis.trials(samples)
    removed, kinds, distances = [], [], []
    with seeded(analysis.seed):
        cuts = [(ALONE, x) for x in _alone(analysis)] + [(TOGETHER, x) for x in _together(analysis)]
        branches = find_branches(analysis.program)
        chosen = [branches[i] for i in torch.randperm(len(branches))[:_MOST_BRANCHES]]
    for kind, kept in track(cuts, "measuring cuts"):
        removed.append(~kept)
        kinds.append(kind)
        distances.append(trials.distance(analysis.edits(kept)))
    for branch in chosen:
        interior = interior_sets(coupling, branch.names)
        if inside := [sets for sets in coupling.families if interior[sets].all()]:
            least = min(inside, key=lambda sets: float(worth[sets].sum()))
            removed.append(torch.zeros_like(interior).index_fill(0, least, True))
            kinds.append(BRANCH)
            distances.append(trials.distance([RemoveBranch(branch, {}, branch.names, interior)]))
    return MeasuredCuts(
        analysis.joint_statistics,
        coupling.family_of,
        torch.stack(removed),
        *(torch.tensor(values) for values in (kinds, distances)),
    )


def _alone(analysis: Analysis) -> list[Tensor]:
    """Masks of kept sets: a deep cut of each family, and then a mild one."""
    coupling, worth = analysis.coupling, analysis.joint_statistics.residual_fisher
    stays, masks = survivors(worth, coupling), []
    for least, most in _SHARES:
        for family in torch.randperm(len(coupling.families)):
            sets = coupling.families[family]
            count = max(1, round(len(sets) * float(torch.empty(()).uniform_(least, most))))
            gone = sets[worth[sets].argsort(stable=True)[:count]]
            masks.append(torch.ones_like(stays).index_fill(0, gone, False) | stays)
    distinct = {mask.numpy().tobytes(): mask for mask in masks if not mask.all()}
    return list(distinct.values())[:_MOST_ALONE]


def _together(analysis: Analysis) -> Iterator[Tensor]:
    """Masks of kept sets, at random budgets. Each family's scores are shifted by chance, and by a
    random part of what their joint Fisher information adds to their sum."""
    coupling, statistics, cost = analysis.coupling, analysis.joint_statistics, analysis.cost("macs")
    scores, excess = per_cost(statistics.residual_fisher, cost.per_set), []
    for sets in coupling.families:
        lower = sets[statistics.residual_fisher[sets].argsort()[: (len(sets) + 1) // 2]]
        joint, summed = statistics.joint_fisher[-1, lower[-1]], statistics.residual_fisher[lower]
        excess.append(((joint + 1e-20) / (summed.sum() + 1e-20)).log())
    for _ in range(_CUTS_TOGETHER):
        shifts = torch.rand(()) * torch.stack(excess) + _SCATTER * torch.randn(len(excess))
        limit = float(torch.empty(()).uniform_(*_KEPT_MACS)) * cost.total
        yield cut_to_limit(scores + shifts[coupling.family_of], coupling, cost, limit)
