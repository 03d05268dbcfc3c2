"""The channel graph, as PyTorch Geometric holds it."""

from graphs.pyg.library import Data, SAGEConv, to_networkx, to_undirected

__all__ = ["Data", "SAGEConv", "to_networkx", "to_undirected"]
