import re
import shlex
from dataclasses import replace
from html import unescape
from pathlib import Path

from gnnprune.commands.runs import Run
from gnnprune.parser import parse
from gnnprune.reports.breakdown import Breakdown
from gnnprune.reports.page import write_report
from gnnprune.reports.record import Record
from gnnprune.settings import EvaluateSettings


def test_the_report_stands_alone_and_gives_the_answer_first(home):
    page, record = Path("swept/report.html").read_text(), Record.read(Path("swept"))
    answer = page[: page.index("<h2>")]
    assert f"{record.runs[-1].stages['quantized'].accuracy:.2f}%" in answer
    assert "cannot be met" in answer
    assert (page.count("<details"), page.count("<svg")) == (2, 2)
    assert not re.search(r'<script|<link|src=|href="[^#]', page)


def test_the_layers_add_up_to_the_stages(home):
    record = Record.read(Path("swept"))
    layers = Breakdown.read(Path("swept/prune-0.5")).layers
    sums = [round(sum(layer.energy_pj[side] for layer in layers)) for side in (0, 1)]
    stages = (record.original, record.runs[-1].stages["quantized"])
    assert sums == [round(stage.energy_pj) for stage in stages]


def test_the_reports_command_gives_the_runs_settings(home):
    line = unescape(re.search("<pre>(.*)</pre>", Path("swept/report.html").read_text())[1])
    _, given = parse(shlex.split(line)[1:])
    assert EvaluateSettings(**given) == EvaluateSettings(**Run.read(Path("swept")).settings)


def test_names_from_users_files_stay_text(home, tmp_path):
    name, breakdown = "<img onerror=alert(1)>", Breakdown.read(Path("swept/prune-0.5"))
    layers, graph = (
        [replace(x, name=name) for x in xs] for xs in (breakdown.layers, breakdown.graph)
    )
    Breakdown(layers, graph, [name]).write(tmp_path / "prune-0.5")
    record = replace(Record.read(Path("swept")), network=name, data=name, weights=name)
    write_report(tmp_path, record, name)
    page = (tmp_path / "report.html").read_text()
    assert "<img" not in page
    assert "&lt;img" in page
