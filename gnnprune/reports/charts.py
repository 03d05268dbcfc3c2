"""The pictures of `report.html`, as inline SVG. matplotlib escapes their text."""

from io import StringIO

from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from gnnprune.reports.record import Record

_COLOURS = {
    "original": "#555555",
    "pruned": "#e69f00",
    "retrained": "#0072b2",
    "quantized": "#009e73",
}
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
    panels[0].set_ylabel(f"Test {record.measure}, {record.unit}".removesuffix(", "))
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


def rank_colour(rank: float | None) -> str:
    return _PINNED if rank is None else to_hex(colormaps["viridis"](float(rank)))
