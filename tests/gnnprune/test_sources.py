from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from gnnprune.bundled import CIFAR10_WEIGHTS
from gnnprune.data.images import Preprocessing
from gnnprune.data.sources import open_dataset
from gnnprune.opening.inputs import open_inputs
from gnnprune.settings.common import Common
from gnnprune.zoo.catalog import NetworkSpec, find_architecture
from gnnprune.zoo.weights import load_weights
from gnnprune.zoo.wrn import WideResNet
from mlbase.errors import InputError
from mlbase.tasks.kinds.classification import Classification
from tests.helpers import convnet, same_weights


def test_a_folder_and_an_npz_give_the_same_batches(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), dtype=np.uint8)
    labels = np.arange(6) // 2
    np.savez(tmp_path / "set.npz", x_train=pixels, y_train=labels, x_test=pixels, y_test=labels)
    for split in ("train", "test"):
        for index, (image, label) in enumerate(zip(pixels, labels, strict=True)):
            (tmp_path / split / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(tmp_path / split / str(label) / f"{index}.png")
    for source in (tmp_path, tmp_path / "set.npz"):
        [batch] = open_dataset(str(source), Path()).batches(Preprocessing((0.5,) * 3, (2,) * 3))[1]
        expected = (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - 0.5) / 2
        torch.testing.assert_close(batch.args[0], expected)
        assert batch.target.tolist() == labels.tolist()


def test_a_validation_split_is_read_only_when_it_is_asked_for(tmp_path):
    pixels, labels = np.zeros((4, 8, 8), np.uint8), np.arange(4) // 2
    arrays = {f"{k}_{n}": v for n in ("train", "test") for k, v in (("x", pixels), ("y", labels))}
    np.savez(tmp_path / "set.npz", **arrays, x_val=pixels, y_val=labels + 1)
    for split, classes in (("train", "ab"), ("test", "ab"), ("val", "bc")):
        for name in classes:
            (tmp_path / split / name).mkdir(parents=True)
            Image.fromarray(pixels[0]).save(tmp_path / split / name / "0.png")
    for source in (tmp_path, tmp_path / "set.npz"):
        dataset = open_dataset(str(source), Path())
        assert len(dataset.classes) == 2
        with pytest.raises(InputError, match=r"val.* classes"):
            dataset.validation()


def test_the_demo_is_balanced_and_its_weights_are_trained():
    inputs = open_inputs(Common(net="wrn_40_2", data="demo"))
    assert inputs.train.labels.bincount().tolist() == [600] * 10
    assert inputs.test.labels.bincount().tolist() == [200] * 10
    assert Classification().measure(inputs.model, inputs.train.sample(32, 0)).value > 85


def test_cifar10_comes_with_weights_for_the_default_network_alone(monkeypatch):
    pixels = np.zeros((2, 32, 32, 3), np.uint8)
    stored = SimpleNamespace(data=pixels, targets=[0, 1], classes=list("abcdefghij"))
    monkeypatch.setattr("torchvision.datasets.CIFAR10", lambda *_, **__: stored)
    inputs, expected = open_inputs(Common(net="WRN_40_2", data="cifar10")), WideResNet(40, 2)
    load_weights(expected, CIFAR10_WEIGHTS)
    assert same_weights(inputs.model, expected)
    assert "CIFAR-10" in inputs.weights
    assert open_inputs(Common(net="WRN_16_2", data="cifar10")).weights is None


@pytest.mark.parametrize("name", ["wrn_16_2", "LENET5", "resnet32", "ResNet18", "timm:test_resnet"])
def test_networks_are_built_by_name_in_any_case(name):
    model = find_architecture(name).build(NetworkSpec(name, 7, (3, 32, 32))).eval()
    assert model(torch.ones(2, 3, 32, 32)).shape == (2, 7)


def test_a_users_class_is_built_from_its_file(tmp_path):
    code = "from torch import nn\nclass Net(nn.Identity): pass"
    (tmp_path / "mine.py").write_text(code)
    name = f"{tmp_path}/mine.py:Net"
    assert type(find_architecture(name).build(NetworkSpec(name, 2, (1, 1, 1)))).__name__ == "Net"


def test_a_wrapped_data_parallel_checkpoint_loads(tmp_path):
    saved, loaded = convnet(), convnet()
    state = {f"module.{name}": tensor for name, tensor in saved.state_dict().items()}
    torch.save({"state_dict": state, "best": 91.7}, tmp_path / "net.th")
    load_weights(loaded, tmp_path / "net.th")
    assert same_weights(loaded, saved)
    with pytest.raises(InputError, match=r"0\.weight is \(8, 3, 3, 3\) in the file"):
        load_weights(convnet(4), tmp_path / "net.th")
