"""`report.html`: one file, with no script and nothing to fetch. Its templates escape all text."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from gnn.scorer import Learnt
from gnnprune.reports.breakdown import BREAKDOWN_FILE, Breakdown
from gnnprune.reports.charts import (
    accuracy_against_costs,
    inline_svg,
    quality_against_cost,
    rank_colour,
)
from gnnprune.reports.record import Record
from gnnprune.reports.search import Search
from gnnprune.reports.table import remarks, sources
from mlbase.io import stamps
from mlbase.io.writing import write_text
from mlbase.quality.comparison import Comparison, titled

REPORT_FILE = "report.html"


def write_report(
    folder: Path,
    record: Record,
    command: str,
    paths: Sequence[str] = (),
    learnt: Learnt | None = None,
) -> None:
    """People pass the page on, so it does not say where on this machine the `paths` lie."""
    folders = [str(run.folder) for run in record.runs if run.folder]
    breakdowns = {
        n: Breakdown.read(folder / n) for n in folders if (folder / n / BREAKDOWN_FILE).exists()
    }
    named = ("network", "weights", "data", "scorer")
    shown: dict[str, Any] = {x: _without_folders(getattr(record, x), paths) for x in named}
    record = replace(record, **shown)
    page = _template("report.html").render(
        record=record,
        remarks=remarks(record),
        learnt=learnt,
        chart=inline_svg(accuracy_against_costs(record)),
        breakdowns=breakdowns,
        pins=dict.fromkeys(pin for breakdown in breakdowns.values() for pin in breakdown.pins),
        searches=[run.search for run in record.runs if run.search],
        command=_without_folders(command, paths),
        sources=sources(record),
    )
    write_text(folder / REPORT_FILE, page, stamps.MARKUP)


def describe_result(
    quality: Comparison | None, details: str, search: Search | None, *, whole_page: bool
) -> str:
    """A result as a page, or as a fragment for a notebook, whose styles it then leaves alone."""
    return _template("result.html").render(
        quality=quality, details=details, search=search, whole_page=whole_page
    )


def _without_folders(text: str, paths: Sequence[str]) -> str:
    """Each path from the working directory, or if it lies elsewhere by its name alone."""

    def short(found: re.Match[str]) -> str:
        path, here = Path(found[0]), Path.cwd()
        return f"./{path.relative_to(here) if path.is_relative_to(here) else path.name}"

    longest_first = sorted(paths, key=len, reverse=True)
    return re.sub("|".join(map(re.escape, longest_first)), short, text) if paths else text


def _template(name: str) -> Template:
    templates = Environment(
        loader=PackageLoader("gnnprune.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(number=_number, share=_share, rank_colour=rank_colour, titled=titled)
    templates.filters["chart"] = lambda search: inline_svg(quality_against_cost(search))
    return templates.get_template(name)


def _share(fraction: float) -> str:
    return f"{fraction:.0%}" if fraction >= 0.1 else f"{100 * fraction:.2g}%"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or isinstance(value, int) else f"{value:.3g}"
