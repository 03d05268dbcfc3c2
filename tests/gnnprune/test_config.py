import pytest
import yaml

from gnnprune.commands import evaluate
from tests.gnnprune.commands import EVALUATE, command, same_files


def test_a_runs_settings_replay_to_the_same_networks(home, tmp_path, no_exports):
    saved = yaml.safe_load((home / "swept/settings.yaml").read_text())
    assert (saved["seed"], saved["prune"]) == (0, [0.3, 0.999, 0.5])
    assert {"python", "torch", "gnnprune"} <= saved["versions"].keys()
    assert command(f"evaluate --config swept/settings.yaml --prune 0.5 --out {tmp_path}/cut") == 0
    assert same_files(tmp_path / "cut", home / "swept")
    assert command(f"train --config runs/trained/settings.yaml --out {tmp_path}/scorer") == 0
    assert same_files(tmp_path / "scorer", home / "runs/trained", "*.safetensors")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_people_write_it(encoding, tmp_path, monkeypatch):
    text = "# mine\nNet: LeNet5\nmax-macs: [0.5, .25]\nretrain_lr: 1e-3\nPrecisions: 8;4;2\n"
    text += "keep: 0.10\nlayer_activations: Yes\nno_reconstruction: false\nweights:\n"
    (tmp_path / "mine.yml").write_text(text, encoding, newline="\r\n")
    seen = {}
    monkeypatch.setattr(evaluate, "run", lambda given, *_: seen.update(given))
    assert command(f"evaluate --config {tmp_path}/mine.yml --seed 3") == 0
    assert seen == {
        **{"net": "LeNet5", "max_macs": [0.5, 0.25], "retrain_lr": 0.001, "precisions": (8, 4, 2)},
        **{"keep": ["0.10"], "layer_activations": True, "no_reconstruction": False, "seed": 3},
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("retrain_epoch: 2", "Did you mean --retrain-epochs?"),
        ("prune: 0,5", "--prune must be a number, not '0,5'"),
        ("prune: 5", "--prune must be a fraction"),
        ("command: train", "is for the command train"),
        ("format: 99", "Upgrade gnnprune"),
        ("seed: 1\nseed: 2", "line 2: the key is repeated"),
        ("seed: {a: 1}", "seed takes a value"),
        ("seed: [1, 2]", "--seed takes one value"),
        ("portable: maybe", "--portable must be True or False"),
        ("max-macs: 0.5\nMax_MACs: 0.5", "in two spellings"),
        ("out: there", "--out belongs on the command line"),
        ("- 1", "must map options"),
        ("net: mine.py:Net", "Add --net mine.py:Net"),
        ("allow_pickle: true", "Add --allow-pickle"),
        pytest.param("#" * (2**20 + 1), "larger than 1 MB", id="huge"),
    ],
)
def test_a_mistake_in_a_config_is_named(text, cause, home, tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text(text)
    assert command(f"evaluate --config {tmp_path}/mine.yaml") == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "optimizer"),
    [("", "soap"), ("--retrain-lr 0.003", "sgd"), ("--retrain-decay steps", "sgd")],
)
def test_the_released_options_of_retraining_still_mean_sgd(
    options, optimizer, home, tmp_path, monkeypatch
):
    schedules = []

    def stop(pruned, data, calibration, schedule, **_):
        schedules.append(schedule)
        raise KeyboardInterrupt

    monkeypatch.setattr("gnnprune.pipeline.driver.retrain_cut", stop)
    options += f" --scorer l2 --calibration 8 --test-samples 8 --out {tmp_path}"
    assert command(f"{EVALUATE} --prune 0.5 --retrain-time 7 {options}") == 130
    assert command(f"evaluate --resume {tmp_path}") == 130
    assert [(x.optimizer, x.seconds) for x in schedules] == 2 * [(optimizer, 7)]
