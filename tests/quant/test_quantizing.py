import math

import pytest
import torch
from torch import nn

import gnnprune
from energy.products import set_bits
from gnnprune.zoo.resnet import CifarResNet
from graphs.ir.runner import run
from mlbase.batches import Batch
from mlbase.data.sampling import draw_sample
from quant.network.folding import fold
from quant.network.grids import dequantize, quantize_weight
from quant.network.packing import pack, unpack
from quant.rounding.balancing import balanced
from quant.rounding.gptq import fit_codes
from tests.helpers import as_if_trained, convnet, images, program_of, relative_error, run_onnx
from tests.quant.runtime import kernels


@pytest.mark.parametrize("bits", range(2, 9))
def test_codes_are_packed_at_their_width(bits):
    codes = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (7, 51), dtype=torch.int8)
    packed = pack(codes, bits)
    assert packed.nbytes == math.ceil(codes.numel() * bits / 8)
    assert torch.equal(unpack(packed, bits, codes.shape), codes)


@pytest.mark.parametrize(("bits", "error"), [(8, 0.01), (4, 0.16), (2, 0.45)])
def test_each_channel_has_its_own_scale(bits, error):
    weight = torch.randn(4, 200) * torch.tensor([[1e-3], [1], [10], [1e3]])
    codes, scale = quantize_weight(weight, bits, 0)
    assert len(codes.unique()) <= 2**bits
    assert max(map(relative_error, dequantize(codes, scale, 0), weight)) < error


def test_folding_removes_batch_norms_and_keeps_the_outputs():
    model, x = convnet(), torch.randn(4, 3, 8, 8)
    folded = fold(program_of(model, x))
    assert "batch_norm" not in {op.kind for op in folded.ops}
    torch.testing.assert_close(run(folded, Batch((x,))), model(x))


def test_residual_additions_read_quantized_values():
    model, sample = as_if_trained(CifarResNet(1, 4)), draw_sample(images(), 64)
    network = gnnprune.quantize(model, sample, precisions=(8,)).model
    additions = [op for op in network.program.ops if op.kind == "add"]
    assert [[name.endswith(":quantized") for name in op.reads] for op in additions] == [[1, 1]] * 3
    assert 0 < relative_error(sample[0].feed(network), sample[0].feed(model)) < 0.03


def test_the_layer_that_matters_least_gets_the_fewest_bits():
    class Branches(nn.ModuleDict):
        def forward(self, x):
            return self["loud"](x) + 0.01 * self["quiet"](x)

    model = Branches({"quiet": nn.Linear(32, 32), "loud": nn.Linear(32, 32)})
    tiny = gnnprune.quantize(model, [torch.randn(64, 32)], precisions=(8, 2), compression=5 / 32)
    assert tiny.quantization.bits == {"loud": 8, "quiet": 2}


@pytest.mark.parametrize("groups", [1, 3])
def test_fitted_codes_beat_the_nearest_ones_on_correlated_inputs(groups):
    mixing = torch.randn(groups, 20, 130)
    gram, weights = mixing.mT @ mixing + 0.5 * torch.eye(130), torch.randn(groups, 6, 130)
    codes, scales = fit_codes(weights, gram, 3)
    nearest = dequantize(*quantize_weight(weights.flatten(0, 1), 3, 0), 0).view_as(weights)
    fitted, plain = (
        ((w - weights) @ gram * (w - weights)).sum() for w in (codes * scales, nearest)
    )
    assert set(codes.unique().tolist()) <= set(range(-4, 4))
    assert fitted < 0.3 * plain


def test_reconstruction_lowers_the_error_on_new_inputs():
    model, data = as_if_trained(CifarResNet(1, 4)), images(17)
    x = data.pop()[0]
    on, off = (
        gnnprune.quantize(model, data, precisions=(3,), no_reconstruction=n) for n in (False, True)
    )
    assert relative_error(on.model(x), model(x)) < 0.8 * relative_error(off.model(x), model(x))


def test_bias_correction_keeps_the_mean_output():
    model, x = nn.Sequential(nn.Linear(32, 8, bias=False)), torch.rand(512, 32) + 1
    tiny = gnnprune.quantize(model, [x], precisions=(2,), no_reconstruction=True)
    assert relative_error(tiny.model(x).mean(0), model(x).mean(0)) < 0.02


def test_quantized_training_moves_towards_the_float_network():
    model, data = (
        nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 4)),
        list(torch.randn(40, 32, 8)),
    )
    options = {"precisions": (3,), "no_reconstruction": True, "layer_activations": True}
    options["validation"] = [torch.randn(512, 8)]
    before, after = (gnnprune.quantize(model, data, qat_epochs=n, **options) for n in (0, 8))
    assert after.quality.distance < 0.95 * before.quality.distance


def test_bit_pruning_lowers_the_set_bits():
    assert set_bits(torch.tensor([0, 1, -3, 127, -128])).tolist() == [0, 1, 2, 7, 1]
    model, data, x = convnet(), images(100, 8), images()[0][0]
    dense, sparse = (
        gnnprune.quantize(model, data, precisions=(8,), bit_sparsity=s) for s in (0, 1)
    )
    codes = sparse.model.program.tensors["3.weight:codes"]
    assert sparse.quantization.layers[1].set_bits == pytest.approx(
        float(set_bits(codes).float().mean())
    )
    assert sparse.quantization.set_bits < 0.8 * dense.quantization.set_bits
    assert relative_error(sparse.model(x), model(x)) < 0.1


def test_a_budget_of_bit_operations_counts_both_widths():
    tiny = gnnprune.quantize(
        convnet(), images(), compression=0.04, ip_budget="bops", layer_activations=True
    )
    counts = [layer.counts for layer in gnnprune.profile(tiny, images(), runtime="torch").layers]
    used = sum(c.macs * c.weight_bits * c.input_bits for c in counts)
    assert {(c.weight_bits, c.input_bits) for c in counts if c.macs} == {(8, 8), (4, 4)}
    assert tiny.quantization.achieved == used / (32 * 32 * sum(c.macs for c in counts)) <= 0.04


def test_onnx_runtime_fuses_the_export_into_integer_kernels(tmp_path):
    tiny = gnnprune.quantize(as_if_trained(CifarResNet(1, 4)), images(), precisions=(4,))
    tiny.export_onnx(tmp_path / "model.onnx")
    kinds = kernels(tmp_path / "model.onnx")
    assert (kinds["QLinearConv"], kinds["QLinearAdd"], kinds["Conv"]) == (7, 3, 0)


@pytest.mark.parametrize("settings", [{}, {"no_reconstruction": True}, {"qat_epochs": 1}])
def test_int8_weights_cannot_saturate_unless_they_have_the_full_range(settings):
    overrides = {"3": {"full_range": True}}
    tiny = gnnprune.quantize(convnet(), images(), precisions=(8,), overrides=overrides, **settings)
    safe, full = (tiny.model.program.tensors[f"{n}.weight:codes"].long().abs().max() for n in "03")
    assert 60 < safe <= 64 < 120 < full


class FrozenNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.variance = nn.Buffer(torch.logspace(-2, 2, width))
        self.shift = nn.Buffer(torch.randn(width))

    def forward(self, x):
        return x * self.variance.rsqrt().view(1, -1, 1, 1) + self.shift.view(-1, 1, 1)


def test_a_frozen_batch_norm_joins_its_convolution(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), FrozenNorm(8), nn.ReLU(), nn.Conv2d(8, 4, 3))
    model[0].weight.data *= model[1].variance.sqrt().view(-1, 1, 1, 1)
    tiny, x = gnnprune.quantize(model, images(), precisions=(8,)), images()[0][0]
    assert not {"mul", "add"} & {op.kind for op in tiny.model.program.ops}
    assert not tiny.quantization.kept
    assert relative_error(tiny.model(x), model(x)) < 0.03
    tiny.save(tmp_path)
    assert torch.equal(gnnprune.load(tmp_path, model)(x), tiny.model(x))


def test_the_runtime_rounds_nothing_that_was_left_in_float(tmp_path):
    path, x = tmp_path / "model.onnx", torch.randn(64, 5, 64)
    in_float = {"3": {"bits_weights": None}}
    gnnprune.quantize(convnet(), images(), precisions=(8,), overrides=in_float).export_onnx(path)
    assert (kernels(path)["QLinearConv"], kernels(path)["Conv"]) == (1, 1)

    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64))
    tiny = gnnprune.quantize(model, [x], quantizer=gnnprune.Quantizer(None, 8))
    tiny.export_onnx(path)
    assert relative_error(run_onnx(path, input=x), tiny.model(x)) < 1e-5
    assert path.stat().st_size < 0.4 * sum(4 * p.numel() for p in model.parameters())


def test_calibration_uses_no_operator_that_mps_lacks(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "take", None)
    assert gnnprune.quantize(convnet(), images(), precisions=(8,)).model.plan.activations


@pytest.mark.parametrize("no_reconstruction", [False, True])
@torch.no_grad()
def test_errors_that_a_relu_hides_are_not_cancelled(no_reconstruction):
    model = nn.Sequential(nn.Linear(2, 1), nn.ReLU(), nn.Linear(1, 2))
    model[0].weight.copy_(torch.tensor([[-1.0, 1.0]]))
    data = [torch.rand(64, 2) * torch.tensor([0, 100]) for _ in range(16)]
    # These are clipped, and their unit is far below zero either way.
    data[3][:32, 0] = 1600
    options = {"no_reconstruction": no_reconstruction, "activation_scales": "static"}
    tiny = gnnprune.quantize(model, data, quantizer=gnnprune.Quantizer(8, 8), **options)
    assert relative_error(tiny.model(data[0]), model(data[0])) < 0.02


@pytest.mark.parametrize("groups", [1, 4])
@torch.no_grad()
def test_a_huge_channel_behind_a_relu_leaves_the_others_their_steps(groups):
    first, last = nn.Conv2d(3, 32, 1), nn.Conv2d(32, 8, 1, groups=groups)
    first.weight[0] *= 100
    last.weight[0 : 8 // groups, 0] /= 100
    model, data = nn.Sequential(first, nn.ReLU(), nn.MaxPool2d(2), last), images()
    x, program = data[0][0], fold(program_of(model, data[0][0]))
    same = balanced(program, [Batch((x,))], past_relus=True)
    torch.testing.assert_close(run(same, Batch((x,))), model(x))
    tiny = gnnprune.quantize(model, data, quantizer=gnnprune.Quantizer(8, 8), task="outputs")
    assert relative_error(tiny.model(x), model(x)) < 0.03
