"""The ways that the network sees a model: the graph that it reads, and what its output means.

`curves` and `weights` give log(worth / price). A set's worth is the distance from the original that
its removal adds after refit, so a family's curve of damage is the running sum of its sets' worth.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F
from torch_geometric.data import Data

from gnn.features.channels import (
    BASIC_FEATURES,
    FEATURES,
    basic_features,
    full_features,
    standardise,
)
from gnn.features.knots import KNOT_FEATURES, KNOTS, Knots, knot_features
from gnn.features.weight_features import WEIGHT_FEATURES, weight_features
from gnn.network import GNNPrunningNet
from graphs.pyg.graph import build_graph, build_ported_graph
from graphs.pyg.structure import LAYER_FEATURES
from pruning.methods.channels.analysis import Analysis
from pruning.search.scores import floored_log

FeatureSet = Literal["curves", "weights", "full", "basic"]
_PORTS = tuple(f"{port} {name}" for port in ("inlet", "outlet") for name in LAYER_FEATURES)
_LEAST_SLOPE = 0.1


@dataclass(frozen=True)
class View:
    """`width` and `strength` are those of a new network."""

    names: tuple[str, ...]
    graph: Callable[[Analysis, Tensor], Data]
    logits: Callable[[GNNPrunningNet, Data], Tensor]
    width: int = 128
    strength: float = 1.0


def _basic_graph(analysis: Analysis, _: Tensor) -> Data:
    program, coupling = analysis.program, analysis.coupling
    return build_graph(program, coupling, standardise(basic_features(program, coupling)))


def _full_graph(analysis: Analysis, price: Tensor) -> Data:
    program, coupling, statistics = analysis.program, analysis.coupling, analysis.statistics
    features = full_features(program, coupling, statistics, price)
    return build_graph(program, coupling, features, statistics.neighbours)


def _weights_graph(analysis: Analysis, price: Tensor) -> Data:
    program, coupling = analysis.program, analysis.coupling
    features, estimate, links = weight_features(program, coupling)
    graph = build_ported_graph(program, coupling, features, lambda sets: sets, links)
    graph.prior = F.pad(estimate - floored_log(price), (0, graph.num_nodes - coupling.count))
    return graph


def _set_logits(network: GNNPrunningNet, graph: Data) -> Tensor:
    prior = getattr(graph, "prior", None)
    return network.logits(graph.x, graph.edge_index, prior)[graph.is_channel]


def _curves_graph(analysis: Analysis, price: Tensor) -> Data:
    """Its nodes are knots, each joined to the next of its family. The last column says whether a
    family is cut alone."""
    program, coupling, statistics = analysis.program, analysis.coupling, analysis.joint_statistics
    knots = Knots.of(coupling, statistics)
    nodes = torch.arange(KNOTS * len(coupling.families)).view(-1, KNOTS)
    along = torch.stack([nodes[:, :-1].flatten(), nodes[:, 1:].flatten()])
    graph = build_ported_graph(
        program,
        coupling,
        knot_features(program, coupling, statistics, knots),
        lambda sets: nodes[coupling.family_of[sets].unique()].flatten(),
        torch.cat([along, along.flip(0)], 1),
    )
    graph.x = F.pad(graph.x, (0, 1))
    # To second order, a KL divergence is half the Fisher information.
    graph.estimate, graph.log_price = (knots.worth / 2).log(), floored_log(price)
    graph.order, graph.place = knots.order, knots.place
    return graph


def log_worth(network: GNNPrunningNet, graph: Data, *, alone: bool = False) -> Tensor:
    """(S,), from a graph of `curves`: when the other families are cut too, or if each is `alone`.

    The network corrects `residual` at each knot, and each set by a blend of its two knots.
    Worth still rises along each family, which so keeps its order.
    """
    x = torch.cat([graph.x[:, :-1], graph.x[:, -1:] + alone], 1)
    at_knots = network.logits(x, graph.edge_index, torch.zeros_like(x[:, 0]))
    before = graph.place.long()
    corrections = at_knots[before].lerp(at_knots[before + 1], graph.place - before)
    rest = F.pad((1 - _LEAST_SLOPE) * graph.estimate + corrections, (0, 1))
    rising = rest.scatter(0, graph.order.flatten(), rest[graph.order].cummax(1).values.flatten())
    return rising[:-1] + _LEAST_SLOPE * graph.estimate


VIEWS: dict[FeatureSet, View] = {
    "curves": View(
        (*KNOT_FEATURES, *_PORTS, "alone"),
        _curves_graph,
        lambda network, graph: log_worth(network, graph) - graph.log_price,
        width=48,
        strength=2.0,
    ),
    "weights": View((*WEIGHT_FEATURES, *_PORTS), _weights_graph, _set_logits, 64, 3.0),
    "full": View(FEATURES, _full_graph, _set_logits, strength=0.25),
    "basic": View(BASIC_FEATURES, _basic_graph, _set_logits),
}
