"""The PyTorch Geometric graph of a network."""

from collections.abc import Callable

import torch
from torch import Tensor

from graphs.channels.coupling import PINNED, Coupling
from graphs.ir.program import Program
from graphs.pyg.library import Data, to_undirected
from graphs.pyg.structure import layer_features, weighted_layers


def build_graph(
    program: Program, coupling: Coupling, features: Tensor, neighbours: Tensor | None = None
) -> Data:
    """Nodes 0 to S - 1 are the channel sets, with `features` (S, F). One hub per layer follows.

    A set is joined to the hubs of the layers that write and read it, and to its `neighbours`
    (2, E). A hub is joined to the hubs that feed it, and has the mean features of the sets that
    it writes. So the number of edges is linear in the number of channels.
    """
    layers = weighted_layers(program, coupling)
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


def build_ported_graph(
    program: Program,
    coupling: Coupling,
    features: Tensor,
    nodes_of: Callable[[Tensor], Tensor],
    links: Tensor,
) -> Data:
    """Nodes 0 to N - 1 stand for channels, with `features` (N, F) and directed `links` (2, E).
    Each layer then has an inlet, joined to the nodes that it reads, and an outlet, joined to those
    that it writes and to its inlet. `nodes_of` gives the nodes of some sets.

    A port has its nodes' mean features, and its layer's in columns that other kinds of node leave
    at zero. So a mean over neighbours still tells a reader from a writer.
    """
    layers = weighted_layers(program, coupling)
    inlets = {op.name: len(features) + index for index, op in enumerate(layers)}
    described = layer_features(program, layers)
    x = torch.block_diag(features, described, described)
    flow, own = _data_flow(program, inlets), torch.arange(len(layers)) + len(features)
    edges = [torch.stack([flow[0] + len(layers), flow[1]]), torch.stack([own, own + len(layers)])]
    for sites, offset in ((coupling.readers, 0), (coupling.writers, len(layers))):
        for site in (site for site in sites if site.is_prunable):
            nodes = nodes_of(site.sets[site.sets != PINNED].unique())
            port = inlets[site.op.name] + offset
            x[port, : features.shape[1]] = features[nodes].mean(0)
            edges.append(torch.stack([nodes, torch.full_like(nodes, port)]))
    joined = to_undirected(torch.cat(edges, 1), num_nodes=len(x))
    is_channel = torch.arange(len(x)) < len(features)
    return Data(x=x, edge_index=torch.cat([joined, links], 1), is_channel=is_channel)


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
