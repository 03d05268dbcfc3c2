import csv
import json

import numpy as np
import onnx
import pytest
import torch
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

import gnnprune
from gnn.scorer import GNNScorer
from gnnprune.bundled import SCORER
from gnnprune.commands import evaluate, train
from gnnprune.zoo.resnet import CifarResNet
from mlbase.io.files import FORMAT
from tests.gnnprune.commands import EVALUATE, TRAIN, command, results_in


def curves_in(folder):
    events = EventMultiplexer().AddRunsFromDirectory(str(folder / "tensorboard")).Reload()
    return {
        name: [point.step for point in events.Scalars(name, tag)]
        for name, content in events.Runs().items()
        for tag in content["scalars"]
    }


def test_results_hold_every_stage_and_name_their_sources(home):
    results = json.loads((home / "swept/results.json").read_text())
    original, (_, refused, half) = results["original"], results["runs"]
    assert (results["format"], results["network"]) == (FORMAT, "LeNet5")
    for run in (run for run in results["runs"] if run["folder"]):
        assert (run["prior"] or str(home / "runs/trained/scorer.safetensors")) in results["scorer"]
    assert refused["stages"] == {}
    assert "cannot be met" in refused["error"]
    assert (half["budget"], half["folder"]) == ({"kind": "prune", "value": 0.5}, "prune-0.5")
    pruned, retrained, quantized = (half["stages"][n] for n in ("pruned", "retrained", "quantized"))
    assert original["accuracy"] > 50
    assert original["channels"] == 226 and 109 <= pruned["channels"] <= 113
    assert original["energy_pj"] > retrained["energy_pj"] > quantized["energy_pj"]
    assert quantized["cpu_ms"] > 0
    assert quantized["gpu_ms"] is None
    assert not (home / "runs/trained/results.json").exists()


@pytest.mark.parametrize(("kind", "stage"), [("pruned", "retrained"), ("quantized", "quantized")])
def test_saved_files_alone_reproduce_the_reported_accuracy(home, kind, stage):
    folder = home / "swept/prune-0.5" / kind
    recipe = json.loads((folder / "recipe.json").read_text())
    metadata = {p.key: json.loads(p.value) for p in onnx.load(folder / "model.onnx").metadata_props}
    assert metadata.pop("fixed_axes")["input"]["1"] == 1
    assert metadata == {name: recipe[name] for name in ("classes", "preprocessing")}

    data, [mean], [std] = np.load("small.npz"), *map(recipe["preprocessing"].get, ("mean", "std"))
    x = (torch.from_numpy(data["x_test"]).reshape(-1, 1, 28, 28) / 255 - mean) / std
    accuracy = 100 * (gnnprune.load(folder)(x).argmax(1).numpy() == data["y_test"]).mean()
    reported = json.loads((home / "swept/results.json").read_text())["runs"][2]["stages"][stage]
    assert accuracy == pytest.approx(reported["accuracy"])


def test_tensorboard_and_the_csv_have_every_curve(home):
    lines = ("loss data term", "loss sparsity term", "training loss")
    learning = {f"Learning curve_{line}": [0, 1, 2] for line in lines}
    learning |= {f"Distance after a cut_{x}": [0, 1, 2] for x in ("trained", "closed form")}
    assert learning.items() <= curves_in(home / "runs/trained").items()
    expected = {
        f"Network {chart}_{line}": [30, 50]
        for chart in ("accuracy", "number of parameters", "CPU time", "energy")
        for line in ("original", "pruned", "quantized")
    }
    assert curves_in(home / "swept") == expected
    with (home / "swept/curves.csv").open() as file:
        assert {f"{r['chart']}_{r['line']}" for r in csv.DictReader(file)} == expected.keys()


def test_resumed_training_ends_with_the_same_scorer(home, monkeypatch):
    def interrupt(text):
        if text.startswith("epoch 2/3"):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(train, "say", interrupt)
        assert command(f"{TRAIN} --out broken") == 130
    assert command("train --resume --out broken --lr 0.5") == 2
    assert command("train --resume --out broken") == 0
    files = [home / run / "scorer.safetensors" for run in ("broken", "runs/trained")]
    assert files[0].read_bytes() == files[1].read_bytes()


def test_a_resumed_sweep_skips_what_is_finished(home, monkeypatch, capsys, no_exports):
    def interrupt(text):
        if text.startswith("macs-0.5"):
            raise KeyboardInterrupt

    options = "--max-macs 0.7 0.5 --scorer l2 --retrain-epochs 0 --precisions none --out partial"
    with monkeypatch.context() as patch:
        patch.setattr(evaluate, "say", interrupt)
        assert command(f"{EVALUATE} {options}") == 130
    assert command("evaluate --resume partial") == 0
    assert "macs-0.7 pruned:" not in capsys.readouterr().out
    runs = json.loads((home / "partial/results.json").read_text())["runs"]
    assert [list(run["stages"]) for run in runs] == [["pruned"], ["pruned"]]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("train --net resnt20", "Did you mean resnet20?"),
        ("train --data cifar-10", "Did you mean cifar10?"),
        ("train --net lenet5 resnet20 --weights a.pt", "1 values for 2 network"),
        ("train --init fisher", "--init takes bundled or a scorer file"),
        ("trian", "Did you mean train?"),
        ("train --epocs 3", "Did you mean --epochs?"),
        ("evaluate --scorer fischer", "Did you mean fisher?"),
        ("train --image-size 5000", "from 1 to 4096"),
        ("train --net WRN_4000_2", "too large"),
        ("train --opt rmsprop", "--opt must be adam or sgd"),
        ("train --out runs/trained", "already holds"),
        ("train --net missing.py:Net", "does not exist"),
        ("evaluate --prune 50", "--prune must be a fraction"),
        ("evaluate --prune 0.5 --max-macs 0.5", "only one of"),
        ("evaluate --compression 0.1", "the smallest is 0.125. Try --precisions 8,4,3"),
        ("evaluate --net ResNet20", "There are no weights for ResNet20"),
        ("evaluate --net ResNet20 --weights runs/trained/original.safetensors", "does not fit"),
        ("quantize --min-compression 0.2", "both --min-compression and --max-compression"),
        ("quantize --num-exp 3", "needs a --sigma"),
        ("quantize --ip-budget bops", "needs a --compression"),
        ("allocate missing.csv", "does not exist"),
        ("evaluate --run swept", "not by train"),
        ("evaluate --max-macs 0.0001", "the least is"),
    ],
)
def test_a_mistake_exits_with_status_2_and_writes_nothing(home, options, cause, capsys):
    assert command(options) == 2
    assert cause in capsys.readouterr().err
    assert [path.name for path in (home / "runs").iterdir()] == ["trained"]


def test_a_scorer_is_trained_on_several_networks_from_the_bundled_one(home, tmp_path, capsys):
    torch.save(CifarResNet(3, 10, 1).state_dict(), tmp_path / "resnet.pt")
    weights = f"runs/trained/original.safetensors {tmp_path}/resnet.pt"
    options = "--data small.npz --epochs 1 --steps 1 --calibration 16 --init bundled --lr 1e-5"
    assert command(f"train --net lenet5 resnet20 --weights {weights} {options} --out both") == 0
    assert "on 602 prunable channels" in capsys.readouterr().out
    trained, start = (
        GNNScorer.load(f).network.head.weight for f in ("both/scorer.safetensors", SCORER)
    )
    assert 0 < (trained - start).abs().max() < 1e-4


def read_tsv(path):
    with path.open() as file:
        return list(csv.DictReader(file, delimiter="\t"))


def test_a_pruned_model_is_swept_and_its_csv_files_give_the_same_policies(home, capsys, no_exports):
    sweep = "--min-compression 0.06 --max-compression 0.16 --compression-step 0.05"
    source = "--model swept/prune-0.5/pruned --data small.npz --calibration 96 --device cpu"
    assert command(f"quantize {source} --precisions 8;4;2 {sweep} --out bits") == 0
    assert "0.06 cannot be met: the smallest is 0.0625" in capsys.readouterr().out
    rows = read_tsv(home / "bits/results.tsv")
    assert [row["target"] for row in rows] == ["0.11", "0.16"]
    for row in rows:
        assert float(row["achieved compression"]) <= float(row["target"])
        assert float(row["measured accuracy"]) > 50
        assert list(gnnprune.load(row["saved path"]).plan.weight_bits.values()) == json.loads(
            row["policy"]
        )

    assert command(f"allocate bits {sweep} --out solved") == 0
    shared = (
        "achieved compression",
        "expected accuracy",
        "expected loss",
        "policy",
        "configuration",
    )
    solved = read_tsv(home / "solved/results.tsv")
    assert [[r[c] for c in shared] for r in solved] == [[r[c] for c in shared] for r in rows]


def test_evaluate_takes_overrides_and_trains_with_quantization(home, tmp_path, capsys, no_exports):
    (tmp_path / "bits.yaml").write_text("conv9: {bits_weights: 2}")
    options = (
        f"--overrides {tmp_path}/bits.yaml --bit-sparsity 1 --ip-method acc --retrain-epochs 0"
    )
    assert command(f"{EVALUATE} --prune 0.5 {options} --out overridden") != 0
    assert "The override 'conv9' matches no layer" in capsys.readouterr().err
    (tmp_path / "bits.yaml").write_text("conv1: {bits_weights: 5}")
    assert command(f"{EVALUATE} --prune 0.5 {options} --out overridden") == 0
    assert gnnprune.load("overridden/prune-0.5/quantized").plan.weight_bits["conv1.weight"] == 5
    assert (home / "overridden/prune-0.5/sensitivity-4bit.csv").exists()


def test_the_summary_names_the_scorer_that_chose_the_channels(home, tmp_path, capsys, no_exports):
    options = "--run runs/trained --prune 0.5 --retrain-epochs 0 --precisions none"
    # However few the samples, the run's scorer never gives way unasked.
    assert command(f"evaluate {options} --calibration 8 --out {tmp_path}/own") == 0
    assert results_in(tmp_path / "own")["scorer"].endswith("runs/trained/scorer.safetensors")
    assert command(f"evaluate {options} --scorer residual --out {tmp_path}/other") == 0
    assert results_in(tmp_path / "other")["scorer"] == "residual"
    assert "Scorer:  residual\n" in capsys.readouterr().out
