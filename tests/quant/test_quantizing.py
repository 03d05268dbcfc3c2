import math

import pytest
import torch
from torch import nn

from gnnprune.zoo import CifarResNet
from graphs import run
from quant import fold, quantize_network
from quant.packing import pack, unpack
from quant.rounding import dequantize, quantize_weight
from tests.helpers import as_if_trained, convnet, images, program_of, relative_error
from trainloop import Batch, draw_sample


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
    model, sample = as_if_trained(CifarResNet(1)), draw_sample(images(), 64)
    network, _ = quantize_network(model, sample, (8,), None)
    additions = [op for op in network.program.ops if op.kind == "add"]
    assert [[name.endswith(":quantized") for name in op.reads] for op in additions] == [[1, 1]] * 3
    assert 0 < relative_error(sample[0].feed(network), sample[0].feed(model)) < 0.03


def test_the_layer_that_matters_least_gets_the_fewest_bits():
    class Branches(nn.ModuleDict):
        def forward(self, x):
            return self["loud"](x) + 0.01 * self["quiet"](x)

    model = Branches({"quiet": nn.Linear(32, 32), "loud": nn.Linear(32, 32)})
    _, report = quantize_network(model, draw_sample([torch.randn(64, 32)], 64), (8, 2), 5 / 32)
    assert report.bits == {"loud.weight": 8, "quiet.weight": 2}
