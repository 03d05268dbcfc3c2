"""The parts of PyTorch Geometric in use, imported without its warnings about torch.jit."""

import warnings

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from torch_geometric.data import Data
    from torch_geometric.nn import SAGEConv
    from torch_geometric.utils import to_networkx, to_undirected

__all__ = ["Data", "SAGEConv", "to_networkx", "to_undirected"]
