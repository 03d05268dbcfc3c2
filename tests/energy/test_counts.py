import itertools

import pytest
import torch
from torch import nn

import gnnprune
from energy.counts import Widths, count_operations
from energy.hardware import ASICModel, ShiftAddModel
from energy.hardware_files import find_hardware
from energy.meters import read_meters
from mlbase.batches import Batch
from mlbase.errors import InputError
from tests.helpers import program_of


def counts_of(model, x, widths=None):
    return count_operations(program_of(model, x), Batch((x,)), widths)


def products_by_hand(layer, x, codes):
    """Every (input, code) pair of a 1-D layer, with zeros at the padding."""
    [stride], [padding], groups = layer.stride, layer.padding, layer.groups
    length = layer(x).shape[2]
    for n, a, b, k in itertools.product(range(len(x)), *map(range, codes.shape)):
        if layer.transposed:
            places = (i for i in range(x.shape[2]) if 0 <= i * stride + k - padding < length)
            yield from ((float(x[n, a, i]), int(codes[a, b, k])) for i in places)
            continue
        channel = a // (len(codes) // groups) * codes.shape[1] + b
        for i in (place * stride + k - padding for place in range(length)):
            yield float(x[n, channel, i]) if 0 <= i < x.shape[2] else 0.0, int(codes[a, b, k])


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Conv1d(4, 6, 3, padding=1),
        lambda: nn.Conv1d(4, 6, 3, stride=2, padding=1, groups=2),
        lambda: nn.ConvTranspose1d(4, 6, 3, stride=2, groups=2),
    ],
)
def test_the_meters_equal_a_brute_force_count(build):
    layer, x = build(), torch.randn(2, 4, 7).relu()
    codes = torch.randint(-128, 128, layer.weight.shape) * (torch.rand(layer.weight.shape) < 0.7)
    pairs = list(products_by_hand(layer, x, codes))

    def ones(code):
        return bin(code).count("1")

    widths = Widths({"weight": 8}, {"weight": codes.to(torch.int8)})
    assert read_meters(counts_of(layer, x, widths).layers) == pytest.approx(
        {
            "mac": sum(bool(value and code) for value, code in pairs) / 2,
            "sac": sum(ones(code) for value, code in pairs if value) / 2,
            "mac2": sum(code != 0 for _, code in pairs) / 2,
            "sac2": sum(ones(code) for _, code in pairs) / 2,
            "avg_bit": sum(map(ones, codes.flatten().tolist())) / codes.numel(),
            "avg_wgt": float((codes != 0).float().mean()),
            "avg_act": float((x != 0).float().mean()),
        }
    )


def sparse_layer():
    """2 of 4 inputs, 3 of 8 weights, 1 of 2 biases and 1 of 2 outputs are not zero."""
    layer = nn.Linear(4, 2)
    layer.weight.data = torch.tensor([[1.0, 0.001, 0, 0], [0, 0, 0, 1.0]])
    layer.bias.data = torch.tensor([1.0, 0])
    return layer, torch.tensor([[1.0, 1.0, 0, 0]] * 2)


@pytest.mark.parametrize(
    ("switch", "values", "operations"),
    [
        ("compress_zero_weights", 4 + 6, 8),
        ("compress_zero_activations", 10 + 3, 8),
        ("skip_zero_weights", 16, 3),
        ("skip_zero_activations", 16, 4),
    ],
)
def test_each_switch_of_the_basic_model_saves_its_own_part(switch, values, operations):
    model = ASICModel(**{**vars(ASICModel().switched(False)), switch: True})
    [counts] = counts_of(*sparse_layer()).layers
    assert model.energy_pj(counts) == pytest.approx(1950 * values + 3.7 * operations)


def test_a_profile_gives_the_basic_model_on_and_off():
    layer, x = sparse_layer()
    on, off = 1950 * 7 + 3.7 * 1.5, 1950 * 16 + 3.7 * 8
    profile = gnnprune.profile(layer, [x], runtime="torch", hardware="ASIC")
    assert profile.asic == pytest.approx({"on_pj": on, "off_pj": off, "ratio": on / off})
    assert profile.energy_pj == pytest.approx(on)


def test_a_value_too_small_for_its_width_is_zero():
    widths = (Widths(default=bits) for bits in (32, 16, 8))
    assert [counts_of(*sparse_layer(), w).layers[0].nonzero_weights for w in widths] == [3, 3, 2]


def test_shift_and_add_pays_for_set_bits_beside_non_zero_inputs():
    [counts] = counts_of(*sparse_layer(), Widths(default=8)).layers
    # One product is left, and its code is 127.
    assert ShiftAddModel(sram_per_bit=0, dram_per_bit=0).energy_pj(counts) == pytest.approx(0.7)


def test_reused_recurrent_and_functional_operators_count_and_others_are_listed():
    class Mixed(nn.ModuleList):
        def forward(self, x):
            x = self[0](self[0](x)) + x
            return self[1](x)[0].cumsum(1)

    model = Mixed([nn.Linear(4, 4), nn.GRU(4, 6, batch_first=True)])
    counts = counts_of(model, torch.randn(2, 5, 4))
    found = [(x.layer, x.operations, x.weights) for x in counts.layers]
    assert found == [("0", 80, 16), ("0", 80, 16), ("", 20, 0), ("1", 5 * 180, 180)]
    assert counts.uncounted == ("cumsum",)
    assert not any(part._forward_hooks for part in model.modules())


def test_the_users_hardware_is_read_as_people_write_it(tmp_path):
    path = tmp_path / "chip.yaml"
    path.write_text("\ufeffModel: Shift-Add\r\nSRAM bits: 1e6\r\nint32-add: 0,05\r\n", "utf-8")
    assert find_hardware(path) == ShiftAddModel("chip", int32_add=0.05, sram_bits=10**6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dram: 3", "has no 'dram'. It takes name"),
        ("float_add: -1", "float_add is a number of 0 or more"),
        ("model: asic\nmemory: 1,950", "not '1,950'"),
        ("model: asic\nskip_zero_weights: maybe", "true or false"),
        ("model: gpu", "one of bit-aware"),
        ("", "must map"),
    ],
)
def test_a_faulty_hardware_file_is_refused(tmp_path, text, message):
    (tmp_path / "chip.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        find_hardware(tmp_path / "chip.yaml")
