"""Kills, full disks and damaged files lose nothing, and several ranks act as one."""

import errno
import os
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

import gnnprune
from gnnprune.commands import quantize
from gnnprune.opening.inputs import open_inputs
from gnnprune.reports.record import Record
from gnnprune.settings.common import Common
from mlbase import loop
from mlbase.devices import has_fast_bfloat16
from mlbase.errors import InputError
from mlbase.io.files import read_tensors
from mlbase.tasks.kinds.classification import Classification
from tests.gnnprune.commands import EVALUATE, ROOT, TRAIN, WEIGHTS, command, results_in, same_files
from tests.gnnprune.processes import run_ranks
from tests.helpers import relative_error


def kill_at(name, count, arguments):
    codes, printed = run_ranks(arguments, kill_at=(name, count))
    assert codes == [-signal.SIGKILL], printed


def test_killed_training_resumes_to_the_same_weights(home, tmp_path):
    kill_at("original.safetensors", 5, f"{TRAIN} --out {tmp_path}")
    kill_at("scorer.safetensors", 2, f"train --resume {tmp_path}")
    assert command(f"train --resume {tmp_path}") == 0
    assert same_files(tmp_path, home / "runs/trained", "*.safetensors")
    assert not list(tmp_path.rglob(".partial-*"))


def test_a_sweep_killed_while_retraining_resumes_to_the_same_weights(
    home, tmp_path, capsys, no_exports
):
    options = f"{EVALUATE} --prune 0.3 0.5 --scorer l2 --retrain-epochs 2 --precisions none"
    kill_at("prune-0.5.safetensors", 2, f"{options} --out {tmp_path}/killed")
    assert command(f"evaluate --resume {tmp_path}/killed --retrain-epochs 3") == 2
    assert "--retrain-epochs is 2 there and 3 here" in capsys.readouterr().err
    assert command(f"evaluate --resume {tmp_path}/killed") == 0
    assert "prune-0.3 pruned:" not in capsys.readouterr().out

    assert command(f"{options} --out {tmp_path}/unbroken") == 0
    assert same_files(tmp_path / "unbroken", tmp_path / "killed")


def test_a_disk_that_fills_at_any_point_loses_nothing(home, tmp_path, monkeypatch, capsys):
    def full(_):
        if next(allowed, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    # Each attempt gets further: first it stops before the run's own file, and last in training.
    for writes in (0, 1, 8, 42):
        allowed = iter(range(writes))
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", full)
            assert command(f"{TRAIN} --out {tmp_path} --resume") == 2
        assert "left on device. Free some space, and add --resume" in capsys.readouterr().err
    assert command(f"{TRAIN} --out {tmp_path} --resume") == 0
    assert same_files(tmp_path, home / "runs/trained", "*.safetensors")


def test_a_nan_loss_leaves_the_last_good_checkpoint(home, tmp_path, monkeypatch, capsys):
    real = loop.Schedule.rate
    monkeypatch.setattr(
        loop.Schedule, "rate", lambda s, e, p, _steps: real(s, e, p) * (1e20 if e > 2 else 1)
    )
    assert command(f"{TRAIN} --out {tmp_path}") == 2
    assert "in epoch 4 of training the original" in capsys.readouterr().err
    tensors, details = read_tensors(tmp_path / "checkpoints/original.safetensors", "checkpoint")
    assert len(details["history"]) == 3
    assert all(tensor.isfinite().all() for tensor in tensors.values())


def test_two_runs_never_share_a_folder(home, tmp_path, capsys):
    with FileLock(tmp_path / ".lock"):
        assert command(f"{TRAIN} --out {tmp_path}") == 2
    assert "in use by a run that is still going" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("model.safetensors", lambda b: b[:-9], "damaged"),
        ("model.safetensors", lambda b: b[:-9] + bytes([b[-9] ^ 1]) + b[-8:], "checksum"),
        ("recipe.json", lambda b: b[:50], "damaged"),
        ("recipe.json", lambda b: b.replace(b'"shapes"', b'"shape"'), "lacks 'shapes'"),
        ("recipe.json", lambda b: b.replace(b'"format": ', b'"format": 9'), "Upgrade"),
    ],
)
def test_a_damaged_or_newer_model_gets_a_clear_message(name, damage, cause, home, tmp_path):
    folder = shutil.copytree(home / "swept/prune-0.5/quantized", tmp_path / "copy")
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(InputError, match=cause):
        gnnprune.load(folder)


def test_a_graph_beyond_the_limit_is_refused_before_it_is_captured():
    class Endless(torch.nn.Linear):
        def forward(self, x):
            for _ in range(50_001):
                x = x.neg()
            return super().forward(x)

    with pytest.raises(InputError, match="the most that we capture is 50,000"):
        gnnprune.prune(Endless(2, 2), [torch.ones(2, 2)], ratio=0.5)


def two_ranks(arguments):
    codes, printed = run_ranks(arguments, 2)
    assert codes == [0, 0] and "warn" not in printed.lower(), printed
    return printed


PLAIN_NETWORK = """
from torch import nn
def Net():
    layers = [nn.Conv2d(1, 8, 3), nn.Tanh(), nn.Conv2d(8, 12, 3), nn.Tanh(), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(12 * 9, 10))
"""


def test_two_ranks_train_and_evaluate_as_one(home, tmp_path, no_exports):
    # With no batch norm, no shifts (the images are too small) and batches that halve evenly, the
    # ranks' mean gradient is that of one process. An odd test split makes their shares differ.
    with np.load("small.npz") as small:
        rows = {"train": slice(256), "test": slice(101)}
        arrays = {f"x_{n}": small[f"x_{n}"][r, ::4, ::4] for n, r in rows.items()}
        arrays |= {f"y_{n}": small[f"y_{n}"][r] for n, r in rows.items()}
    np.savez(tmp_path / "tiny.npz", **arrays, classes=np.arange(10))
    (tmp_path / "net.py").write_text(PLAIN_NETWORK)
    net = f"{tmp_path}/net.py:Net"

    def difference(run, file):
        alone, together = (load_file(tmp_path / f"{run}-{ranks}" / file) for ranks in (1, 2))
        return max(relative_error(together[key], alone[key]) for key in alone)

    options = TRAIN.replace("small.npz", f"{tmp_path}/tiny.npz").replace("lenet5", net)
    assert command(f"{options} --out {tmp_path}/train-1") == 0
    assert two_ranks(f"{options} --out {tmp_path}/train-2").count("epoch 3/3") == 1
    # The original trains in bfloat16 where that is fast, and half a batch then rounds otherwise.
    rounding = 5e-3 if has_fast_bfloat16(torch.device("cpu")) else 1e-3
    assert difference("train", "original.safetensors") < rounding

    options = f"{EVALUATE} --net {net} --from-run {tmp_path}/train-2 --prune 0.5 --retrain-lr 0.5"
    assert command(f"{options} --precisions none --out {tmp_path}/cut-1") == 0
    printed = two_ranks(f"{options} --qat-epochs 1 --out {tmp_path}/cut-2")
    assert printed.count("Machine:") == 1
    assert difference("cut", "prune-0.5/pruned/model.safetensors") < 1e-3

    inputs = open_inputs(Common(net=net, data=f"{tmp_path}/tiny.npz"))
    stages = results_in(tmp_path / "cut-2")["runs"][0]["stages"]
    for folder, stage in (("pruned", "retrained"), ("quantized", "quantized")):
        model = gnnprune.load(tmp_path / "cut-2/prune-0.5" / folder, inputs.model)
        quality = Classification().measure(model, inputs.test)
        assert quality.value == pytest.approx(stages[stage]["accuracy"])
        assert quality.loss == pytest.approx(stages[stage]["loss"], rel=1e-3)


def test_two_ranks_search_as_one_under_torchrun(home, tmp_path):
    launcher = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
    search = f"{EVALUATE} --from-run runs/trained --scorer bundled --max-drop 10 --minimize size"
    options = [*search.split()[1:], "--time-limit", "25", "--out", tmp_path]
    done = subprocess.run(
        [sys.executable, *launcher.split(), ROOT / "evaluate.py", *options],
        env={
            **os.environ,
            "PYTHONPATH": str(ROOT),
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
        },
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "warn" not in done.stderr.lower(), done.stderr
    assert "plain 8 bits: " in done.stdout
    [run] = Record.read(tmp_path).runs
    # So wide a budget may aim at a size that no cut reaches.
    assert [x.error for x in run.search.tried if x.error and "cannot be met" not in x.error] == []
    [file] = tmp_path.glob("drop-10.0/*/model.onnx")
    assert file.stat().st_size == run.search.best.cost < run.search.tried[0].cost


def test_an_interrupted_compression_sweep_skips_its_finished_results(
    home, tmp_path, monkeypatch, capsys, no_exports
):
    def interrupt(text):
        if text.startswith("compression-0.14"):
            raise KeyboardInterrupt

    source = f"--net lenet5 --weights {WEIGHTS} --data small.npz --calibration 64 --device cpu"
    with monkeypatch.context() as patch:
        patch.setattr(quantize, "say", interrupt)
        sweep = "--min-compression 0.14 --max-compression 0.15"
        assert command(f"quantize {source} {sweep} --out {tmp_path}") == 130
    assert command(f"quantize --resume {tmp_path}") == 0
    assert re.findall(r"compression-(\S+)-0:", capsys.readouterr().out) == ["0.15"]
    assert len((tmp_path / "results.tsv").read_text().splitlines()) == 3
