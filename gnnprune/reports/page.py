"""`report.html`: one file, with no script and nothing to fetch. All text is escaped."""

from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from gnnprune.reports.breakdown import BREAKDOWN_FILE, Breakdown
from gnnprune.reports.charts import accuracy_against_costs, inline_svg, scored_graph
from gnnprune.reports.record import Record, Stage
from gnnprune.reports.table import remarks, sources
from trainloop import write_text

REPORT_FILE = "report.html"


def write_report(folder: Path, record: Record, command: str) -> None:
    folders = [str(run.folder) for run in record.runs if run.folder]
    breakdowns = {
        n: Breakdown.read(folder / n) for n in folders if (folder / n / BREAKDOWN_FILE).exists()
    }
    pins = dict.fromkeys(pin for breakdown in breakdowns.values() for pin in breakdown.pins)
    title = escape(record.network.rpartition("/")[2])
    facts = "".join(
        f"<dt>{name}</dt><dd>{escape(text)}</dd>" for name, text in sources(record).items()
    )
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}: gnnprune</title>",
        f"<style>{Path(__file__).with_name('report.css').read_text()}</style>",
        f'<h1>{title}</h1><p class="note">{escape(record.data)}.',
        "Costs are per sample, and energy is an estimate.</p>",
        _answer(record),
        _list(remarks(record)),
        "<h2>Accuracy against each cost</h2>",
        f'<div class="wide">{inline_svg(accuracy_against_costs(record))}</div>',
        '<h2>Layer by layer</h2><p class="note">Grey is before, and blue after. Times are those of '
        "the float network's operators in PyTorch.</p>",
        *(
            f"<details{' open' * (len(breakdowns) == 1)}>"
            f"<summary>{escape(name)}</summary>{_layers(own)}</details>"
            for name, own in breakdowns.items()
        ),
        *(_graph(own) for own in list(breakdowns.values())[:1]),
        f"<h2>Left whole</h2>{_list(pins) or '<p>Nothing but the outputs.</p>'}",
        f"<h2>Repeat this run</h2><pre>{escape(command)}</pre><dl>{facts}</dl></html>",
    ]
    write_text(folder / REPORT_FILE, "\n".join(parts))


def _answer(record: Record) -> str:
    original, costs = record.original, record.costs

    def row(name: str, stage: Stage) -> list[str]:
        changes = [f"{stage.accuracy - original.accuracy:+.2f}"]
        changes += [_share(getattr(stage, c) / getattr(original, c)) for c, _ in costs.values()]
        figures = [
            f"{stage.accuracy:.2f}%",
            *(_number(getattr(stage, c) / u) for c, u in costs.values()),
        ]
        pairs = zip(figures, changes, strict=True)
        return [
            escape(name),
            *(f"{x} <small>{change * (stage is not original)}</small>" for x, change in pairs),
        ]

    rows = [row("original", original)]
    for run in record.runs:
        # Retraining replaces the pruned network, which is not saved.
        shown = (name for name in run.stages if name != "pruned" or "retrained" not in run.stages)
        rows += [row(f"{run.folder} {name}", run.stages[name]) for name in shown]
    # The unit takes a line of its own, or five costs would not fit the page.
    titles = (title.replace(", ", "<br>") for title in ("Accuracy", *costs))
    return _table(["", *(f'<span class="title">{title}</span>' for title in titles)], rows)


def _layers(breakdown: Breakdown) -> str:
    layers = breakdown.layers
    columns: dict[str, list[tuple[float, float] | None]] = {
        "Channels": [layer.channels for layer in layers],
        "Energy, µJ": [(x.energy_pj[0] / 1e6, x.energy_pj[1] / 1e6) for x in layers],
        "CPU, ms": [layer.cpu_ms for layer in layers],
    }
    bits = (str(layer.bits or "") for layer in layers)
    cells = zip((escape(x.name) for x in layers), bits, *map(_bars, columns.values()), strict=True)
    return _table(["Layer", "Weight bits", *columns], cells)


def _bars(pairs: Sequence[tuple[float, float] | None]) -> list[str]:
    longest = max((max(pair) for pair in pairs if pair), default=0) or 1

    def cell(before: float, after: float) -> str:
        grey, blue = (f'style="width:{value / longest:.1%}"' for value in (before, after))
        bar = f'<span class="bar"><i {grey}></i><b {blue}></b></span>'
        return f"{_number(before)} → {_number(after)}{bar}"

    return [cell(*pair) if pair else "" for pair in pairs]


def _graph(breakdown: Breakdown) -> str:
    return (
        '<h2>Keep-scores</h2><p class="note">Each row is a layer\'s channels, from the highest '
        "score in the network (yellow) to the lowest (purple). Grey channels cannot be removed. "
        f'Arcs follow the data.</p><div class="wide">{scored_graph(breakdown.graph)}</div>'
    )


def _share(fraction: float) -> str:
    return f"{fraction:.0%}" if fraction >= 0.1 else f"{100 * fraction:.2g}%"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or isinstance(value, int) else f"{value:.3g}"


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head = "".join(f"<th>{title}</th>" for title in titles)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<div class="wide"><table><tr>{head}</tr>{body}</table></div>'


def _list(texts: Iterable[str]) -> str:
    items = "".join(f"<li>{escape(text)}</li>" for text in texts)
    return f"<ul>{items}</ul>" if items else ""
