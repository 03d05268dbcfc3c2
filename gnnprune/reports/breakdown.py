"""`layers.json`: what one budget did to each layer, and the graph with its keep-scores."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from gnnprune.results.profiling import LayerProfile, Profile
from graphs import PINNED, build_graph
from pruning import Planner, PruningReport
from trainloop import read_json, reading, write_json

BREAKDOWN_FILE = "layers.json"
_OTHERS = "norms, additions and the rest"
_CELLS = 32


@dataclass(frozen=True)
class LayerRow:
    """Each pair is (before, after). Energy is the last stage's, and time the float network's."""

    name: str
    channels: tuple[int, int] | None
    bits: int | None
    energy_pj: tuple[float, float]
    cpu_ms: tuple[float, float]


@dataclass(frozen=True)
class GraphNode:
    """A layer, and the earlier ones that feed it. `ranks` samples its channels evenly, from best
    to worst: each is the share of all sets that score lower, or None for a pinned channel."""

    name: str
    sources: list[int]
    ranks: list[float | None]


@dataclass(frozen=True)
class Breakdown:
    layers: list[LayerRow]
    graph: list[GraphNode]
    pins: list[str]

    @classmethod
    def of(
        cls,
        graph: list[GraphNode],
        cut: PruningReport,
        original: Profile,
        pruned: Profile,
        last: Profile,
    ) -> "Breakdown":
        names = dict.fromkeys(layer.name for layer in original.layers if layer.macs)
        widths = {layer.layer: (layer.before, len(layer.kept)) for layer in cut.layers}
        bits = {
            x.name: round(x.counts.weight_bits) for x in last.layers if x.macs and x.counts.weights
        }

        def totals(name: str, figure: str, after: Profile) -> tuple[float, float]:
            def own(layers: Sequence[LayerProfile]) -> float:
                rows = (x for x in layers if (x.name if x.name in names else _OTHERS) == name)
                return sum(getattr(row, figure) for row in rows)

            return own(original.layers), own(after.layers)

        layers = [
            LayerRow(
                n or "forward",
                widths.get(n),
                bits.get(n),
                totals(n, "energy_pj", last),
                totals(n, "cpu_ms", pruned),
            )
            for n in (*names, _OTHERS)
        ]
        return cls(layers, graph, [str(pin) for pin in cut.pins])

    def write(self, folder: Path) -> None:
        write_json(folder / BREAKDOWN_FILE, asdict(self))

    @classmethod
    def read(cls, folder: Path) -> "Breakdown":
        content = read_json(folder / BREAKDOWN_FILE)
        with reading(folder / BREAKDOWN_FILE):
            layers = [LayerRow(**row) for row in content["layers"]]
            return cls(layers, [GraphNode(**node) for node in content["graph"]], content["pins"])


def ranked_layers(planner: Planner) -> list[GraphNode]:
    program, coupling = planner.analysis.program, planner.analysis.coupling
    graph = build_graph(program, coupling, torch.zeros(coupling.count, 0))
    first, second = graph.edge_index - coupling.count
    ranks = planner.scores.cpu().argsort().argsort() / max(1, coupling.count - 1)
    written = {site.op.name: site.sets for site in coupling.writers}
    nodes = []
    for index, (name, layer) in enumerate(zip(graph.operators, graph.layers, strict=True)):
        sets = written.get(name, torch.tensor([PINNED]))
        own = ranks[sets[sets != PINNED]].sort(descending=True).values.tolist()
        ordered = [None] * (len(sets) - len(own)) + [round(rank, 3) for rank in own]
        cells = torch.linspace(0, len(sets) - 1, min(_CELLS, len(sets))).long().tolist()
        sources = first[(second == index) & (first >= 0) & (first < index)].tolist()
        nodes.append(GraphNode(layer or "forward", sources, [ordered[cell] for cell in cells]))
    return nodes
