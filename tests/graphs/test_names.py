"""A file's inputs keep their keys, and its outputs are the tensors that forward computes."""

from collections import UserDict, namedtuple

import onnxruntime
import pytest
import torch

import gnnprune
from graphs.runtime.running import run_session
from graphs.runtime.writing.conversion import input_names
from mlbase.batches import Batch, as_batch, tensors_in
from tests.graphs.networks import Net, calls, mlp, pruned, quantized, run_file
from tests.helpers import relative_error

STAGES = pytest.mark.parametrize("stage", [pruned, quantized])
X = torch.zeros(2)


@pytest.mark.parametrize(
    ("args", "kwargs", "names"),
    [
        ((X, [X]), {"mask": X, "past": (X, X)}, "input_0 input_1 mask past_0 past_1"),
        ((X, {"ids": X, "kind": "text"}), {"more": {"mask": X}}, "input ids mask"),
        (({"ids": X}, {"ids": X, "mask": X}), {}, "input_0_ids input_1_ids mask"),
        ((), {"query": {"ids": X}, "text": {"ids": X}}, "query_ids text_ids"),
        ((namedtuple("State", "h c")(X, X),), {}, "h c"),
    ],
)
def test_nested_inputs_keep_their_keys(args, kwargs, names):
    assert input_names(Batch(args, kwargs)) == names.split()


@STAGES
def test_a_dict_of_features_that_forward_adds_to(stage, tmp_path):
    def forward(net, features):
        features["embedding"] = net.body(features["values"]) * features["mask"]
        return features

    def make():
        """As a tokenizer gives them."""
        return (UserDict(values=torch.randn(32, 8), modality="text", mask=torch.rand(32, 1)),)

    result = stage(Net(forward, body=mlp(8, 32, 4)), data := calls(make))
    assert all(list(inputs[0]) == ["values", "modality", "mask"] for inputs, _ in data)
    result.export_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert [x.name for x in session.get_inputs()] == ["values", "mask"]
    assert [x.name for x in session.get_outputs()] == ["embedding"]
    actual = run_session(session, as_batch((inputs := make(), None)))
    for new, old in zip(actual, tensors_in(dict(result.model(*inputs))), strict=True):
        assert relative_error(new, old) < 0.02


@STAGES
def test_none_numbers_and_strings_stay_in_the_module_and_out_of_the_file(stage, tmp_path):
    def forward(net, x):
        y = net.body(x)
        return None, "text", y, 3, 0.5, True, x.shape[0], x.shape[0] / 2, {"more": (-y, None)}

    model, x = Net(forward, body=mlp(8, 32, 4)), torch.randn(5, 8)
    stage(model, [torch.randn(64, 8)]).save(tmp_path / "saved")
    opened = gnnprune.open(tmp_path / "saved", model)
    nothing, text, y, *numbers, _ = opened.model(x)
    assert [nothing, text, *numbers] == [None, "text", 3, 0.5, True, 5, 2.5]
    opened.export_onnx(tmp_path / "model.onnx")
    assert (
        relative_error(torch.cat(run_file(tmp_path / "model.onnx", x)), torch.cat([y, -y])) < 0.02
    )


class Denoised:
    def __init__(self, sample):
        self.sample = sample


torch.utils._pytree.register_pytree_node(
    Denoised, lambda output: ([output.sample], None), lambda values, _: Denoised(*values)
)


@STAGES
def test_an_output_class_that_is_registered_without_keys(stage, tmp_path):
    model, x = Net(lambda net, x: Denoised(net.body(x)), body=mlp(8, 32, 8)), torch.randn(5, 8)
    (result := stage(model, [torch.randn(64, 8)])).export_onnx(tmp_path / "model.onnx")
    assert relative_error(run_file(tmp_path / "model.onnx", x)[0], result.model(x).sample) < 0.02
