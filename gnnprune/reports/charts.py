"""The pictures of `report.html`, as inline SVG."""

from collections.abc import Sequence
from html import escape
from io import StringIO

from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from gnnprune.reports.breakdown import GraphNode
from gnnprune.reports.record import Record

_COLOURS = {
    "original": "#555555",
    "pruned": "#e69f00",
    "retrained": "#0072b2",
    "quantized": "#009e73",
}
_ROW, _ARCS, _STRIP, _LETTER = 17, 90, 384, 7.3
_PINNED = "#c8c8c8"
_WIDEST_LINEAR = 25


def accuracy_against_costs(record: Record) -> Figure:
    runs = sorted(record.runs, key=lambda run: run.budget.kept_fraction)
    lines = {name: [run.stages[name] for run in runs if name in run.stages] for name in _COLOURS}
    lines["original"] = [record.original]
    figure = Figure(figsize=(10, 3), layout="constrained")
    panels = figure.subplots(1, len(record.costs), sharey=True, squeeze=False)[0]
    for axes, (label, (cost, unit)) in zip(panels, record.costs.items(), strict=True):
        for name, stages in lines.items():
            if points := [
                (getattr(s, cost) / unit, s.accuracy) for s in stages if getattr(s, cost)
            ]:
                axes.plot(
                    *zip(*points, strict=True), "o-", color=_COLOURS[name], label=name, markersize=4
                )
        axes.set_xlabel(label)
        _scale_costs(axes)
        axes.grid(color="#e8e8e8")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Test accuracy, %")
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False
    )
    return figure


def _scale_costs(axes: Axes) -> None:
    """From zero, unless that would crowd most of a sweep against the axis."""
    least, most = axes.dataLim.intervalx
    if most > _WIDEST_LINEAR * least:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
    else:
        axes.set_xlim(0, 1.08 * most)
        axes.locator_params("x", nbins=4)


def inline_svg(figure: Figure) -> str:
    text = StringIO()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return text.getvalue()[text.getvalue().index("<svg") :]


def scored_graph(nodes: Sequence[GraphNode]) -> str:
    """A row for each layer: arcs from the layers that feed it, its channels, and its name."""
    shapes = []
    for row, node in enumerate(nodes):
        y = _ROW * (row + 0.5)
        for source in node.sources:
            start, bend = _ROW * (source + 0.5), _ARCS - min(_ARCS, 11 * (row - source))
            shapes.append(f'<path d="M{_ARCS} {start}C{bend} {start} {bend} {y} {_ARCS} {y}"/>')
        width = _STRIP / len(node.ranks)
        for cell, rank in enumerate(node.ranks):
            colour = _PINNED if rank is None else to_hex(colormaps["viridis"](float(rank)))
            place = (
                f'x="{_ARCS + cell * width:.1f}" y="{y - 7}" width="{width + 0.4:.1f}" height="14"'
            )
            shapes.append(f'<rect {place} fill="{colour}"/>')
        shapes.append(f'<text x="{_ARCS + _STRIP + 10}" y="{y + 4}">{escape(node.name)}</text>')
    width = _ARCS + _STRIP + 20 + _LETTER * max((len(node.name) for node in nodes), default=0)
    size = f'width="{width:.0f}" height="{_ROW * len(nodes)}"'
    label = 'role="img" aria-label="Keep-scores by layer"'
    return f'<svg class="graph" {label} {size}>{"".join(shapes)}</svg>'
