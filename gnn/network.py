"""The graph neural network."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from graphs.pyg.library import SAGEConv

_BOUND = 2.0


class GNNPrunningNet(nn.Module):
    """GraphSAGE that ends in one keep-score per node.

    Each layer computes h_i = relu(W1 h_i + W2 mean_j h_j + b) over the neighbours j of node i.
    With z_i = w . h_i + c, the score is sigmoid(z_i). Given a `prior`, z is a bounded correction
    to it, and the score is sigmoid(prior_i + strength * 2 tanh(z_i / 2)).

    Shapes: x (nodes, in_channels), edge_index (2, edges), prior and the result (nodes,).
    """

    strength: Tensor

    def __init__(self, in_channels: int = 6, out_channels: int = 128, layers: int = 3) -> None:
        super().__init__()
        self.in_channels, self.out_channels = in_channels, out_channels
        widths = [in_channels, *[out_channels] * layers]
        self.convolutions = nn.ModuleList(SAGEConv(a, b) for a, b in pairwise(widths))
        self.head = nn.Linear(out_channels, 1)
        self.register_buffer("strength", torch.ones(()))

    def logits(self, x: Tensor, edge_index: Tensor, prior: Tensor | None = None) -> Tensor:
        """The scores before the sigmoid, which would round the highest of them into a tie."""
        for convolution in self.convolutions:
            x = F.relu(convolution(x, edge_index))
        logits = self.head(x).squeeze(1)
        if prior is None:
            return logits
        return prior + self.strength * _BOUND * torch.tanh(logits / _BOUND)

    def forward(self, x: Tensor, edge_index: Tensor, prior: Tensor | None = None) -> Tensor:
        return torch.sigmoid(self.logits(x, edge_index, prior))
