"""A file leaves out the work that no output reads, and gives the same outputs."""

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import gnnprune
from graphs.ir.signature import Signature
from graphs.runtime.onnx_files import Runtime
from mlbase.batches import Batch
from tests.helpers import relative_error, run_onnx
from tests.tiny_transformers import batches, tiny

PRODUCTS = ("MatMul", "MatMulIntegerToFloat", "MatMulNBits")


def products_of_one_token(path):
    graph = onnx.load(path).graph
    shapes = {x.name: x.type.tensor_type.shape.dim for x in graph.value_info}
    found = (shapes[x.output[0]] for x in graph.node if x.op_type in PRODUCTS)
    return sum(len(shape) == 3 and shape[1].dim_value == 1 for shape in found)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("distilbert", None),
        ("vit", None),
        ("bert", {"activation_scales": "run-time"}),
        ("bert", {"activation_scales": "static"}),
    ],
)
def test_a_classifiers_last_block_runs_for_one_token(name, options, tmp_path):
    model, path = tiny(name), tmp_path / "model.onnx"
    data = batches(model)
    if options:
        (result := gnnprune.quantize(model, data, precisions=(8,), **options)).export_onnx(path)
        model = result.model
    else:
        Runtime.write(model, Signature.of([Batch((), x) for x in data]), path)
    # The query, the attention's output, and the two of the feed-forward layer.
    assert products_of_one_token(path) == 4
    error = relative_error(run_onnx(path, **data[1]), model(**data[1]).logits)
    assert error < (0.05 if options else 1e-5)
    if options:
        settings = onnxruntime.SessionOptions()
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        settings.optimized_model_filepath = str(tmp_path / "fused.onnx")
        onnxruntime.InferenceSession(path, settings)
        kinds = [x.op_type for x in onnx.load(tmp_path / "fused.onnx").graph.node]
        assert kinds.count("MatMul") <= 4, "only attention's own products may stay in float"


def test_heads_are_not_split_only_to_be_joined_for_fused_attention(tmp_path):
    model, path = tiny("bert"), tmp_path / "model.onnx"
    data = batches(model)
    result = gnnprune.quantize(model, data, precisions=(8,), activation_scales="run-time")
    result.export_onnx(path)
    nodes = onnx.load(path).graph.node
    makers = {name: x.op_type for x in nodes for name in x.output}
    read = [
        makers[name] for x in nodes if x.op_type == "MultiHeadAttention" for name in x.input[:3]
    ]
    assert read and "Reshape" not in read


class Reading(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.first, self.second, self.read = nn.Linear(4, 6), nn.Linear(6, 6), read

    def forward(self, tokens):
        return self.read(self.second(self.first(tokens).tanh()))


@pytest.mark.parametrize(
    ("read", "narrowed"),
    [
        pytest.param(lambda x: x[:, -1], 2, id="the last token"),
        pytest.param(lambda x: x[:, -1:], 2, id="a slice"),
        pytest.param(lambda x: x.unflatten(2, (2, 3)).transpose(1, 2)[:, :, 1], 2, id="heads"),
        pytest.param(lambda x: (x / x.square().mean(-1, keepdim=True))[:, 0], 2, id="a norm"),
        pytest.param(lambda x: x.softmax(1)[:, 0], 0, id="a softmax over the tokens"),
        pytest.param(lambda x: (x - x.mean(1, keepdim=True))[:, 0], 0, id="a mean over them"),
        pytest.param(lambda x: x[:, 0] + x[:, 1], 0, id="two tokens"),
        pytest.param(lambda x: x.reshape(x.shape[0], 6, -1)[:, 0], 0, id="a reshape that mixes"),
        pytest.param(lambda x: x[..., 0], 0, id="a channel"),
    ],
)
def test_only_what_is_never_read_goes(read, narrowed, tmp_path):
    model, path, x = Reading(read), tmp_path / "model.onnx", torch.randn(3, 9, 4)
    Runtime.write(model, Signature.of([Batch((), {"tokens": torch.randn(2, 6, 4)})]), path)
    assert products_of_one_token(path) == narrowed
    torch.testing.assert_close(run_onnx(path, tokens=x), model(x))
