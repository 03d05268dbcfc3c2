from dataclasses import dataclass

import pytest
import torch
from torch import nn

import gnnprune
from gnnprune import LayerQuantizer, QBits, Quantizer
from graphs.ir.runner import run
from mlbase.batches import Batch
from mlbase.errors import InputError
from quant.network.overrides import read_overrides
from tests.helpers import convnet, images, relative_error, run_onnx, same_weights

X = images()[0][0]


def test_the_first_whole_name_match_wins_and_omitted_keys_keep_the_default():
    overrides = {"conv1": {"bits_weights": 2}, r"conv\d+": {"bits_weights": 3, "bits_bias": None}}
    quantizer = Quantizer(6, 4, 16, overrides)
    names = ("conv1", "module.conv1", "conv10", "block.conv1")
    found = [quantizer.for_layer(nn.Linear(1, 1), name).bits for name in names]
    assert found == [QBits(6, 2, 16), QBits(6, 2, 16), QBits(6, 3, None), QBits(6, 4, 16)]


def test_overridden_layers_keep_their_bits_and_count_against_the_budget():
    overrides = {"0": {"bits_weights": None, "bits_activations": None}, "8": {"bits_weights": 2}}
    tiny = gnnprune.quantize(convnet(), images(), compression=0.25, overrides=overrides)
    assert tiny.quantization.bits == {"0": 32, "3": 4, "8": 2}
    assert tiny.quantization.achieved == (216 * 32 + 1152 * 4 + 256 * 2) / (1624 * 32)
    assert "input:0" not in tiny.model.plan.activations
    assert tiny.model.program.tensors["0.weight"].is_floating_point()
    with pytest.raises(InputError, match=r"the smallest is 0\.2315"):
        gnnprune.quantize(convnet(), images(), compression=0.2, overrides=overrides)


def test_each_tensor_has_its_own_width_in_every_form(tmp_path):
    tiny = gnnprune.quantize(convnet(), images(), quantizer=Quantizer(3, 5, 4))
    tensors, program = tiny.model.program.tensors, tiny.model.program
    assert 16 < len(tensors["3.weight:codes"].unique()) <= 32
    inputs = []
    run(program, Batch((X,)), hook=lambda op, args, _: inputs.append((op.kind, args[0])))
    levels = [len(x.unique()) for kind, x in inputs if kind in ("conv2d", "linear")]
    assert [4 < count <= 8 for count in levels] == [True] * 3

    tiny.save(tmp_path)
    assert torch.equal(gnnprune.load(tmp_path, model=convnet())(X), tiny.model(X))
    tiny.export_onnx(tmp_path / "model.onnx")
    assert relative_error(run_onnx(tmp_path / "model.onnx", input=X), tiny.model(X)) < 0.02


def test_a_bias_alone_can_be_quantized():
    model = nn.Sequential(nn.Linear(4, 64))
    tiny = gnnprune.quantize(model, [torch.ones(2, 4)], quantizer=Quantizer(None, None, 3))
    assert len(tiny.model(torch.zeros(1, 4)).unique()) == 7


def test_with_no_bits_the_network_is_unchanged():
    model = convnet()
    same = gnnprune.quantize(model, images(), quantizer=Quantizer(None, None, None)).model
    assert repr(same) == repr(model)
    assert same_weights(same, model)


def test_a_pattern_that_matches_nothing_is_refused():
    with pytest.raises(InputError, match="'conv' matches no layer"):
        gnnprune.quantize(convnet(), images(), overrides={"conv": {"bits_weights": 8}})


def test_a_module_used_twice_is_quantized_once_with_a_warning():
    shared = nn.Linear(8, 8)
    model, x = nn.Sequential(shared, nn.Tanh(), shared), torch.randn(64, 8)
    with pytest.warns(UserWarning, match="0 is used 2 times"):
        tiny = gnnprune.quantize(model, [x], precisions=(8,))
    assert list(tiny.model.plan.weight_bits) == ["0.weight"]
    assert relative_error(tiny.model(x), model(x)) < 0.03


def test_a_factory_replaces_the_rounding_of_one_layer_type_and_takes_arguments():
    @dataclass(frozen=True)
    class Signs(LayerQuantizer):
        size: float = 1.0

        def round_weight(self, weight, bits, axis):
            return weight.sign().to(torch.int8), torch.full((weight.shape[axis],), self.size)

    quantizer = Quantizer(overrides={"8": {"bits_weights": 2, "size": 0.25}})
    quantizer.factories[nn.Linear] = lambda layer, name, bits, size=1.0: Signs(bits, size=size)
    tensors = gnnprune.quantize(convnet(), images(), quantizer=quantizer).model.program.tensors
    assert tensors["8.weight:codes"].unique().tolist() == [-1, 1]
    assert tensors["8.weight:scale"].unique().tolist() == [0.25]
    assert len(tensors["3.weight:codes"].unique()) > 100


def test_the_default_factory_can_give_a_layer_one_scale():
    tiny = gnnprune.quantize(convnet(), images(), overrides={"3": {"per_channel": False}})
    assert len(tiny.model.program.tensors["3.weight:scale"].unique()) == 1


def test_unknown_arguments_and_arguments_without_bits_are_refused():
    with pytest.raises(TypeError, match="bits_wieghts"):
        gnnprune.quantize(convnet(), images(), overrides={"3": {"bits_wieghts": 4}})
    with pytest.raises(ValueError, match="no bits"):
        Quantizer(None, None, None, {"3": {"per_channel": False}})
    with pytest.raises(ValueError, match="from 2 to 8"):
        Quantizer(overrides={"3": {"bits_weights": 9}})


YAML = """\
overrides:
  0.10:
    Bits_Weights: 4
    bits_activations: None
  layer.*: {bits_bias: null, per_channel: false}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_overrides_come_from_yaml_in_order(encoding, tmp_path):
    (tmp_path / "bits.yaml").write_text(YAML, encoding, newline="\r\n")
    assert list(read_overrides(tmp_path / "bits.yaml").items()) == [
        ("0.10", {"bits_weights": 4, "bits_activations": None}),
        ("layer.*", {"bits_bias": None, "per_channel": False}),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: {bits_weights: four}", "'a': bits_weights is a whole number"),
        ("a: {}\na: {}", "line 2: the key is repeated"),
        ("a: 4", "must map 'a' to keys"),
        ("a: [", "not valid YAML"),
        ("a: {x: !!python/name:os.system ''}", "not valid YAML"),
    ],
)
def test_mistakes_in_yaml_are_named(text, cause, tmp_path):
    (tmp_path / "bits.yaml").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_overrides(tmp_path / "bits.yaml")
