"""The report's figures for each layer: what a budget did to it, and its keep-scores."""

from collections.abc import Sequence

import torch

from gnnprune.portable.stock import renamed
from gnnprune.reports.breakdown import Breakdown, GraphNode, LayerRow
from gnnprune.results.profiling import LayerProfile, Profile
from graphs.channels.coupling import PINNED
from graphs.pyg.graph import build_graph
from mlbase.modules import lineage
from pruning.methods.factors.edits import Factor
from pruning.search.cutting import PruningReport
from pruning.search.planning import Planner

_OTHERS = "norms, additions and the rest"
_CELLS = 32


def break_down(
    graph: list[GraphNode],
    cut: PruningReport,
    original: Profile,
    pruned: Profile,
    last: Profile,
) -> Breakdown:
    names = dict.fromkeys(layer.name for layer in original.layers if layer.macs)
    widths = {layer.layer: (layer.before, len(layer.kept)) for layer in cut.layers}
    known = {*names, *(renamed(name, cut.moved) for name in names)}

    def row_of(layer: LayerProfile) -> str:
        """A layer's factors count as that layer."""
        factored = (x for x in lineage(layer.name) if x in factors)
        return layer.name if layer.name in known else next(factored, _OTHERS)

    factors = {x.layer for x in cut.savings if x.method == Factor.method}
    bits = {
        row_of(x): round(x.counts.weight_bits) for x in last.layers if x.macs and x.counts.weights
    }

    def totals(name: str, figure: str, after: Profile) -> tuple[float, float]:
        def own(layers: Sequence[LayerProfile], name: str) -> float:
            return sum(getattr(layer, figure) for layer in layers if row_of(layer) == name)

        return own(original.layers, name), own(after.layers, renamed(name, cut.moved))

    def saved(name: str) -> list[str]:
        macs = max(1, sum(x.macs for x in original.layers if x.name == name))
        return [
            f"{x.method} {x.macs / macs:.0%}" + f" ({x.note})" * bool(x.note)
            for x in cut.savings
            if x.layer == name and cut.choice.plans
        ]

    layers = [
        LayerRow(
            n or "forward",
            widths.get(n),
            None if n == _OTHERS else bits.get(renamed(n, cut.moved)),
            totals(n, "energy_pj", last),
            totals(n, "cpu_ms", pruned),
            saved(n),
        )
        for n in (*names, _OTHERS)
    ]
    return Breakdown(layers, graph, [str(pin) for pin in cut.pins])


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
