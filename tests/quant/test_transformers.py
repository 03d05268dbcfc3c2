"""Embedding tables, run-time scales, outliers, blocks and symmetric grids, down to the file."""

from collections import Counter
from functools import partial

import onnx
import pytest
import torch
from torch import nn

import gnnprune
from quant.network.grids import dequantize, quantize_weight
from quant.rounding.gptq import fit_block_codes
from tests.helpers import convnet, images, relative_error, run_onnx
from tests.quant.runtime import kernels
from tests.tiny_transformers import VOCABULARY, batches, tiny


def stored_bytes(path, least=VOCABULARY * 16):
    """By type, of the tensors that are large enough to be weights."""
    sizes = Counter()
    for tensor in map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer):
        sizes[str(tensor.dtype)] += tensor.nbytes * (tensor.size >= least)
    return +sizes


def with_outliers():
    """Two of the 32 channels that its second layer reads are 300 times larger than the rest."""
    model = nn.Sequential(
        nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 8)
    )
    with torch.no_grad():
        model[0].weight[:2] *= 300
        model[2].weight[:, :2] /= 300
    return model


def test_eight_bits_run_in_integer_kernels_with_fused_attention_at_any_length(tmp_path):
    model, path = tiny("bert", layers=1), tmp_path / "model.onnx"
    result = gnnprune.quantize(model, batches(model, count=1, size=32), precisions=(8,))
    result.export_onnx(path)
    ran = kernels(path)
    assert ran["MatMulIntegerToFloat"] == 8
    assert (ran["MultiHeadAttention"], ran["LayerNormalization"], ran["MatMul"]) == (1, 3, 0)
    assert stored_bytes(path).keys() == {"int8"}
    longer = {
        "input_ids": torch.randint(2, 50, (1, 31)),
        "attention_mask": torch.ones(1, 31).long(),
    }
    assert relative_error(run_onnx(path, **longer), model(**longer).logits) < 0.15
    assert relative_error(run_onnx(path, **longer), result.model(**longer).logits) < 0.03
    result.save(tmp_path)
    assert torch.equal(gnnprune.load(tmp_path)(**longer).logits, result.model(**longer).logits)


def test_four_bits_use_blocks_and_store_a_tied_table_once(tmp_path):
    model, path = tiny("gpt2", layers=1), tmp_path / "model.onnx"
    result = gnnprune.quantize(model, batches(model), precisions=(4,), block_size=16)
    result.export_onnx(path)
    assert kernels(path)["MatMulNBits"] == 5
    weights = sum(p.numel() for p in model.parameters() if p.ndim == 2)
    assert stored_bytes(path, 512)["uint8"] == weights // 2
    batch = batches(model)[0]
    assert relative_error(run_onnx(path, **batch), result.model(**batch).logits) < 0.03


def test_codes_in_blocks_beat_the_nearest_ones_and_a_scale_for_each_row():
    mixing, sizes = torch.randn(20, 100), torch.logspace(-1, 1, 100)
    gram, weight = mixing.T @ mixing + 0.5 * torch.eye(100), torch.randn(6, 100) * sizes
    codes, scales = fit_block_codes(weight[None], gram[None], 4, 32)
    nearest = (quantize_weight(weight, 4, 0, block=block) for block in (32, None))
    fitted, blocks, rows = (
        (((w := dequantize(*x, 0)) - weight) @ gram * (w - weight)).sum()
        for x in [(codes[0], scales[0]), *nearest]
    )
    assert scales.shape == (1, 6, 4)
    assert fitted < 0.5 * blocks < 0.4 * rows


@pytest.mark.parametrize("symmetric", [False, True])
def test_outlier_channels_move_into_the_weights(symmetric, tmp_path):
    model, data, x = with_outliers(), list(torch.randn(8, 32, 16)), torch.randn(64, 16)
    result = gnnprune.quantize(model, data, precisions=(8,), symmetric=symmetric)
    plain = gnnprune.quantize(
        model, data, quantizer=gnnprune.Quantizer(8, 8), layer_activations=True
    )
    assert "1:gelu:0" in result.model.plan.smoothed
    assert relative_error(result.model(x), model(x)) < 0.25 * relative_error(
        plain.model(x), model(x)
    )
    result.save(tmp_path)
    assert torch.equal(gnnprune.load(tmp_path, model)(x), result.model(x))


def test_a_few_huge_tokens_make_a_matrix_round_its_input_in_blocks(tmp_path):
    model, data = nn.Sequential(nn.Linear(64, 16)), torch.randn(8, 16, 10, 64)
    data[:, :, 0] *= 300
    result = gnnprune.quantize(model, list(data), precisions=(8,))
    result.export_onnx(tmp_path / "model.onnx")
    assert kernels(tmp_path / "model.onnx")["MatMulNBits"] == 1
    ordinary = run_onnx(tmp_path / "model.onnx", input=data[0])[:, 1:]
    assert relative_error(ordinary, model(data[0])[:, 1:]) < 0.5


def test_symmetric_files_hold_int8_with_zero_points_of_zero(tmp_path):
    model, x = convnet(), images()[0][0]
    result = gnnprune.quantize(model, images(), symmetric=True)
    result.export_onnx(tmp_path / "model.onnx")
    graph = onnx.load(tmp_path / "model.onnx").graph
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    zero_points = [stored[n.input[2]] for n in graph.node if n.op_type.endswith("uantizeLinear")]
    assert len(zero_points) > 8
    assert all(point.dtype == "int8" and not point.any() for point in zero_points)
    assert {node.domain for node in graph.node} == {""}
    assert relative_error(run_onnx(tmp_path / "model.onnx", input=x), model(x)) < 0.1


def test_static_ranges_leave_padding_out():
    class Masked(nn.Linear):
        def forward(self, x, mask):
            return super().forward(x)

    x, mask = torch.randn(32, 8, 4), torch.ones(32, 8)
    x[:, 0], mask[:, 0] = 1000, 0
    data = [{"x": x, "mask": mask}]
    result = gnnprune.quantize(Masked(4, 4), data, precisions=(8,), activation_scales="static")
    assert 255 * result.model.program.tensors["input:0:scale"] < 10


def test_run_time_scales_are_refused_where_they_cannot_hold():
    for options in ({"symmetric": True}, {"layer_activations": True}):
        with pytest.raises(gnnprune.InputError, match=r"un-time"):
            gnnprune.quantize(convnet(), images(), activation_scales="run-time", **options)


@pytest.mark.parametrize("scales", ["auto", "run-time"])
def test_a_text_gets_the_same_answer_alone_and_in_a_batch(scales, tmp_path):
    model, path = tiny("bert", layers=1), tmp_path / "model.onnx"
    result = gnnprune.quantize(model, batches(model), precisions=(8,), activation_scales=scales)
    result.export_onnx(path)
    batch = batches(model, count=5)[-1]
    for answer in (lambda **x: result.model(**x).logits, partial(run_onnx, path)):
        rows = ({name: x[row : row + 1] for name, x in batch.items()} for row in range(8))
        # A sum in another order may tip a rounding in a row or two.
        errors = map(relative_error, (answer(**row)[0] for row in rows), answer(**batch))
        assert sorted(errors)[5] < 1e-5
    assert relative_error(run_onnx(path, **batch), result.model(**batch).logits) < 0.03


def test_a_symmetric_file_gathers_from_dequantized_tables(tmp_path):
    model, path = tiny("bert", layers=1), tmp_path / "model.onnx"
    result = gnnprune.quantize(model, batches(model), precisions=(8,), symmetric=True)
    result.export_onnx(path)
    graph = onnx.load(path).graph
    codes = {x.name for x in graph.initializer if x.data_type == onnx.TensorProto.INT8}
    readers = {node.op_type for node in graph.node if node.input[:1] and node.input[0] in codes}
    assert readers == {"DequantizeLinear"}
    assert {node.domain for node in graph.node} == {""}
    assert stored_bytes(path).keys() == {"int8"}
    batch = batches(model)[0]
    assert relative_error(run_onnx(path, **batch), result.model(**batch).logits) < 0.05


@pytest.mark.parametrize("bits", [8, 4])
def test_a_tied_output_layer_with_outliers_in_its_input_runs_in_integers(bits, tmp_path):
    model, path = tiny("gpt2", layers=1), tmp_path / "model.onnx"
    with torch.no_grad():
        model.transformer.ln_f.bias[3] = 300
        model.transformer.wte.weight[:, 3] = 0.2 + torch.randn(VOCABULARY) / 1000
    result = gnnprune.quantize(model, batches(model), precisions=(bits,))
    result.export_onnx(path)
    assert len(result.model.plan.centred) == 1 and "lm_head" not in result.quantization.kept
    assert kernels(path)["MatMulNBits"] and not kernels(path)["MatMul"]
    inputs = batches(model)[0]
    found, wanted = (x.log_softmax(2) for x in (run_onnx(path, **inputs), model(**inputs).logits))
    assert relative_error(found, wanted) < (0.02 if bits == 8 else 0.1)
    result.save(tmp_path)
    assert torch.equal(gnnprune.load(tmp_path)(**inputs).logits, result.model(**inputs).logits)


def test_blocks_of_eight_bits_beside_a_float_input_are_widened_once(monkeypatch, tmp_path):
    noisy = lambda program, *_: (program, (), {"2"})  # noqa: E731
    monkeypatch.setattr("quant.rounding.schemes.tame_outliers", noisy)
    monkeypatch.setattr("quant.planning.find_harm", lambda *_, **__: [("1:gelu:0", "float")])
    model, x, path = with_outliers(), torch.randn(64, 16), tmp_path / "model.onnx"
    options = {"activation_scales": "run-time", "block_size": 16}
    result = gnnprune.quantize(model, [x], precisions=(8,), **options)
    result.export_onnx(path)
    assert result.model.program.tensors["2.weight:scale"].ndim == 2
    assert not kernels(path)["MatMulNBits"] and kernels(path)["MatMulIntegerToFloat"] == 2
    assert relative_error(run_onnx(path, input=x), result.model(x)) < 0.02
