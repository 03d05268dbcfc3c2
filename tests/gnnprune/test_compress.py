"""`compress` and `--max-drop`, from end to end."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import gnnprune
from gnnprune.pipeline.driver import Driver
from gnnprune.pipeline.search import candidates, searching
from gnnprune.pipeline.search.aims import AIMS
from gnnprune.reports.record import Record
from graphs.runtime.probes import probes_of
from mlbase import progress
from mlbase.io.files import write_json
from mlbase.modules import clone
from tests.gnnprune.commands import EVALUATE, WEIGHTS, command
from tests.helpers import (
    analysed,
    convnet,
    images,
    relative_error,
    run_onnx,
    same_weights,
    trained_convnet,
)
from tests.tiny_transformers import batches, tiny

SOURCE = f"--net lenet5 --data small.npz --weights {WEIGHTS} --scorer bundled"


@pytest.fixture(autouse=True)
def short(monkeypatch):
    monkeypatch.setattr("gnnprune.pipeline.search.steps._MOST_CUTS", 2)
    monkeypatch.setattr(searching, "_MOST_EPOCHS", 3)


def test_the_size_that_cuts_go_by_follows_the_file_where_the_parameters_do_not(tmp_path):
    def counted(depth, width):
        layers = (
            nn.Sequential(nn.Conv2d(width if place else 3, width, 3, padding=1), nn.ReLU())
            for place in range(depth)
        )
        model, data = nn.Sequential(*layers).eval(), [torch.randn(16, 3, 8, 8)]
        path = tmp_path / f"{depth}.onnx"
        gnnprune.quantize(model, data, precisions=(4,)).export_onnx(path)
        analysis = analysed(model, data)
        return path.stat().st_size, *(analysis.cost(x).total for x in ("size", "params"))

    files, sizes, parameters = np.divide(counted(8, 16), counted(2, 42))
    assert parameters < 1 < 1.25 < files
    assert sizes == pytest.approx(files, rel=0.15)


def test_the_smallest_file_within_the_budget_is_chosen(tmp_path):
    model, data = trained_convnet()
    before, scored = clone(model), []

    def scorer(analysis, price):
        return scored.append(price) or analysis.statistics.residual_fisher.log()

    best = gnnprune.compress(
        model, data[:8], max_drop=4, validation=data[8:], minimize="size", scorer=scorer
    )
    assert same_weights(model, before) and len(scored) == 1
    original, plain, *others = best.tried
    assert (original.name, plain.name) == ("original", "plain 8 bits")
    assert any(x.retrained for x in others)
    chosen = best.search.best
    assert chosen.cost == min(x.cost for x in best.tried if x.is_within(4)) < plain.cost

    best.export_onnx(path := tmp_path / "model.onnx")
    x, y = map(torch.cat, zip(*data[8:], strict=True))
    accuracy = 100 * (run_onnx(path, input=x).argmax(1) == y).float().mean()
    assert best.quality.after == pytest.approx(float(accuracy), abs=0.01)
    assert best.quality.drop <= chosen.bound <= 4
    assert path.stat().st_size == chosen.cost

    best.save(tmp_path / "saved")
    opened = gnnprune.open(tmp_path / "saved", model)
    assert torch.equal(opened.model(x), best.model(x)) and opened.quality == best.quality
    lines = repr(best).splitlines()
    assert lines[0].startswith("Accuracy:") and chosen.name in repr(best) and len(lines) < 10
    assert f"{plain.cost / chosen.cost:.3g} times less than plain 8 bits" in repr(best)
    assert "held back by" in repr(best) and "trial at 50%" in str(best.search)
    assert not any(x.exported for x in others if x.trial)
    for page in (best._repr_html_(), opened._repr_html_()):
        assert all(word in page for word in ("<svg", "budget", "plain 8 bits", chosen.name))


def test_a_failure_is_listed_and_the_search_goes_on(monkeypatch):
    rounded = candidates.CandidateMaker._rounded

    def fails_at_eight(self, source, bits, max_drop):
        if bits == 8:
            raise RuntimeError("no <such> kernel")
        return rounded(self, source, bits, max_drop)

    monkeypatch.setattr(candidates.CandidateMaker, "_rounded", fails_at_eight)
    monkeypatch.setattr("gnnprune.pipeline.search.steps._MOST_CUTS", 1)
    model, data = trained_convnet()
    best = gnnprune.compress(model, data, max_drop=10, minimize="energy")
    assert "Plain 8 bits failed: no <such> kernel" in repr(best)
    assert "failed: no &lt;such&gt; kernel" in best._repr_html_()
    assert best.search.chosen > 1 and best.quality.measured_on == "set-aside"


def test_an_error_in_retraining_is_listed_too(monkeypatch):
    monkeypatch.setattr(candidates, "retrain_cut", lambda *_, **__: Path("/no/image").read_bytes())
    model, data = trained_convnet()
    best = gnnprune.compress(model, data[:8], max_drop=4, validation=data[8:], minimize="size")
    assert any(x.retrained and "/no/image" in x.error for x in best.tried) and best.search.chosen


def test_a_symmetric_file_has_signed_codes_with_no_zero_point(tmp_path):
    model, data = trained_convnet()
    best = gnnprune.compress(model, data, max_drop=20, minimize="size", keep=[".*"], symmetric=True)
    best.export_onnx(tmp_path / "model.onnx")
    graph = onnx.load(tmp_path / "model.onnx").graph
    stored = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer}
    zeros = [stored[x.input[2]] for x in graph.node if x.op_type == "QuantizeLinear"]
    assert zeros and all(x.dtype == np.int8 and not x.any() for x in zeros)


def test_a_portable_search_gives_a_cut_that_from_pretrained_opens(tmp_path, monkeypatch):
    monkeypatch.setattr("gnnprune.pipeline.search.steps._MOST_CUTS", 1)
    monkeypatch.setattr("gnnprune.pipeline.search.steps._MOST_TRIALS", 1)
    model = tiny("distilbert")
    data = batches(model, 8)
    best = gnnprune.compress(
        model, data[:4], max_drop=90, validation=data[4:], minimize="energy", portable=True
    )
    best.save_pretrained(tmp_path)
    opened = type(model).from_pretrained(tmp_path)
    assert opened.num_parameters() == best.cut.params[1] < model.num_parameters()
    assert relative_error(opened(**data[0]).logits, best.model(**data[0]).logits) < 0.1


def test_another_machines_table_gives_the_times(tmp_path, monkeypatch):
    monkeypatch.setattr("gnnprune.pipeline.search.steps._MOST_CUTS", 1)
    model, data = trained_convnet()
    probes = probes_of(analysed(model, data).program, 1)
    times = {name: x.inputs * x.outputs for name, x in probes.items()}
    table = {"machine": "a phone", "threads": 1, "batch": 1, "whole_ms": 700, "layer_ms": times}
    write_json(path := tmp_path / "table.json", table)
    best = gnnprune.compress(model, data, max_drop=30, latency_table=path)
    chosen = best.search.best
    uncut = next(x for x in best.tried if x.bits == chosen.bits)
    assert best.tried[0].cost == 700 and chosen.cost == chosen.kept * uncut.cost < uncut.cost
    assert "predicted for a phone" in repr(best) and "a phone" in best.cut.choice.basis
    with pytest.raises(gnnprune.InputError, match="made for another network"):
        gnnprune.compress(convnet(5), data, max_drop=30, latency_table=path)
    with pytest.raises(gnnprune.InputError, match="measured at batch 1"):
        gnnprune.compress(model, data, max_drop=30, latency_table=path, latency_batch=8)


def test_a_metric_that_is_no_number_is_refused():
    with pytest.raises(gnnprune.InputError, match="metric is nan"):
        gnnprune.compress(convnet(), images(), validation=images(), metric=lambda *_: float("nan"))


@pytest.mark.parametrize("stop", ["interrupted", "time limit"])
def test_a_stop_gives_the_best_so_far(stop):
    def scorer(analysis, price):
        if stop == "interrupted":
            raise KeyboardInterrupt
        with progress.deadline(0):
            return list(progress.track(price, "scoring"))

    model, data = trained_convnet()
    with pytest.warns(UserWarning, match=f"{stop}.* best so far"):
        best = gnnprune.compress(model, data, max_drop=5, minimize="energy", scorer=scorer)
    assert [x.name for x in best.tried] == ["original", "plain 8 bits"]
    assert best.search.chosen == 1


def test_a_cuts_bits_may_use_the_room_that_it_leaves(monkeypatch):
    def rounding(driver, source, **options):
        rooms.append((bool(source), options["tolerance"].room > 0))
        return real(driver, source, **options)

    (model, data), rooms, real = trained_convnet(), [], Driver.rounding
    monkeypatch.setattr(Driver, "rounding", rounding)
    monkeypatch.setattr("gnnprune.pipeline.search.steps._MOST_CUTS", 1)
    monkeypatch.setitem(AIMS, "size", replace(AIMS["size"], narrower=()))
    options = {"validation": data[8:], "minimize": "size", "methods": "channels", "scorer": "l2"}
    gnnprune.compress(model, data[:8], max_drop=10, **options)
    assert rooms == [(False, False), (True, True)]


def test_too_few_samples_give_the_original_and_say_how_many_would_do():
    model, data = trained_convnet()
    dev = [(x[:20], y[:20]) for x, y in data[:1]]
    with pytest.warns(UserWarning) as caught:
        best = gnnprune.compress(model, data, max_drop=0.01, validation=dev)
    said = " ".join(str(warning.message) for warning in caught)
    assert "so the result is the original" in said and "samples would do" in said
    assert [x.name for x in best.tried] == ["original", "plain 8 bits"]
    assert same_weights(best.model, model) and best.model is not model


def test_a_network_that_cannot_be_cut_still_gets_its_bits():
    model, data = trained_convnet()
    options = {"minimize": "energy", "keep": [".*"], "methods": "channels"}
    with pytest.warns(UserWarning, match="No cut was tried: Sequential has no channel"):
        best = gnnprune.compress(model, data, max_drop=5, **options)
    assert best.search.best.bits <= 8


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_drop": -1}, "max_drop= is 0 or more"),
        ({"max_drop": float("nan")}, "max_drop= is 0 or more"),
        ({"minimize": "lattency"}, "Did you mean latency"),
        ({"time_limit": 0}, "time_limit= is a number"),
        ({"keep": ["nothing"]}, "nothing"),
        ({"hardware": "asic"}, "only with minimize"),
        ({"latency_table": "table.json", "minimize": "size"}, "only with minimize"),
        ({"latency_table": "table.json", "portable": True}, "chosen by its MACs"),
        ({"portable": True}, "needs a model that transformers builds"),
    ],
)
def test_a_mistake_is_refused_before_the_data_is_read(options, cause):
    with pytest.raises(gnnprune.InputError, match=cause):
        gnnprune.compress(convnet(), (1 / 0 for _ in "x"), **options)


def test_it_never_chooses_on_samples_that_it_fits():
    with pytest.raises(gnnprune.InputError, match="Give validation="):
        gnnprune.compress(convnet(), images(batches=1))
    with pytest.raises(gnnprune.InputError, match=r"Call gnnprune\.compress"):
        gnnprune.prune(nn.Sequential(*convnet()), images(), max_drop=1)


def test_the_command_resumes_and_never_chooses_on_the_test_split(home, tmp_path, monkeypatch):
    with np.load("small.npz") as data:
        # With these test labels, any choice made on them would be blind.
        np.savez(tmp_path / "data.npz", **{**data, "y_test": 0 * data["y_test"]})
    source = SOURCE.replace("small.npz", str(tmp_path / "data.npz"))
    run = f"{EVALUATE} {source} --max-drop 15 --minimize size --out {tmp_path}/out"
    with monkeypatch.context() as patch:
        patch.setattr(
            candidates.CandidateMaker, "cut", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt)
        )
        assert command(run) == 130
    [early] = Record.read(tmp_path / "out").runs
    assert early.search.best.name == "plain 8 bits"
    assert Path(tmp_path, "out/drop-15.0/quantized/model.onnx").exists()

    assert command(f"{run} --resume") == 0
    record = Record.read(tmp_path / "out")
    [late] = record.runs
    assert late.budget.kind == "drop"
    # So small a file is partly operators, which no cut of its channels removes.
    assert all("size cannot be met" in x.error for x in late.search.tried if x.error)
    assert any(x.bits < 8 for x in late.search.tried)
    assert [x.quality for x in late.search.tried[:2]] == [x.quality for x in early.search.tried]
    chosen_on = late.search.tried[0].quality
    assert (chosen_on.name, record.measure) == ("accuracy", "top-1 agreement")
    assert chosen_on.before > 50
    file = tmp_path / "out/drop-15.0/quantized/model.onnx"
    assert file.stat().st_size == late.search.best.cost < early.search.best.cost
    assert "The search" in (tmp_path / "out/report.html").read_text()
    shutil.rmtree(tmp_path / "out/checkpoints")
    assert gnnprune.open(file.parent).quality == late.search.best.quality


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--max-drop -1", "--max-drop must be 0 or more"),
        ("--max-drop 1 --minimize speed", "--minimize must be latency or size or energy"),
        ("--max-drop 1 --prune 0.5", "Give only one"),
        ("--max-drop 1 --precisions 4", "--precisions does not go with --max-drop"),
        ("--time-limit 60", "--time-limit has a use only with --max-drop"),
    ],
)
def test_the_command_names_a_mistake(options, cause, capsys):
    assert command(f"evaluate {options}") == 2
    assert cause in capsys.readouterr().err
