"""The numbers that describe each channel set to the scorer."""

from collections.abc import Callable

import torch
from torch import Tensor

from graphs.channels.coupling import Coupling, Site, collect
from graphs.ir.layers import weight_layout
from graphs.ir.program import Program
from pruning.methods.channels.magnitudes import mean_over, relative_norms, slices
from pruning.methods.channels.statistics import ChannelStatistics
from pruning.search.scores import floored_log, per_cost

BASIC_FEATURES = ("mean", "deviation", "third moment", "fourth moment", "elements", "bias")
FEATURES = (
    *BASIC_FEATURES,
    *("filter norm", "reader norm", "activation mean", "activation deviation", "active"),
    *("redundancy", "fisher", "cost", "fisher per cost", "fisher within layer"),
    *("residual fisher per cost", "residual share", "writers", "width", "depth"),
)


def basic_features(program: Program, coupling: Coupling) -> Tensor:
    """(S, 6): `BASIC_FEATURES` of the filters that write each set, averaged over those filters."""

    def describe(site: Site) -> Tensor:
        filters = slices(program, site, written=True)
        centred = filters - filters.mean(1, keepdim=True)
        second, third, fourth = (centred.pow(power).mean(1) for power in (2, 3, 4))
        is_layer = weight_layout(site.op, program) and site.op.args[2]
        stored = program.tensors.get(site.op.args[2].name) if is_layer else None
        bias = torch.zeros(len(filters)) if stored is None else stored.cpu().expand(len(filters))
        elements = torch.full_like(second, filters.shape[1])
        return torch.stack([filters.mean(1), second.sqrt(), third, fourth, elements, bias])

    return mean_over(coupling.writers, coupling.count, describe).T


def full_features(
    program: Program, coupling: Coupling, statistics: ChannelStatistics, cost: Tensor
) -> Tensor:
    """(S, len(FEATURES)), on scales that mean the same in every network. `cost` is (S,)."""

    def over_writers(measure: Callable[[Site], Tensor]) -> Tensor:
        return mean_over(coupling.writers, coupling.count, measure)

    def constant(site: Site, value: float) -> Tensor:
        return torch.full((len(site.sets),), float(value))

    def layer_fisher(site: Site) -> Tensor:
        present = site.sets[site.sets >= 0]
        return constant(site, float(fisher[present].mean()) if len(present) else 0)

    mean, deviation, third, fourth, elements, bias = basic_features(program, coupling).T
    deviation = deviation.clamp_min(1e-8)
    fisher = floored_log(statistics.fisher)
    writers = sum(collect(constant(s, 1), s.sets, coupling.count) for s in coupling.writers)
    filter_norm, reader_norm = relative_norms(program, coupling)
    columns = [
        *(
            mean / deviation,
            floored_log(deviation),
            third / deviation**3,
            floored_log(fourth / deviation**4),
        ),
        *(floored_log(elements), bias, floored_log(filter_norm), floored_log(reader_norm)),
        statistics.mean / statistics.deviation.clamp_min(1e-8),
        *(floored_log(statistics.deviation), statistics.active, statistics.redundancy),
        *(fisher, floored_log(cost), per_cost(statistics.fisher, cost)),
        fisher - over_writers(layer_fisher),
        *(
            per_cost(statistics.residual_fisher, cost),
            floored_log(statistics.residual_fisher) - fisher,
        ),
        floored_log(torch.as_tensor(writers)),
        floored_log(over_writers(lambda site: constant(site, len(site.sets)))),
        over_writers(lambda site: constant(site, program.position[site.op.name])),
    ]
    return standardise(torch.stack(columns, 1))


def standardise(features: Tensor) -> Tensor:
    """Zero mean and unit deviation per column. A column that is constant becomes zero."""
    features = features.nan_to_num(0, 0, 0).double()
    mean, deviation = features.mean(0), features.std(0, correction=0)
    return ((features - mean) / (deviation + 1e-4 * mean.abs() + 1e-30)).clamp(-5, 5).float()
