"""A `GNNPrunningNet` as a scorer, and its file."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from gnn.network import GNNPrunningNet
from gnn.views import VIEWS, FeatureSet
from mlbase.errors import InputError
from mlbase.io.files import read_tensors, reading, write_tensors
from mlbase.modules import device_of
from pruning.methods.channels.analysis import Analysis


@dataclass(frozen=True)
class GNNScorer:
    """`features` names what the network reads and predicts: see `gnn.views`.

    Without `edges` it sees each node alone, which shows what the graph adds.
    """

    network: GNNPrunningNet
    features: FeatureSet
    edges: bool = True

    @classmethod
    def untrained(cls, features: FeatureSet = "full", *, edges: bool = True) -> "GNNScorer":
        view = VIEWS[features]
        network = GNNPrunningNet(len(view.names), view.width)
        network.strength.fill_(view.strength)
        if features != "basic":
            # Training then starts from the prior's ranking itself.
            nn.init.zeros_(network.head.weight)
        return cls(network, features, edges)

    def graph(self, analysis: Analysis, price: Tensor) -> Data:
        """The PyG graph that the network reads."""
        graph = VIEWS[self.features].graph(analysis, price)
        if not self.edges:
            graph.edge_index = graph.edge_index[:, :0]
        return graph.to(device_of(self.network))

    def logits(self, graph: Data) -> Tensor:
        """(S,): the logit of each channel set's keep-score."""
        return VIEWS[self.features].logits(self.network, graph)

    @torch.no_grad()
    def __call__(self, analysis: Analysis, price: Tensor) -> Tensor:
        return self.logits(self.graph(analysis, price)).cpu()

    def save(self, path: str | Path) -> None:
        write_tensors(
            Path(path),
            "scorer",
            self.network.state_dict(),
            features=VIEWS[self.features].names,
            edges=self.edges,
            width=self.network.out_channels,
            layers=len(self.network.convolutions),
        )

    @classmethod
    def load(cls, path: str | Path) -> "GNNScorer":
        tensors, details = read_tensors(Path(path), "scorer")
        with reading(Path(path)):
            names = tuple(details["features"])
            features = next((name for name, view in VIEWS.items() if view.names == names), None)
            if features is None:
                raise InputError(f"{path} needs features that this release lacks.")
            with torch.device("meta"):
                network = GNNPrunningNet(len(names), details["width"], details["layers"])
            network.load_state_dict(tensors, assign=True)
            return cls(network, features, details["edges"])
