"""What `inspect` finds: the coupled groups, the pins and the graph."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import networkx as nx
import torch

from gnnprune.reports.text import align, describe_parts
from gnnprune.settings.evaluation import METHOD_NAMES
from graphs.channels.coupling import Pin
from graphs.pyg.graph import build_graph
from graphs.pyg.view import networkx_view
from mlbase.io import stamps
from mlbase.io.writing import atomic
from pruning.core.methods import CHANNELS
from pruning.methods.channels.analysis import Analysis
from pruning.search.choice import cut_to_limit

_NAMED_LAYERS = 3
_STAMPS = {
    **dict.fromkeys((".svg", ".graphml", ".xml"), stamps.MARKUP),
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".tif", ".tiff", ".webp"), stamps.TRAILER),
    **dict.fromkeys((".gif", ".pdf", ".eps", ".ps", ".pgf"), stamps.TRAILER),
}


@dataclass(frozen=True)
class Group:
    """`sets` coupled channel sets, which the same `layers` write."""

    sets: int
    layers: tuple[str, ...]


@dataclass(frozen=True, repr=False)
class Inspection:
    """`least_macs` is the smallest fraction of the MACs that a cut of channels can keep. `methods`
    has None for each that applies, and else the reason."""

    name: str
    groups: tuple[Group, ...]
    pins: tuple[Pin, ...]
    least_macs: float
    notes: tuple[str, ...]
    graph: nx.Graph
    methods: Mapping[str, str | None]

    @classmethod
    def of(cls, analysis: Analysis) -> "Inspection":
        program, coupling, cost = analysis.program, analysis.coupling, analysis.cost("macs")
        groups = []
        for sets in coupling.families:
            layers = (site.layer for site in coupling.writers if (site.sets == sets[0]).any())
            groups.append(Group(len(sets), tuple(dict.fromkeys(layers))))
        graph = build_graph(program, coupling, torch.zeros(coupling.count, 0))
        least = cost(cut_to_limit(-cost.per_set, coupling, cost, 0)) / max(cost.total, 1)
        notes = tuple(describe_parts(program.parts, program.why_parts))
        name, view = type(analysis.model).__name__, networkx_view(graph, coupling)
        reasons = {**analysis.passed_over, CHANNELS: None if groups else "none can be removed"}
        methods = {method: reasons.get(method) for method in METHOD_NAMES}
        return cls(name, tuple(groups), coupling.pins, least, notes, view, methods)

    def write_graphml(self, path: str | Path) -> None:
        with atomic(Path(path), _STAMPS.get(Path(path).suffix.lower())) as temporary:
            nx.write_graphml(self.graph, temporary)

    def draw(self, path: str | Path) -> None:
        """A picture of the layers and their groups, in the format that the suffix names."""
        from gnnprune.reports.picture import draw_graph

        with atomic(Path(path), _STAMPS.get(Path(path).suffix.lower())) as temporary:
            draw_graph(self.graph, self.name, temporary)

    def __repr__(self) -> str:
        rows = []
        for number, group in enumerate(self.groups):
            more = len(group.layers) - _NAMED_LAYERS
            layers = ", ".join(group.layers[:_NAMED_LAYERS]) + f" and {more} more" * (more > 0)
            rows.append([layers, str(number), str(group.sets)])
        summary = (
            f"{self.name}: {sum(group.sets for group in self.groups):,} prunable channel sets in "
            f"{len(self.groups)} groups. At least {self.least_macs:.1%} of the MACs must stay."
        )
        table = align([["written by", "group", "sets"], *rows])
        methods = (
            f"{name}: {f'does not apply, since {reason}' if reason else 'applies'}."
            for name, reason in self.methods.items()
        )
        notes = "\n".join([*self.notes, *map(str, self.pins)])
        return "\n\n".join([summary, "\n".join(methods), table, notes]).strip()
