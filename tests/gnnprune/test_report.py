import re
import shlex
from dataclasses import replace
from html import unescape
from pathlib import Path

from gnnprune.parser import parse
from gnnprune.reports.breakdown import Breakdown
from gnnprune.reports.charts import accuracy_against_costs
from gnnprune.reports.page import write_report
from gnnprune.reports.record import BudgetRun, Record, Stage
from gnnprune.reports.table import remarks
from gnnprune.runs.folders import Run, canonical
from gnnprune.settings.evaluation import EvaluateSettings
from pruning.core.budget import Budget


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
    assert EvaluateSettings(**canonical(given)) == EvaluateSettings(
        **Run.read(Path("swept")).settings
    )


def test_the_report_does_not_say_where_the_files_lie(home, tmp_path, monkeypatch):
    assert str(home) not in Path("swept/report.html").read_text()
    monkeypatch.chdir(tmp_path)
    record, weights = Record.read(home / "swept"), str(home / "secret/net.pt")
    write_report(tmp_path, replace(record, weights=weights), f"--weights {weights}", [weights])
    page = Path("report.html").read_text()
    assert "secret" not in page
    assert "--weights ./net.pt" in page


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


def sweep_of(*stages):
    """An original of 1,000 bytes and MACs that takes 1 ms, and a budget for each set of stages."""
    original = Stage(90.0, 0.1, 10, 250, 1000, 1000, 1e6, cpu_ms=1.0, cpu_ms_spread=0.05)
    runs = tuple(
        BudgetRun(
            Budget("prune", 0.1 * index),
            f"cut{index}",
            {name: replace(original, **changes) for name, changes in own.items()},
        )
        for index, own in enumerate(stages, 1)
    )
    return Record(*"nwdsmte", (), original, runs)


def test_a_sweep_of_slow_cuts_gets_one_remark():
    assert remarks(sweep_of(*[{"pruned": {"macs": 500, "cpu_ms": 0.9}}] * 3)) == [
        "cut1 has 50% of the MACs, but takes 90% of the time. "
        "2 more budget(s) save as little. For speed, give --max-latency."
    ]


def test_quantized_files_that_are_slower_beyond_noise_are_named():
    record = sweep_of(*({"pruned": {}, "quantized": {"cpu_ms": ms}} for ms in (0.5, 1.02, 1.5)))
    assert remarks(record) == [
        "On this CPU, the quantized file is slower than the float one for cut3."
    ]


def test_a_cost_that_falls_very_far_stays_readable(tmp_path):
    record = sweep_of({"pruned": {"bytes": 4, "macs": 500}})
    size, macs, *_ = accuracy_against_costs(record).axes
    assert (size.get_xscale(), macs.get_xscale(), macs.get_xlim()[0]) == ("log", "linear", 0)
    write_report(tmp_path, record, "")
    assert "<small>0.4%</small>" in (tmp_path / "report.html").read_text()
