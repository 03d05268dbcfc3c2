"""What other libraries and formats define, checked against them."""

import json

import pytest
import timm
import torch
import yaml
from PIL import Image
from torch import nn
from torchvision import models

from gnnprune.cli import main
from gnnprune.parser import COMMANDS
from gnnprune.runs.config import with_config
from gnnprune.zoo.catalog import NetworkSpec, find_architecture
from gnnprune.zoo.weights import load_weights
from mlbase.errors import InputError
from mlbase.io.files import reading
from quant.network.overrides import read_overrides


@pytest.mark.parametrize("mode", ["squash", "border", "center"])
def test_images_are_prepared_as_timm_does(mode, monkeypatch):
    config = timm.get_pretrained_cfg("resnet18")
    config.crop_mode = mode
    monkeypatch.setattr(timm, "get_pretrained_cfg", lambda _: config)
    image = nn.functional.interpolate(255 * torch.rand(1, 3, 6, 9), (200, 340), mode="bilinear")
    image = image[0].byte()
    ours = find_architecture("timm:resnet18").preprocessing
    theirs = timm.data.create_transform(**timm.data.resolve_data_config(config.to_dict()))
    expected = theirs(Image.fromarray(image.permute(1, 2, 0).numpy()))
    assert (ours.normalised(ours.resized(image)) - expected).abs().mean() < 0.01


def test_a_vision_transformer_is_built_for_the_size_of_its_weights():
    architecture = find_architecture("vit_h_14")
    side = architecture.preprocessing.crop
    with torch.device("meta"):
        model = architecture.build(NetworkSpec("vit_h_14", 1000, (3, side, side)))
    assert model.image_size == models.ViT_H_14_Weights.DEFAULT.meta["min_size"][0] == 518


def configured(tmp_path, text):
    (path := tmp_path / "settings.yaml").write_text(text)
    return with_config(path, "evaluate", COMMANDS["evaluate"].options, {})


def test_a_null_in_a_list_is_not_dropped(tmp_path):
    with pytest.raises(InputError, match="classes: YAML reads null in a list"):
        configured(tmp_path, "classes: [cat, null, dog]")
    assert "null" in configured(tmp_path, "classes: [cat, 'null', dog]")["classes"]


def test_json_escapes_give_one_character(tmp_path):
    text = json.dumps({"classes": ["\N{GRINNING FACE}", "cat"]})
    assert "\\ud83d" in text
    assert list(configured(tmp_path, text)["classes"]) == json.loads(text)["classes"]


def test_merges_follow_yaml_and_are_refused_where_their_order_would_decide(tmp_path):
    path = tmp_path / "overrides.yaml"
    path.write_text(
        "a: &a {bits_weights: 4}\nb: &b {bits_weights: 2, bits_bias: 8}\n"
        "c: {bits_activations: 6, <<: [*a, *b]}"
    )
    assert read_overrides(path) == yaml.safe_load(path.read_text())
    path.write_text("conv1: {bits_weights: 8}\n<<: {'conv.*': {bits_weights: 2}}")
    with pytest.raises(InputError, match=r"line 2: .* << leaves their order open"):
        read_overrides(path)


@pytest.mark.parametrize("protocol", [4, 5])
def test_a_newer_pickle_protocol_is_named_with_the_way_out(protocol, tmp_path):
    saved, model = nn.Linear(2, 2), nn.Linear(2, 2)
    torch.save(saved.state_dict(), path := tmp_path / "weights.pt", pickle_protocol=protocol)
    with pytest.raises(InputError, match=r"pickle_protocol 4 or 5.*--allow-pickle"):
        load_weights(model, path)
    load_weights(model, path, allow_pickle=True)
    assert torch.equal(model.weight, saved.weight)


@pytest.mark.parametrize(("size", "message"), [("2", "RANK is not set"), ("two", "is 'two'")])
def test_a_stray_world_size_gets_one_message(size, message, monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("WORLD_SIZE", size)
    monkeypatch.chdir(tmp_path)
    assert main(["train", "--net", "lenet5"]) != 0
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def test_an_input_shape_past_the_limit_is_refused(capsys):
    assert main(["inspect", "--net", "resnet20", "--input-shape", "3", "100000", "100000"]) == 2
    assert "--input-shape has 30,000,000,000 values" in capsys.readouterr().err


@pytest.mark.parametrize("error", [RuntimeError(), TypeError("no such size")])
def test_an_error_while_a_file_is_read_shows_its_cause(error, tmp_path):
    cause = rf"{type(error).__name__}: .*{error}.*\(at test_outside_conventions.py:\d+\)"
    with pytest.raises(InputError, match=cause), reading(tmp_path):
        raise error
