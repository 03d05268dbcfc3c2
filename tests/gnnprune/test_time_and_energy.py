"""Budgets of time and energy. No test here depends on how long anything takes."""

import csv
import json
import subprocess
import sys
from dataclasses import replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import gnnprune
from gnnprune.reports.record import Record
from gnnprune.reports.table import closing_table
from graphs.runtime import kit
from graphs.runtime.kit import Timing
from graphs.runtime.latency import _REFERENCE, LatencyTable, measure_table
from graphs.runtime.probes import Probe
from graphs.runtime.timing import Bench
from quant.planning import BitPlanner
from tests.gnnprune.commands import EVALUATE, WEIGHTS, command, results_in, same_files
from tests.helpers import convnet, images, program_of

SUBJECT = f"--net lenet5 --data small.npz --weights {WEIGHTS} --device cpu"


def energy_of(model, hardware=None):
    return gnnprune.profile(model, images(), runtime="torch", hardware=hardware).energy_pj


def layer_ms(probe, _):
    return 1e-3 * probe.inputs * probe.outputs


@pytest.fixture
def clock_by_size(monkeypatch):
    """A network takes as long as it has parameters."""

    def stopwatch(self, model, signature):
        return lambda: 1e-3 * sum(p.numel() for p in model.parameters())

    monkeypatch.setattr(Bench, "stopwatch", stopwatch)
    monkeypatch.setattr("graphs.runtime.latency._time_in_torch", layer_ms)


def test_a_latency_budget_holds_by_the_clock_and_layers_are_timed_once(clock_by_size, monkeypatch):
    model = convnet(64)
    small = gnnprune.prune(model, images(), max_latency=0.5, runtime="torch")
    assert 0.3 < small.cut.params[1] / small.cut.params[0] <= 0.5
    assert small.model[0].out_channels % 16 == small.model[3].out_channels % 16 == 0
    assert "measured in PyTorch on" in repr(small)
    assert set(gnnprune.quantize(small, images()).quantization.bits.values()) == {8}
    timed = set()
    monkeypatch.setattr(
        "graphs.runtime.latency._time_in_torch", lambda p, _: timed.add(p) or layer_ms(p, _)
    )
    gnnprune.prune(model, images(), max_latency=0.6, runtime="torch")
    assert timed == {_REFERENCE}


def test_the_kit_runs_without_torch_and_its_table_sets_the_widths(home, tmp_path, capsys):
    def run_kit(*arguments):
        hidden = dict.fromkeys(("torch", "onnx", "energy"))
        code = f"import runpy, sys; sys.modules.update({hidden}); "
        code += f"runpy.run_path({str(tmp_path / 'kit.py')!r}, run_name='__main__')"
        return subprocess.run(
            [sys.executable, "-c", code, *arguments], capture_output=True, text=True
        )

    assert command(f"kit {SUBJECT} --latency-batch 4 --out {tmp_path}") == 0
    assert run_kit("measure").returncode == 0
    table = json.loads((tmp_path / "table.json").read_text())
    assert table["batch"] == 4
    # On this target, only the second convolution takes any time.
    for name in table["layer_ms"]:
        probe = dict(item.split("=") for item in name.split())
        second = probe.get("places", "28x28") != "28x28"
        table["layer_ms"][name] = int(probe["inputs"]) * int(probe["outputs"]) * second
    table["whole_ms"] = max(table["layer_ms"].values())
    (tmp_path / "table.json").write_text(json.dumps(table))

    options = f"--latency-table {tmp_path}/table.json --retrain-epochs 0 --out {tmp_path}/run"
    assert command(f"{EVALUATE} --max-latency 0.001 0.6 {options}") == 0
    refused, run = results_in(tmp_path / "run")["runs"]
    assert "cannot be met" in refused["error"]
    assert run["achieved"] <= 0.6
    assert "predicted for" in capsys.readouterr().out
    small = gnnprune.load(folder := tmp_path / "run/latency-0.6/pruned")
    convolutions = [m for m in small.modules() if isinstance(m, torch.nn.Conv2d)]
    assert convolutions[1].weight[..., 0, 0].numel() <= 0.6 * table["whole_ms"]

    checked = run_kit("check", str(folder / "model.onnx"))
    assert (checked.returncode, "Same top class" in checked.stdout) == (0, True)
    assert run_kit("check", str(folder / "model.onnx"), "--max-latency", "1e-6").returncode == 1
    with pytest.raises(gnnprune.InputError, match="made for another network"):
        gnnprune.prune(convnet(), images(), max_latency=0.5, latency_table=tmp_path / "table.json")


def test_a_resumed_run_keeps_the_widths_that_it_measured(
    home, tmp_path, clock_by_size, monkeypatch
):
    options = f"{EVALUATE} --max-latency 0.6 --runtime torch --precisions none --out {tmp_path}"
    assert command(f"{options}/whole") == 0

    def interrupt(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("gnnprune.pipeline.sweep._write", interrupt)
        assert command(f"{options}/broken") == 130
    monkeypatch.setattr(Bench, "stopwatch", None)
    assert command(f"{options}/broken --resume") == 0
    assert same_files(tmp_path / "whole", tmp_path / "broken")


def test_a_cut_that_yields_little_speed_points_to_max_latency(home):
    record = Record.read(Path("swept"))
    run, original = record.runs[-1], record.original

    def table(time):
        stage = replace(original, macs=original.macs // 2, cpu_ms=time * original.cpu_ms)
        return closing_table(replace(record, runs=(replace(run, stages={"pruned": stage}),)))

    assert "takes 85% of the time. For speed, give --max-latency" in table(0.85)
    assert "--max-latency" not in table(0.55)


def test_stopwatches_take_turns_and_give_the_median_and_spread(monkeypatch):
    monkeypatch.setattr(kit, "_ROUND_MS", 0)
    calls = []

    def stopwatch(name, times):
        return lambda: calls.append(name) or next(times)

    warm_up = [1000] * 3
    first, second = stopwatch("a", iter([*warm_up, *range(15)])), stopwatch("b", iter([5] * 18))
    assert kit.time_interleaved([first, second]) == [Timing(7, 8), Timing(5, 0)]
    assert calls[-4:] == ["a", "b", "a", "b"]


@pytest.mark.parametrize(("hardware", "budget"), [(None, 0.05), ("shift-add", 0.05), ("asic", 0.5)])
def test_channels_and_bits_together_meet_one_energy_budget(hardware, budget):
    model = convnet(16)
    small = gnnprune.prune(model, images(), max_energy=budget, precisions=(8, 4), hardware=hardware)
    tiny = gnnprune.quantize(small, images())
    assert small.cut.params[1] < small.cut.params[0]
    assert 0.6 * budget < energy_of(tiny.model, hardware) / energy_of(model, hardware) <= budget
    assert "of the fp32 energy" in repr(tiny)


def test_quantizing_alone_meets_an_energy_budget_or_names_the_least():
    model = convnet(16)
    tiny = gnnprune.quantize(model, images(), max_energy=0.14)
    assert energy_of(tiny.model) / energy_of(model) == pytest.approx(tiny.quantization.achieved)
    assert 0.12 < tiny.quantization.achieved <= 0.14
    with pytest.raises(gnnprune.InputError, match=r"energy fraction of 0\.01 .* smallest is 0\.0"):
        gnnprune.quantize(model, images(), max_energy=0.01)


def test_training_that_breaks_an_energy_budget_is_not_kept(monkeypatch):
    build, model = BitPlanner.build, convnet(16)

    def costly(planner, policy, training=None):
        network, report = build(planner, policy, training)
        return network, replace(report, achieved=1.0) if training else report

    monkeypatch.setattr(BitPlanner, "build", costly)
    with pytest.warns(UserWarning, match="network before training"):
        tiny = gnnprune.quantize(model, images(), max_energy=0.14, qat_epochs=1)
    assert not tiny.quantization.history and energy_of(tiny.model) <= 0.14 * energy_of(model)


def test_evaluate_meets_an_energy_budget_and_profile_confirms_it(home, tmp_path):
    assert command(f"{EVALUATE} --max-energy 0.05 --qat-epochs 2 --out {tmp_path}") == 0
    results, folder = results_in(tmp_path), tmp_path / "energy-0.05"
    assert command(f"profile --model {folder}/quantized --out {tmp_path}/profile") == 0
    profile = json.loads((tmp_path / "profile/profile.json").read_text())
    assert profile["energy_pj"] == results["runs"][0]["stages"]["quantized"]["energy_pj"]
    assert profile["energy_pj"] <= 0.05 * results["original"]["energy_pj"]
    layers = list(csv.DictReader((tmp_path / "profile/layers.csv").read_text().splitlines()))
    assert sum(float(row["energy_pj"]) for row in layers) == pytest.approx(profile["energy_pj"])
    trace = json.loads((tmp_path / "profile/trace.json").read_text())
    assert {row["op"] for row in layers} <= {event.get("name") for event in trace["traceEvents"]}

    points = list(csv.DictReader((folder / "curves.csv").read_text().splitlines()))
    both = "mac sac mac2 sac2 avg_bit avg_wgt avg_act op_loss ce_loss acc acc5"
    wanted = {(chart, phase) for chart in both.split() for phase in ("train", "valid")}
    wanted |= {("lr", "train"), ("best_epoch", "valid")}
    for epoch in "12":
        assert wanted <= {(p["chart"], p["line"]) for p in points if p["step"] == epoch}
    assert list((folder / "tensorboard/sac_valid").iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--max-energy 0.1 --compression 0.2", "takes the place of --compression"),
        ("--max-latency 0.5 --max-macs 0.5", "only one of --max-macs and --max-latency"),
        ("--latency-table missing.json", "only with --max-latency"),
        ("--max-latency 0.5 --latency-table missing.json", "does not exist"),
        ("--max-latency 0.5 --runtime tflite", "onnxruntime or torch"),
        ("--max-energy 1e-5", "of the energy cannot be met"),
        ("--align 0", "--align must be above 0"),
        ("--hardware tpu", "not a file, nor one of"),
    ],
)
def test_a_mistake_is_refused(home, capsys, options, message):
    assert command(f"{EVALUATE} {options} --out refused") == 2
    assert not Path("refused").exists()
    assert message in capsys.readouterr().err


def test_one_lucky_timing_does_not_pass_a_latency_budget(clock_by_size, monkeypatch):
    met = set()

    def lucky_at_first(stopwatches):
        before, after = (stopwatch() for stopwatch in stopwatches)
        luck = 1 if after in met else 0.7
        met.add(after)
        return [Timing(before, 0), Timing(luck * after, 0)]

    monkeypatch.setattr("pruning.search.planning.time_interleaved", lucky_at_first)
    small = gnnprune.prune(convnet(64), images(), max_latency=0.5, runtime="torch")
    assert small.cut.params[1] / small.cut.params[0] <= 0.5


@pytest.mark.parametrize(("threads", "expected"), [(1, 1000), (2, 3000)])
def test_waiting_for_a_core_does_not_count_on_one_thread(monkeypatch, threads, expected):
    clocks = SimpleNamespace(thread_time=count(0, 2).__next__, perf_counter=count(0, 6).__next__)
    monkeypatch.setattr(kit, "time", clocks)
    monkeypatch.setattr(kit, "sys", SimpleNamespace(platform="linux"))
    session = kit.open_session(Probe(4, 4, 2).to_onnx(), threads)
    assert kit.session_stopwatch(session, [np.ones((2, 4), np.float32)], 2)() == expected


@pytest.mark.parametrize(("measured", "priced"), [(0.7, 0.7), (1.1, 1), (1.3, 1.3)])
def test_a_narrower_layer_is_slower_only_beyond_the_noise(measured, priced):
    layer = Probe(16, 16, 1)
    times = {x.name: measured if x.outputs < 16 else 1 for x in layer.grid()}
    cost = LatencyTable("", 1, 1, times).cost_of(layer)
    assert cost(np.array(16), np.array([8, 16])) == pytest.approx([priced, 1])


def test_times_from_a_busy_moment_compare_with_cached_ones(monkeypatch):
    def table(load, width):
        monkeypatch.setattr(kit, "time_probes", lambda names, threads: dict.fromkeys(names, load))
        program = program_of(torch.nn.Linear(8, width), torch.ones(2, 8))
        return measure_table(program, Bench(), lambda: 10 * load)

    idle, busy = table(1.0, 4), table(4.0, 64)
    assert idle.whole_ms == busy.whole_ms == 10
    assert len(busy.layer_ms) > len(idle.layer_ms) and set(busy.layer_ms.values()) == {1}
