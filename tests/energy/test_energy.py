import pytest
import torch
from torch import nn

import gnnprune
from energy.counts import LayerCounts, count_operations
from energy.hardware import BitAwareModel
from gnnprune.zoo.resnet import CifarResNet
from gnnprune.zoo.wrn import WideResNet
from mlbase.batches import Batch
from tests.helpers import program_of

SRAM, DRAM = 100 / 64, 1950 / 64


def tiny():
    """1x4x4 -> 2x2x2 takes 72 MACs with 18 weights, and 8 -> 3 takes 24 MACs with 24 weights."""
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3))


def test_float_energy_matches_the_paper_calculation():
    profile = gnnprune.profile(tiny(), [torch.randn(4, 1, 4, 4)], runtime="torch")
    convolution = 72 * (3.7 + 0.9) + (16 + 8) * 32 * SRAM + 18 * 32 * DRAM
    linear = 24 * (3.7 + 0.9) + (8 + 3) * 32 * SRAM + 24 * 32 * DRAM
    assert [layer.energy_pj for layer in profile.layers] == pytest.approx([convolution, 0, linear])
    assert profile.energy_pj == pytest.approx(43_141.6)
    assert (profile.macs, profile.params, profile.gpu_ms) == (96, 47, None)


def test_quantized_energy_matches_the_paper_calculation():
    data = [torch.randn(4, 1, 4, 4)]
    quantized = gnnprune.quantize(tiny(), data, precisions=(4,))
    mac = 0.2 * (8 * 4) / 64 + 0.1
    convolution = 72 * mac + (16 + 8) * 8 * SRAM + 18 * 4 * DRAM
    linear = 24 * mac + (8 * 8 + 3 * 32) * SRAM + 24 * 4 * DRAM
    profile = gnnprune.profile(quantized.model, data, runtime="torch")
    assert profile.energy_pj == pytest.approx(convolution + linear)


def test_activations_that_do_not_fit_in_sram_spill_to_dram():
    counts = LayerCounts("", "add", inputs=2**18, outputs=10)
    assert BitAwareModel().energy_pj(counts) == pytest.approx(2**23 * SRAM + 320 * DRAM)


@pytest.mark.parametrize(
    ("build", "params", "macs"),
    [
        (lambda: CifarResNet(3), 269_722, 40_551_040),
        (lambda: WideResNet(40, 2, 10, 3), 2_243_546, 327_599_360),
    ],
)
def test_zoo_networks_have_their_published_sizes(build, params, macs):
    model, x = build(), torch.ones(2, 3, 32, 32)
    counts = count_operations(program_of(model, x), Batch((x,)))
    assert (sum(p.numel() for p in model.parameters()), counts.macs) == (params, macs)
    assert any(layer.kind == "add" for layer in counts.layers)


def test_a_layer_that_reads_no_input_counts_in_full():
    class WithTable(nn.ModuleList):
        def forward(self, x):
            return self[0](x) + self[1](torch.ones(1, 5))

    model = WithTable([nn.Linear(4, 3), nn.Linear(5, 3)])
    assert gnnprune.profile(model, [torch.ones(2, 4)], runtime="torch").macs == 12 + 15
