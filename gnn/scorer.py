"""A `GNNPrunningNet` as a scorer, and its file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gnn.network import GNNPrunningNet
from graphs import (
    BASIC_FEATURES,
    FEATURES,
    Data,
    basic_features,
    build_graph,
    full_features,
    per_cost,
    standardise,
)
from pruning import Analysis
from trainloop import InputError, device_of, read_tensors, reading, write_tensors

FeatureSet = Literal["basic", "full"]
_NAMES: dict[FeatureSet, tuple[str, ...]] = {"basic": BASIC_FEATURES, "full": FEATURES}


@dataclass(frozen=True)
class GNNScorer:
    """With the full features, the network predicts a correction to the `residual` ranking.

    Without `edges` it sees each set alone, which shows what the graph adds.
    """

    network: GNNPrunningNet
    features: FeatureSet
    edges: bool = True

    @classmethod
    def untrained(cls, features: FeatureSet = "full", *, edges: bool = True) -> "GNNScorer":
        network = GNNPrunningNet(len(_NAMES[features]))
        if features == "full":
            # Training then starts from the `residual` ranking itself.
            nn.init.zeros_(network.head.weight)
        return cls(network, features, edges)

    def graph(self, analysis: Analysis, price: Tensor) -> Data:
        """The PyG graph that the network reads. The full features come with a `prior`."""
        program, coupling = analysis.program, analysis.coupling
        if self.features == "basic":
            graph = build_graph(program, coupling, standardise(basic_features(program, coupling)))
        else:
            statistics = analysis.statistics
            features = full_features(program, coupling, statistics, price)
            graph = build_graph(program, coupling, features, statistics.neighbours)
            hubs = graph.num_nodes - coupling.count
            graph.prior = F.pad(per_cost(statistics.residual_fisher, price), (0, hubs))
        if not self.edges:
            graph.edge_index = graph.edge_index[:, :0]
        return graph.to(device_of(self.network))

    def logits(self, graph: Data) -> Tensor:
        """(S,): the logit of each channel set's keep-score."""
        prior = getattr(graph, "prior", None)
        return self.network.logits(graph.x, graph.edge_index, prior)[graph.is_channel]

    @torch.no_grad()
    def __call__(self, analysis: Analysis, price: Tensor) -> Tensor:
        return self.logits(self.graph(analysis, price)).cpu()

    def save(self, path: str | Path) -> None:
        write_tensors(
            Path(path),
            "scorer",
            self.network.state_dict(),
            features=_NAMES[self.features],
            edges=self.edges,
            width=self.network.out_channels,
            layers=len(self.network.convolutions),
        )

    @classmethod
    def load(cls, path: str | Path) -> "GNNScorer":
        tensors, details = read_tensors(Path(path), "scorer")
        with reading(Path(path)):
            names = tuple(details["features"])
            features = next((name for name, known in _NAMES.items() if known == names), None)
            if features is None:
                raise InputError(f"{path} needs features that this release lacks.")
            with torch.device("meta"):
                network = GNNPrunningNet(len(names), details["width"], details["layers"])
            network.load_state_dict(tensors, assign=True)
            return cls(network, features, details["edges"])
