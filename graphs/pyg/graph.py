"""The PyTorch Geometric graph of a network."""

import torch
from torch import Tensor

from graphs.channels.coupling import PINNED, Coupling
from graphs.ir.layers import weight_layout
from graphs.ir.program import Program
from graphs.pyg.library import Data, to_undirected


def build_graph(
    program: Program, coupling: Coupling, features: Tensor, neighbours: Tensor | None = None
) -> Data:
    """Nodes 0 to S - 1 are the channel sets, with `features` (S, F). One hub per layer follows.

    A set is joined to the hubs of the layers that write and read it, and to its `neighbours`
    (2, E). A hub is joined to the hubs that feed it, and has the mean features of the sets that
    it writes. So the number of edges is linear in the number of channels.
    """
    writing = {site.op.name for site in coupling.writers}
    layers = [op for op in program.ops if op.name in writing or weight_layout(op, program)]
    hubs = {op.name: coupling.count + index for index, op in enumerate(layers)}
    x = torch.cat([features, features.new_zeros(len(hubs), features.shape[1])])
    edges = [_data_flow(program, hubs)]
    if neighbours is not None:
        edges.append(neighbours)
    for site in (*coupling.writers, *coupling.readers):
        sets = site.sets[site.sets != PINNED].unique()
        edges.append(torch.stack([sets, torch.full_like(sets, hubs[site.op.name])]))
    for site in coupling.writers:
        if site.is_prunable:
            x[hubs[site.op.name]] = features[site.sets[site.sets != PINNED]].mean(0)
    return Data(
        x=x,
        edge_index=to_undirected(torch.cat(edges, 1), num_nodes=len(x)),
        is_channel=torch.arange(len(x)) < coupling.count,
        layers=[op.layer for op in layers],
        operators=[op.name for op in layers],
    )


def _data_flow(program: Program, hubs: dict[str, int]) -> Tensor:
    """Edges (2, E) to each hub from the latest hubs upstream of it."""
    # A residual stream gathers every earlier block, so keeping all of them would be quadratic.
    latest = 4
    upstream: dict[str, list[int]] = {}
    edges = []
    for op in program.ops:
        sources = sorted({hub for name in op.reads for hub in upstream.get(name, [])})[-latest:]
        if op.name in hubs:
            edges += [(source, hubs[op.name]) for source in sources]
            sources = [hubs[op.name]]
        upstream[op.name] = sources
    return torch.tensor(edges, dtype=torch.long).reshape(-1, 2).T
