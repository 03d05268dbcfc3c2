"""A `GNNPrunningNet` as a scorer, and its file."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch_geometric.data import Data

from gnn.network import GNNPrunningNet
from gnn.views import VIEWS, FeatureSet
from mlbase.errors import InputError
from mlbase.io.files import read_tensors, reading, write_tensors
from mlbase.modules import device_of
from pruning.methods.channels.analysis import Analysis
from pruning.search.scorers import BASELINE_SCORERS


@dataclass(frozen=True)
class Learnt:
    """What training showed: the distance after a cut for each epoch, and for the closed form
    `prior`. The epoch `best`, counted from 1, was kept. `widths` gives each layer's channels in
    that cut, by the closed form and by the scorer."""

    distances: Sequence[float | None]
    best: int
    prior: str
    prior_distance: float
    widths: Mapping[str, Sequence[int]]

    @property
    def gains(self) -> dict[str, int]:
        """The layers that gained or lost channels."""
        return {name: new - old for name, (old, new) in self.widths.items() if new != old}

    def __str__(self) -> str:
        ours, gained = self.distances[self.best - 1], sum(x > 0 for x in self.gains.values())
        return (
            f"Epoch {self.best} is kept. Its cut to half the MACs leaves a distance of {ours:.4g}, "
            f"and `{self.prior}`'s {self.prior_distance:.4g}. {gained} layers gained channels, and "
            f"{len(self.gains) - gained} lost some."
        )


@dataclass(frozen=True)
class GNNScorer:
    """`features` names what the network reads and predicts: see `gnn.views`.

    Without `edges` it sees each node alone, which shows what the graph adds. The `full` features
    correct the scores of the closed form `prior`.
    """

    network: GNNPrunningNet
    features: FeatureSet
    edges: bool = True
    prior: str = "measured"
    learnt: Learnt | None = None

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
        if self.features == "full":
            scores = BASELINE_SCORERS[self.prior](analysis, price)
            graph.prior = F.pad(scores, (0, graph.num_nodes - len(scores)))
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
            prior=self.prior,
            learnt=self.learnt and asdict(self.learnt),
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
            if (prior := details.get("prior", "residual")) not in BASELINE_SCORERS:
                raise InputError(
                    f"{path} corrects the scores of '{prior}', which this release lacks."
                )
            learnt = Learnt(**details["learnt"]) if details.get("learnt") else None
            return cls(network, features, details["edges"], prior, learnt)
