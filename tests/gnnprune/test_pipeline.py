"""The API and the commands are callers of the same stages."""

import io
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import gnnprune
from gnnprune.opening.inputs import open_inputs
from gnnprune.reports.record import Record
from gnnprune.settings.common import TASK_NAMES, Common
from gnnprune.settings.evaluation import BUDGETS
from mlbase.tasks.finding import TASKS
from pruning.core.budget import KINDS, UnreachableBudget
from pruning.search.scorers import BASELINE_SCORERS
from tests.gnnprune.commands import EVALUATE, WEIGHTS, command, results_in, same_files
from tests.helpers import convnet, images, same_weights

SOURCE = f"--net lenet5 --data small.npz --weights {WEIGHTS} --scorer bundled"


def lenet():
    return open_inputs(Common("lenet5", WEIGHTS, "small.npz", device="cpu"))


def test_the_api_and_the_command_give_the_same_networks(home, tmp_path):
    assert command(f"{EVALUATE} {SOURCE} --max-macs 0.5 --seed 3 --out {tmp_path}/command") == 0
    inputs, options = lenet(), {"calibration": 96, "seed": 3}
    options["validation"] = inputs.test
    small = gnnprune.prune(inputs.model, inputs.train, max_macs=0.5, **options)
    small = gnnprune.retrain(small, inputs.train.for_training(64), seed=3)
    small.save(tmp_path / "api/pruned")
    gnnprune.quantize(small, inputs.train, **options).save(tmp_path / "api/quantized")
    assert same_files(tmp_path / "api", tmp_path / "command/macs-0.5")


def test_the_energy_that_retraining_leaves_is_reported_alike(home, tmp_path):
    options = "--max-energy 0.5 --hardware asic --precisions none"
    assert command(f"{EVALUATE} {SOURCE} {options} --out {tmp_path}") == 0
    results = results_in(tmp_path)
    [run], original = results["runs"], results["original"]["energy_pj"]
    assert run["achieved"] == pytest.approx(run["stages"]["retrained"]["energy_pj"] / original)

    inputs = lenet()
    small = gnnprune.prune(
        inputs.model, inputs.train, max_energy=0.5, hardware="asic", calibration=96
    )
    trained = gnnprune.retrain(small, inputs.train.for_training(64))
    assert small.achieved != trained.achieved == pytest.approx(run["achieved"], rel=0.02)


def test_several_budgets_share_one_set_of_scores():
    model, calls = convnet(), []

    def scorer(analysis, price):
        calls.append(analysis)
        return BASELINE_SCORERS["residual"](analysis, price)

    results = gnnprune.prune(model, images(), max_macs=[0.7, 0.4], scorer=scorer)
    assert len(calls) == 1
    for result, kept in zip(results, (0.7, 0.4), strict=True):
        alone = gnnprune.prune(model, images(), max_macs=kept, scorer="residual")
        assert same_weights(result.model, alone.model)
    with pytest.raises(UnreachableBudget):
        gnnprune.prune(model, images(), max_macs=[0.7, 0.001], scorer=scorer)
    assert len(calls) == 1


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize(
    ("stream", "progress", "shown"),
    [
        (io.StringIO, None, False),
        (io.StringIO, True, True),
        (Terminal, None, True),
        (Notebook, None, True),
        (Terminal, False, False),
    ],
)
def test_bars_show_where_someone_watches_unless_told(stream, progress, shown, monkeypatch):
    monkeypatch.setattr("mlbase.progress._USUAL_DELAY", 0)
    monkeypatch.setattr(sys, "stderr", stream())
    gnnprune.prune(convnet(), images(), ratio=0.5, progress=progress)
    text = sys.stderr.getvalue()
    assert ("refitting" in text and " left" in text) if shown else text == ""


def test_the_flags_name_every_kind_of_budget_and_task():
    assert [name.removeprefix("max_") for name in BUDGETS] == [
        name for name, kind in KINDS.items() if kind.keyword
    ]
    assert sorted(TASK_NAMES) == sorted(TASKS)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_mac": 0.5}, "Did you mean max_macs"),
        ({"max_macs": []}, "exactly one"),
        ({"ratio": 0.5, "precisions": (8,)}, "precisions= goes with max_energy="),
        ({"ratio": 0.5, "task": "regression"}, "The task is one of"),
        ({"ratio": 0.5, "task": "tokens"}, r"the output has shape \(2, 4\)"),
    ],
)
def test_a_mistake_is_named(options, cause):
    with pytest.raises(gnnprune.InputError, match=cause):
        gnnprune.prune(convnet(), images(), **options)


def test_later_stages_keep_the_task_that_was_stated_or_shown():
    unlabelled = [x for x, _ in images()]
    shown = gnnprune.prune(convnet(), images(), ratio=0.5, scorer="l2")
    assert gnnprune.retrain(shown, unlabelled).task.name == "classification"
    unknown = gnnprune.prune(convnet(), unlabelled, ratio=0.5, scorer="l2")
    assert "Task: outputs" in repr(unknown)
    assert gnnprune.retrain(unknown, images()).task.name == "classification"
    stated = gnnprune.prune(convnet(), images(), ratio=0.5, scorer="l2", task="outputs")
    assert gnnprune.quantize(stated, images(), precisions=(8,)).task.name == "outputs"


def test_scores_follow_the_task():
    """One unit adds a large amount to every output, which class probabilities ignore."""
    model = nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 3, bias=False))
    model[1].weight.data = torch.tensor([[9.0, 1.0], [9.0, -1.0], [9.0, 0.0]])
    for task, unit in (("outputs", 0), ("classification", 1)):
        small = gnnprune.prune(model, [torch.randn(64, 4)], ratio=0.5, scorer="fisher", task=task)
        assert small.cut.layers[0].kept == (unit,)


def test_the_commands_take_another_task(home, tmp_path, capsys):
    options = f"--task embedding --prune 0.5 --qat-epochs 1 --out {tmp_path}"
    assert command(f"{EVALUATE} {SOURCE} {options}") == 0
    record = Record.read(tmp_path)
    assert (record.task, record.measure) == ("embedding", "centred cosine")
    assert record.original.accuracy == pytest.approx(100)
    assert 80 < record.runs[0].stages["quantized"].accuracy < 100
    assert "nearest-neighbour agreement" in capsys.readouterr().out
    assert "Centred cosine against each cost" in Path(tmp_path, "report.html").read_text()


def test_a_network_without_class_scores_is_told_of_the_flag(home, tmp_path, capsys):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "def Net(): return nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 3, 3))"
    )
    options = f"--net {tmp_path}/net.py:Net --data small.npz --out {tmp_path}/out"
    assert command(f"inspect {options}") == 2
    assert "--task outputs" in capsys.readouterr().err
    assert command(f"inspect {options} --task tokens") == 0
