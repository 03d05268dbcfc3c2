"""A file keeps its names, frees its axes, and takes its name only if it equals the module."""

import json
from collections import Counter

import onnx
import onnxruntime
import pytest
import torch
from timm.models import beit
from torch import nn

import gnnprune
from gnnprune.zoo.resnet import CifarResNet
from graphs.ir.signature import Signature
from graphs.runtime.onnx_files import Runtime
from graphs.runtime.writing import conversion, shortcuts
from mlbase.batches import Batch
from mlbase.errors import InputError
from tests.helpers import as_if_trained, relative_error, run_onnx


class Around(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.last, self.function = nn.Linear(4, 64), nn.Linear(64, 64), function

    def forward(self, tokens):
        return {"scores": self.last(self.function(self.first(tokens)))}


def export(model, path):
    Runtime.write(model, Signature.of([Batch((), {"tokens": torch.randn(2, 6, 4)})]), path)


def fixed_axes(path):
    return json.loads({x.key: x.value for x in onnx.load(path).metadata_props}["fixed_axes"])


def test_names_stay_and_an_axis_that_the_data_never_varied_is_free(tmp_path):
    model, path, x = Around(torch.tanh), tmp_path / "model.onnx", torch.randn(5, 11, 4)
    export(model, path)
    assert [output.name for output in onnxruntime.InferenceSession(path).get_outputs()] == [
        "scores"
    ]
    torch.testing.assert_close(run_onnx(path, tokens=x), model(x)["scores"])
    assert fixed_axes(path) == {"tokens": {"2": 4}}


def padded_by_remainders(x):
    return nn.functional.pad(x, (0, 0, 0, sum(x.shape[1] % n for n in (2, 3, 5, 7, 11))))


def test_an_axis_that_the_trace_cannot_follow_is_fixed_aloud(tmp_path):
    model, path = Around(padded_by_remainders), tmp_path / "model.onnx"
    with pytest.warns(UserWarning, match="fixes axis 1 of 'tokens' at 6"):
        export(model, path)
    assert fixed_axes(path) == {"tokens": {"1": 6, "2": 4}}


def test_a_file_holds_none_of_the_exporters_notes(tmp_path):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    Runtime.write(model, Signature.of([Batch((torch.randn(3, 4),), {})]), tmp_path / "model.onnx")
    assert b"pkg.torch" not in (tmp_path / "model.onnx").read_bytes()


def test_attention_with_a_learned_mask_is_exported(tmp_path):
    model, path = Around(beit.Attention(64, 4, window_size=(1, 5))), tmp_path / "model.onnx"
    x = torch.randn(3, 6, 4)
    export(model, path)
    torch.testing.assert_close(run_onnx(path, tokens=x), model(x)["scores"])


def test_a_quantized_network_that_resizes_to_its_input_follows_it():
    class Resizing(nn.Conv2d):
        def forward(self, x):
            return nn.functional.interpolate(super().forward(x), x.shape[2:])

    model, x = Resizing(3, 4, 2, stride=2), torch.randn(1, 3, 12, 20)
    tiny = gnnprune.quantize(model, [torch.randn(16, 3, 8, 8)], precisions=(8,))
    assert relative_error(tiny.model(x), model(x)) < 0.1


def test_a_file_that_differs_names_the_operator_and_replaces_nothing(tmp_path, monkeypatch):
    def with_a_fault(network, signature, name, kept=None):
        exported, guards = conversion.convert(network, signature, name, kept)
        next(node for node in exported.graph if node.op_type == "Sin").op_type = "Cos"
        return exported, guards

    export(Around(torch.tanh), path := tmp_path / "model.onnx")
    before = path.read_bytes()
    monkeypatch.setattr("graphs.runtime.onnx_files.convert", with_a_fault)
    with pytest.raises(InputError, match=r"'scores' is off by.*first operator to differ is sin in"):
        export(Around(lambda x: x.tanh().sin()), path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


def test_large_weights_go_into_a_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "LARGEST_INLINE_BYTES", 1000)
    model, x = Around(torch.tanh), torch.randn(2, 6, 4)
    export(model, tmp_path / "model.onnx")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert (tmp_path / "model.onnx").stat().st_size < model.last.weight.nbytes
    torch.testing.assert_close(run_onnx(tmp_path / "model.onnx", tokens=x), model(x)["scores"])


@pytest.mark.parametrize("shape", [(5, 4), (3, 2, 5, 4)])
def test_attention_of_any_rank_is_exported(shape, tmp_path):
    class Attends(nn.Module):
        def forward(self, x):
            mask = torch.ones(5, 5, dtype=torch.bool).tril()
            return nn.functional.scaled_dot_product_attention(x, x.sin(), x.cos(), mask)

    x = torch.randn(3, *shape)
    Runtime.write(Attends(), Signature.of([Batch((x,))]), tmp_path / "model.onnx")
    assert relative_error(run_onnx(tmp_path / "model.onnx", input=x), Attends()(x)) < 1e-5


@pytest.mark.parametrize("bits", [False, True])
def test_one_trace_gives_the_file_that_two_would(bits, tmp_path, monkeypatch):
    def operators(name):
        Runtime.write(model, signature, tmp_path / name)
        return Counter(node.op_type for node in onnx.load(tmp_path / name).graph.node)

    model, x = as_if_trained(CifarResNet(1)), torch.randn(8, 3, 8, 8)
    signature = Signature.of([Batch((x,))])
    if bits:
        tiny = gnnprune.quantize(model, [x] * 8, precisions=(8,), no_reconstruction=True)
        model, signature = tiny.model, tiny.signature
    with monkeypatch.context() as patch:
        patch.setattr(shortcuts, "_DECOMPOSE", lambda *_: pytest.fail("It was traced again."))
        once = operators("once.onnx")
    monkeypatch.setattr(shortcuts, "_decomposed", shortcuts._DECOMPOSE)
    assert once <= operators("twice.onnx")


def test_a_view_of_a_contiguous_copy_is_exported(tmp_path):
    model = Around(lambda x: x.mT.contiguous().view(x.shape))
    export(model, path := tmp_path / "model.onnx")
    x = torch.randn(3, 5, 4)
    torch.testing.assert_close(run_onnx(path, tokens=x), model(x)["scores"])
