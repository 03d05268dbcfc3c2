"""The channel graph in networkx, with names that people can read."""

import networkx as nx

from graphs.channels.coupling import PINNED, Coupling
from graphs.pyg.library import Data, to_networkx


def networkx_view(graph: Data, coupling: Coupling) -> nx.Graph:
    """Every node has a `kind`. A `channel` has its `group` and the first `layer` that writes it.
    A `layer` has its `layer` name, its `order` of running, and `channels` and `pinned` counts."""
    view = to_networkx(graph, to_undirected=True)
    writers = {site.op.name: site for site in coupling.writers}
    for group, family in enumerate(coupling.families):
        for member in family.tolist():
            view.nodes[member].update(kind="channel", group=group)
    for order, (name, layer) in enumerate(zip(graph.operators, graph.layers, strict=True)):
        site = writers.get(name)
        sets = site.sets.tolist() if site else []
        view.nodes[coupling.count + order].update(
            kind="layer", layer=layer, order=order, channels=len(sets), pinned=sets.count(PINNED)
        )
        for member in set(sets) - {PINNED}:
            view.nodes[member].setdefault("layer", layer)
    return view
