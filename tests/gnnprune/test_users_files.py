"""Checkpoints and data as people keep them give the same original, through the real commands."""

import argparse
import collections
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from gnnprune.commands import evaluate
from gnnprune.data.images import Preprocessing
from gnnprune.data.sources import open_dataset
from gnnprune.zoo.lenet import LeNet5
from mlbase.tasks.kinds.classification import Classification
from tests.gnnprune.commands import EVALUATE, WEIGHTS, command, results_in


@pytest.fixture
def opened(home, monkeypatch):
    """Runs `evaluate` until it has opened the network and the data, and returns those."""

    class Opened(Exception):
        pass

    real = evaluate.open_inputs

    def stop(settings):
        raise Opened(real(settings))

    def run(weights=WEIGHTS, data="small.npz", options=""):
        with monkeypatch.context() as patch, pytest.raises(Opened) as caught:
            patch.setattr(evaluate, "open_inputs", stop)
            command(f"{EVALUATE} --net lenet5 --weights {weights} --data {data} {options}")
        return caught.value.args[0]

    return run


def accuracy(inputs):
    return Classification().measure(inputs.model, inputs.test).value


def expected(home):
    return pytest.approx(results_in(home / "swept")["original"]["accuracy"])


class AttributeDict(dict):
    """Named as Lightning's."""


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


CHECKPOINTS = {
    "bare": lambda state: state,
    "beside an optimizer": lambda state: {
        "optimizer": {"state": {0: {"momentum_buffer": torch.ones(3)}}},
        "net": state,
    },
    "beside NumPy and a Namespace": lambda state: {
        "best": np.float64(0.9),
        "curve": np.ones(3),
        "args": argparse.Namespace(lr=0.1, folder=Path("logs")),
        "log": collections.defaultdict(list, loss=[1.0]),
        "model": state,
    },
    "under an unusual key": lambda state: {"epoch": 3, "student_weights": state},
    "DataParallel and compile": lambda state: prefixed("module._orig_mod.", state),
    "Lightning": lambda state: {
        "state_dict": {**prefixed("model.", state), "criterion.weight": torch.ones(10)},
        "hyper_parameters": AttributeDict(lr=0.1),
    },
    "in a tuple": lambda state: (state, 12),
}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("form", CHECKPOINTS)
def test_checkpoints_as_people_save_them(form, zipped, opened, home, tmp_path):
    content = CHECKPOINTS[form](load_file(WEIGHTS))
    torch.save(content, tmp_path / "net.ckpt", _use_new_zipfile_serialization=zipped)
    assert accuracy(opened(tmp_path / "net.ckpt")) == expected(home)


def test_half_precision_safetensors_under_any_name(opened, tmp_path):
    state = {name: tensor.bfloat16() for name, tensor in load_file(WEIGHTS).items()}
    save_file(state, tmp_path / "net.bin")
    assert torch.equal(opened(tmp_path / "net.bin").model.fc1.weight, state["fc1.weight"].float())


def test_a_file_saved_on_a_gpu(opened, home, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
        torch.save(load_file(WEIGHTS), tmp_path / "net.pt")
    assert b"cuda:3" in (tmp_path / "net.pt").read_bytes()
    assert accuracy(opened(tmp_path / "net.pt")) == expected(home)


def test_the_classes_and_input_channels_follow_from_the_weights(opened, tmp_path, capsys):
    torch.save(LeNet5(17, 3, (28, 28)).state_dict(), tmp_path / "net.pt")
    inputs = opened(tmp_path / "net.pt")
    assert (inputs.origin.network.classes, inputs.origin.network.input_shape) == (17, (3, 28, 28))
    assert "The preprocessing is probably wrong" in capsys.readouterr().err


class Trap:
    def __reduce__(self):
        return shutil.copyfile, ("small.npz", "code-ran")


def test_a_pickled_model_needs_the_flag_and_no_code_runs_without_it(opened, home, tmp_path, capsys):
    model = LeNet5(10, 1, (28, 28))
    model.load_state_dict(load_file(WEIGHTS))
    torch.save(model, tmp_path / "whole.pt")
    assert command(f"{EVALUATE} --net lenet5 --data small.npz --weights {tmp_path}/whole.pt") == 2
    assert "--allow-pickle loads it, which runs code" in capsys.readouterr().err
    assert accuracy(opened(tmp_path / "whole.pt", options="--allow-pickle")) == expected(home)

    torch.save({"model": model.state_dict(), "extra": Trap()}, tmp_path / "trap.pt")
    assert accuracy(opened(tmp_path / "trap.pt")) == expected(home)
    assert not Path("code-ran").exists()


ARRAYS = {
    "upper-case keys": lambda k, v: (k.upper(), v),
    "channels first": lambda k, v: (k, v.reshape(-1, 1, 28, 28) if k[0] == "x" else v),
    "three equal channels": lambda k, v: (
        k,
        v.reshape(-1, 28, 28, 1).repeat(3, 3) if k[0] == "x" else v,
    ),
    "floats from 0 to 1": lambda k, v: (k, v / 255 if k[0] == "x" else v.astype(float)),
    "floats from 0 to 255": lambda k, v: (k, v.astype(np.float32)),
    "normalised floats": lambda k, v: (k, (v / 255 - 0.286) / 0.353 if k[0] == "x" else v),
    "column labels": lambda k, v: (k, v[:, None] if k[0] == "y" else v.astype(np.int64)),
    "one-hot labels": lambda k, v: (k.replace("test", "val"), np.eye(10)[v] if k[0] == "y" else v),
}


@pytest.mark.parametrize("form", ARRAYS)
def test_arrays_as_people_keep_them(form, opened, home, tmp_path):
    arrays = np.load("small.npz")
    np.savez(
        tmp_path / "set.npz", **dict(ARRAYS[form](k, arrays[k]) for k in arrays if k != "classes")
    )
    assert accuracy(opened(data=tmp_path / "set.npz")) == expected(home)


def write_folder(root, split, name=lambda label: f"class{label}", limit=None):
    arrays = np.load("small.npz")
    pairs = zip(arrays[f"x_{split}"][:limit], arrays[f"y_{split}"], strict=False)
    for index, (pixels, label) in enumerate(pairs):
        (root / name(label)).mkdir(parents=True, exist_ok=True)
        mode = ("L", "RGB", "RGBA", "P", "CMYK")[index % 5]
        image = Image.fromarray(pixels.reshape(28, 28)).convert(mode)
        exif = Image.Exif()
        if index % 2 and mode != "CMYK":
            exif[0x0112], image = 3, image.rotate(180)
        image.save(root / name(label) / f"{index}.{'TIFF' if mode == 'CMYK' else 'PNG'}", exif=exif)


def test_a_folder_of_mixed_formats_with_stray_files_and_its_own_class_order(opened, home, tmp_path):
    names = [f"kind-{9 - label}" for label in range(10)]
    write_folder(tmp_path / "Train", "train", names.__getitem__)
    write_folder(tmp_path / "VALID", "test", names.__getitem__)
    for stray in (
        "Train/notes.txt",
        "Train/kind-0/Thumbs.db",
        "Train/kind-0/._1.png",
        "Train/logs/a.txt",
    ):
        (tmp_path / stray).parent.mkdir(exist_ok=True)
        (tmp_path / stray).write_text("stray")
    (tmp_path / "order.txt").write_text("\r\n".join([*names, ""]), "utf-8-sig")
    inputs = opened(data=tmp_path, options=f"--classes {tmp_path}/order.txt")
    assert accuracy(inputs) == expected(home)

    shutil.rmtree(tmp_path / "VALID/kind-9")
    inputs = opened(data=tmp_path, options=f"--classes {','.join(names)}")
    assert inputs.test.labels.unique().tolist() == list(range(1, 10))


def test_one_folder_is_split_by_seed(opened, tmp_path):
    write_folder(tmp_path, "test")
    first, again, other = (opened(data=tmp_path, options=f"--seed {seed}") for seed in (1, 1, 2))
    assert first.test.rows.tolist() == again.test.rows.tolist() != other.test.rows.tolist()
    assert sorted([*first.train.rows.tolist(), *first.test.rows.tolist()]) == list(range(286))
    assert set(first.test.labels[first.test.rows].bincount().tolist()) <= {4, 5, 6, 7, 8}


def test_mixed_sizes_and_deep_pixels_are_brought_to_one_form(tmp_path):
    for index in range(6):
        pixels = np.full((20 + index, 30), 0x8000, np.uint16)
        Image.fromarray(pixels).save(tmp_path / f"{index}.png")
    dataset = open_dataset(str(tmp_path), Path())
    [batch] = dataset.batches(Preprocessing((0,), (1,), 16, 16))[0]
    assert dataset.mixed_sizes
    torch.testing.assert_close(batch.args[0], torch.full((5, 1, 16, 16), 128 / 255))


def test_unlabelled_images_report_agreement_with_the_original(home, tmp_path, no_exports):
    write_folder(tmp_path / "images", "test", lambda _: "")
    options = f"--data {tmp_path}/images --prune 0.3 --precisions none --out {tmp_path}/out"
    assert command(f"{EVALUATE} --net lenet5 --weights {WEIGHTS} {options}") == 0
    results = results_in(tmp_path / "out")
    assert "agreement with the original" in results["data"]
    assert results["original"]["accuracy"] == 100
    assert results["runs"][0]["stages"]["retrained"]["accuracy"] > 70


def test_a_broken_or_huge_image_is_named_at_the_start(home, tmp_path, capsys):
    write_folder(tmp_path, "test")
    broken = next(tmp_path.glob("class3/*.PNG"))
    broken.write_bytes(broken.read_bytes()[:-60])
    arguments = f"{EVALUATE} --net lenet5 --weights {WEIGHTS} --data {tmp_path}"
    assert command(arguments) == 2
    assert f"{broken} cannot be read as an image" in capsys.readouterr().err
    Image.new("1", (9000, 9000)).save(broken)
    assert command(arguments) == 2
    assert "more than 80,000,000 pixels" in capsys.readouterr().err


def test_images_of_mixed_sizes_are_resized_for_the_network(opened, home, tmp_path):
    write_folder(tmp_path / "train", "test")
    write_folder(tmp_path / "test", "test")
    for path in list(tmp_path.glob("test/*/*.TIFF")):
        Image.open(path).resize((56, 56), Image.Resampling.NEAREST).save(path)
    inputs = opened(data=tmp_path, options="--image-size 28")
    assert abs(accuracy(inputs) - expected(home).expected) < 3

    torch.save(LeNet5(10, 1, (32, 32)).state_dict(), tmp_path / "net.pt")
    assert opened(tmp_path / "net.pt", tmp_path).origin.preprocessing.crop == 32


@pytest.mark.parametrize("images", [60, 600])
def test_calibration_decodes_only_its_own_images(images, opened, tmp_path, monkeypatch):
    write_folder(tmp_path, "train", limit=images)
    inputs, files, real = opened(data=tmp_path, options="--calibration 32"), [], Image.open
    monkeypatch.setattr(Image, "open", lambda path: files.append(path) or real(path))
    assert sum(map(len, inputs.sample())) == len(files) == 32
