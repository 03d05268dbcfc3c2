"""The graph neural network that scores channels, its loss and its training."""

from gnn.network import GNNPrunningNet

__all__ = ["GNNPrunningNet"]
