"""A picture of the channel graph, with each group of channels drawn as one node."""

from collections import defaultdict
from pathlib import Path

import networkx as nx
from matplotlib.figure import Figure

_ROW_INCHES = 0.22
_MOST_PIXELS = 30_000
_PRUNABLE, _PINNED, _GROUP = "#2a6fb0", "#c0392b", "#2e8b57"


def draw_graph(graph: nx.Graph, title: str, path: Path) -> None:
    """Layers run down the left. Each group stands beside the layers that write and read it."""
    layers = {node: data for node, data in graph.nodes(data=True) if data["kind"] == "layer"}
    members: dict[int, list[int]] = defaultdict(list)
    touched: dict[int, set[int]] = defaultdict(set)
    for node, group in nx.get_node_attributes(graph, "group").items():
        members[group].append(node)
        touched[group].update(other for other in graph[node] if other in layers)

    picture = nx.Graph((f"group {group}", hub) for group, hubs in touched.items() for hub in hubs)
    picture.add_nodes_from(layers)
    places = {node: (0.0, -data["order"]) for node, data in layers.items()}
    for group, hubs in touched.items():
        rows = [places[hub][1] for hub in hubs]
        # Groups that span many layers, such as residual streams, stand further out.
        places[f"group {group}"] = (1 + min(max(rows) - min(rows), 12) / 4, sum(rows) / len(rows))

    height = 1.2 + _ROW_INCHES * len(layers)
    figure = Figure(figsize=(9, height), layout="constrained")
    axes = figure.subplots()
    nx.draw_networkx_edges(picture, places, ax=axes, edge_color="#b0b0b0", width=0.7)
    for node, data in layers.items():
        colour = _PINNED if data["pinned"] or not data["channels"] else _PRUNABLE
        label = f"{data['layer']}  {data['channels'] - data['pinned']}/{data['channels']}  "
        axes.plot(*places[node], "s", color=colour)
        axes.text(*places[node], label, ha="right", va="center", size=8, parse_math=False)
    for group, nodes in members.items():
        place = places[f"group {group}"]
        axes.plot(*place, "o", color=_GROUP)
        axes.text(*place, f"  group {group}: {len(nodes)} sets", va="center", size=8)
    axes.set(xlim=(-4, 5.5), ylim=(-len(layers), 1))
    axes.set_title(f"{title}: prunable / all channels. Red layers have pinned ones.", size=10)
    axes.set_axis_off()
    figure.savefig(path, dpi=min(110, _MOST_PIXELS / height))
