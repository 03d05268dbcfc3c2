"""A run resumes only on the files that it began with."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from gnnprune.commands import evaluate, quantize, train
from gnnprune.runs.folders import hold_run
from gnnprune.zoo.lenet import LeNet5
from tests import hub_folders
from tests.gnnprune.commands import ROOT, WEIGHTS, command, results_in

SOURCE = "--net lenet5 --data small.npz --weights net.pt"
NETWORK = "from own_layers import build\nNet = build\n"
LAYERS = "from gnnprune.zoo.lenet import LeNet5\nbuild = lambda: LeNet5(10, 1, (28, 28))\n"


@pytest.fixture
def inputs(home, tmp_path, monkeypatch):
    """A working directory with inputs of every kind. A run stops as soon as it has its folder."""

    @contextmanager
    def stopping(*arguments):
        with hold_run(*arguments):
            raise KeyboardInterrupt
        yield

    for module in (train, evaluate, quantize):
        monkeypatch.setattr(module, "hold_run", stopping)
    monkeypatch.chdir(tmp_path)
    shutil.copy(home / "small.npz", tmp_path)
    shutil.copytree(home / "runs/trained", "trained")
    shutil.copytree(home / "swept/prune-0.5/pruned", "saved")
    torch.save(load_file(home / WEIGHTS), "net.pt")
    hub_folders.save("classifier", tmp_path / "bert")
    texts = {"net.py": NETWORK, "own_layers.py": LAYERS, "chip.yaml": "model: asic\n"}
    texts |= {f"texts/{name}.tsv": hub_folders.reviews(20) for name in ("train", "dev")}
    for name, text in texts.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    for index in range(20):
        (folder := Path("images", "ab"[index % 2])).mkdir(parents=True, exist_ok=True)
        Image.new("L", (28, 28), index).save(folder / f"{index}.bmp")


def change(path):
    if path.suffix == ".pt":
        torch.save({name: 2 * x for name, x in torch.load(path).items()}, path)
    elif path.suffix == ".npz":
        arrays = dict(np.load(path))
        np.savez(path, **arrays | {"y_test": arrays["y_test"][::-1]})
    elif path.suffix == ".bmp":
        Image.new("L", (28, 28), 255).save(path)
    elif path == Path("bert/model.safetensors"):
        hub_folders.save("classifier", Path("other"), initializer_range=0.1)
        shutil.copy("other/model.safetensors", path)
    elif path.suffix == ".safetensors":
        shutil.copy(ROOT / "tests/formats/released-scorer.safetensors", path)
    else:
        path.write_text(path.read_text() + "\n")


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        (f"train {SOURCE}", "net.pt"),
        (f"quantize {SOURCE}", "small.npz"),
        (f"evaluate {SOURCE} --max-drop 2 --hardware chip.yaml", "net.pt chip.yaml"),
        ("evaluate --run trained", "trained/scorer.safetensors"),
        ("evaluate --net lenet5 --weights net.pt --data images", "images/a/0.bmp"),
        ("evaluate --net net.py:Net --weights net.pt --data small.npz", "own_layers.py"),
        ("quantize --model saved --data small.npz", "saved/recipe.json"),
        ("train --net hf:bert --data texts", "texts/dev.tsv bert/model.safetensors"),
    ],
)
def test_a_changed_input_is_named(arguments, names, inputs, capsys):
    arguments += " --calibration 4 --device cpu --out run"
    assert command(arguments) == 130
    for path in map(Path, names.split()):
        original = path.read_bytes()
        change(path)
        assert command(f"{arguments} --resume") == 2
        named = path.parent if path.suffix == ".bmp" else path
        assert f"{named.resolve()} has changed" in capsys.readouterr().err
        path.write_bytes(original)

    for stray in ("texts/notes.txt", "images/notes.txt", "bert/README.md"):
        Path(stray).write_text("not an input")
    assert command(f"{arguments} --resume") == 130


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_run_of_an_earlier_release_resumes(version, home, tmp_path, monkeypatch, no_exports):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/formats" / version, tmp_path / version))
    shutil.copy(home / "small.npz", "small.npz")
    save_file(LeNet5(10, 1, (16, 16)).state_dict(), "train/original.safetensors")
    shutil.copy("exports/model.onnx", "evaluate/prune-0.7/pruned")
    for name, unfinished in (("gnnprune-run", {"finished": None}), ("results", {"runs": []})):
        path = Path(f"evaluate/{name}.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | unfinished, indent=1))
    Path("evaluate/checkpoints/prune-0.7.safetensors").unlink()
    assert command("evaluate --resume evaluate") == 0
    assert [run["folder"] for run in results_in("evaluate")["runs"]] == ["prune-0.7"]
