"""`report.html`: one file, with no script and nothing to fetch. Its templates escape all text."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from gnnprune.reports.breakdown import BREAKDOWN_FILE, Breakdown
from gnnprune.reports.charts import accuracy_against_costs, inline_svg, rank_colour
from gnnprune.reports.record import Record
from gnnprune.reports.table import remarks, sources
from trainloop import write_text

REPORT_FILE = "report.html"


def write_report(folder: Path, record: Record, command: str) -> None:
    folders = [str(run.folder) for run in record.runs if run.folder]
    breakdowns = {
        n: Breakdown.read(folder / n) for n in folders if (folder / n / BREAKDOWN_FILE).exists()
    }
    templates = Environment(
        loader=PackageLoader("gnnprune.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(number=_number, share=_share, rank_colour=rank_colour)
    page = templates.get_template("report.html").render(
        record=record,
        remarks=remarks(record),
        chart=inline_svg(accuracy_against_costs(record)),
        breakdowns=breakdowns,
        pins=dict.fromkeys(pin for breakdown in breakdowns.values() for pin in breakdown.pins),
        command=command,
        sources=sources(record),
    )
    write_text(folder / REPORT_FILE, page)


def _share(fraction: float) -> str:
    return f"{fraction:.0%}" if fraction >= 0.1 else f"{100 * fraction:.2g}%"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or isinstance(value, int) else f"{value:.3g}"
