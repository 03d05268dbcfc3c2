"""The pictures of `report.html`, as inline SVG. matplotlib escapes their text."""

from io import StringIO

from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from gnnprune.reports.record import Record
from gnnprune.reports.search import COST_UNITS, Search

_COLOURS = {
    "original": "#555555",
    "pruned": "#e69f00",
    "retrained": "#0072b2",
    "quantized": "#009e73",
}
_CANDIDATES = {
    "original": ("s", "#555555"),
    "plain 8 bits": ("D", "#0072b2"),
    "chosen": ("o", "#009e73"),
    "within": ("o", "#009e73"),
    "trial": (".", "#888888"),
    "too far": ("o", "#e69f00"),
    "too far, no file": ("o", "#e69f00"),
}
_PINNED, _BUDGET = "#c8c8c8", "#d55e00"
_WIDEST_LINEAR = 25


def accuracy_against_costs(record: Record) -> Figure:
    runs = sorted(record.runs, key=lambda run: run.budget.kept_fraction)
    lines = {name: [run.stages[name] for run in runs if name in run.stages] for name in _COLOURS}
    lines["original"] = [record.original]
    figure = Figure(figsize=(10, 3), layout="constrained")
    panels = figure.subplots(1, len(record.costs), sharey=True, squeeze=False)[0]
    for axes, (label, (cost, unit)) in zip(panels, record.costs.items(), strict=True):
        for name, stages in lines.items():
            shown = [stage for stage in stages if getattr(stage, cost)]
            if shown:
                x, y = [getattr(s, cost) / unit for s in shown], [s.accuracy for s in shown]
                axes.plot(x, y, "o-", color=_COLOURS[name], label=name, markersize=4)
        _finish(axes, label)
    panels[0].set_ylabel(f"Test {record.measure}, {record.unit}".removesuffix(", "))
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=4, frameon=False)
    return figure


def quality_against_cost(search: Search) -> Figure:
    """A line runs from each candidate to its bound. The numbers are the rows of the table."""
    (unit, size), original = COST_UNITS[search.minimize], search.tried[0].quality
    assert original
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()

    def after(drop: float) -> float:
        change = drop if original.in_percent else drop * abs(original.before) / 100
        return original.before - change * (1 if original.higher_is_better else -1)

    axes.axhline(after(search.max_drop), color=_BUDGET, linestyle="--", linewidth=1, label="budget")
    for place, x in enumerate(search.tried):
        if x.quality and x.cost is not None:
            kind = x.name if place < 2 else search.verdict(place)
            marker, colour = _CANDIDATES[kind]
            point = x.cost / size, x.quality.after
            face = colour if x.exported else "white"
            axes.plot(*point, marker, color=colour, markerfacecolor=face, label=kind)
            if x.bound is not None:
                axes.vlines(point[0], point[1], after(x.bound), color=colour, alpha=0.5)
            if place == search.chosen:
                ring = _CANDIDATES["chosen"][1]
                axes.plot(*point, "o", ms=15, color=ring, fillstyle="none", label="chosen")
            axes.annotate(str(place), point, (8, 5), textcoords="offset points", fontsize=8)
    axes.set_ylabel(f"Validation {original.name}{', %' * original.in_percent}")
    axes.margins(y=0.12)
    _finish(axes, f"{search.minimize.capitalize()}, {unit}")
    handles, labels = axes.get_legend_handles_labels()
    once = dict(zip(labels, handles, strict=True))
    figure.legend(once.values(), once, loc="outside right upper", frameon=False)
    return figure


def _finish(axes: Axes, cost: str) -> None:
    """Costs run from zero, unless that would crowd most of a sweep against the axis."""
    axes.set_xlabel(cost)
    axes.grid(color="#e8e8e8")
    axes.spines[["top", "right"]].set_visible(False)
    least, most = axes.dataLim.intervalx
    if most > _WIDEST_LINEAR * least:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
    else:
        axes.set_xlim(0, 1.08 * most)
        axes.locator_params("x", nbins=4)


def inline_svg(figure: Figure) -> str:
    text, no_metadata = StringIO(), dict.fromkeys(("Creator", "Date", "Format", "Type"))
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(text, format="svg", metadata=no_metadata)
    return text.getvalue()[text.getvalue().index("<svg") :]


def rank_colour(rank: float | None) -> str:
    return _PINNED if rank is None else to_hex(colormaps["viridis"](float(rank)))
