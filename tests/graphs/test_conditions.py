"""Where forward branches on a size, a file and a quantized module refuse the other side."""

import pytest
import torch
import transformers
from torch import nn

import gnnprune
from graphs.ir.signature import Signature
from graphs.runtime.onnx_files import Runtime
from mlbase.batches import Batch
from tests.graphs.networks import Net, assert_file_equals, mlp, pruned, quantized, run_file
from tests.helpers import relative_error

# By name: the test, and the samples and steps on the example's side of it and on the other.
BRANCHES = {
    "long": (lambda x: x.shape[1] > 128, [(1, 1), (3, 128)], [(3, 129)]),
    "far": (lambda x: x.shape[1] >= 100_000, [(1, 99_999)], [(1, 100_000)]),
    "short": (lambda x: x.shape[1] < 5, [(1, 5), (2, 300)], [(2, 4), (2, 1)]),
    "one step": (lambda x: x.shape[1] == 1, [(1, 2)], [(2, 1)]),
    "one length": (lambda x: x.shape[1] == 77, [(2, 76), (2, 78)], [(2, 77)]),
    "odd": (lambda x: x.shape[1] % 2, [(2, 70)], [(2, 71)]),
    "batch": (lambda x: x.shape[0] > 50, [(50, 3)], [(51, 3)]),
    "len": (lambda x: len(x) > 50, [(50, 3)], [(51, 3)]),
    "product": (lambda x: x.shape[0] * x.shape[1] / 8 > 125, [(10, 100)], [(11, 100), (1, 1001)]),
}


def branching(test):
    return Net(lambda net, x: -net.body(x) if test(x) else net.body(x), body=mlp(4, 32, 3))


def sequences(*sizes):
    return torch.randn(*sizes, 4)


def export(model, path, **options):
    Runtime.write(model, Signature.of([Batch((sequences(4, 20),))]), path, **options)


@pytest.mark.parametrize("name", BRANCHES)
def test_a_file_refuses_the_other_side(name, tmp_path):
    (test, inside, outside), path = BRANCHES[name], tmp_path / "model.onnx"
    with pytest.warns(UserWarning, match=r"model.onnx needs .*input.shape"):
        export(model := branching(test), path)
    for sizes in inside:
        assert_file_equals(path, model, (sequences(*sizes),))
    for sizes in outside:
        with pytest.raises(Exception, match=r"This file needs .*input.shape"):
            run_file(path, sequences(*sizes))


@pytest.mark.parametrize("name", ["long", "one step", "len"])
def test_a_quantized_result_refuses_it_once_it_is_opened_again(name, tmp_path):
    test, inside, outside = BRANCHES[name]
    quantized(model := branching(test), [sequences(16, 20)]).save(tmp_path / "saved")
    opened, x = gnnprune.open(tmp_path / "saved", model), sequences(*inside[-1])
    assert relative_error(opened.model(x), model(x)) < 0.05
    with pytest.raises(gnnprune.InputError, match="was captured where"):
        opened.model(sequences(*outside[0]))
    with pytest.warns(UserWarning, match="needs"):
        opened.export_onnx(tmp_path / "model.onnx")
    with pytest.raises(Exception, match="This file needs"):
        run_file(tmp_path / "model.onnx", sequences(*outside[0]))


def test_a_size_that_a_slice_caps_is_never_wrong():
    def forward(net, x):
        recent = net.body(x)[:, -64:]
        return recent.sum(1) / recent.shape[1]

    tiny = quantized(Net(forward, body=mlp(4, 32, 3)), [sequences(16, 20)])
    with pytest.raises(gnnprune.InputError, match="64"):
        tiny.model(sequences(2, 200))


def test_a_file_that_is_not_checked_refuses_it_too(tmp_path):
    with pytest.warns(UserWarning, match=r"needs input.shape\[0\] <= 50"):
        export(branching(BRANCHES["batch"][0]), tmp_path / "model.onnx", check=False)


@pytest.mark.filterwarnings("error:model.onnx")
def test_a_branch_that_changes_nothing_refuses_nothing(tmp_path):
    def forward(net, x):
        assert x.shape[1] <= 512
        return net.body(x) if x.shape[1] in (1, 32) else net.body(x.flip(1)).flip(1)

    export(model := Net(forward, body=nn.Linear(4, 3)), tmp_path / "model.onnx")
    for steps in (1, 32):
        assert_file_equals(tmp_path / "model.onnx", model, (sequences(2, steps),))


@pytest.mark.filterwarnings("error:model.onnx")
def test_a_language_models_file_takes_one_token(tmp_path):
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, use_cache=False)
    ids = torch.randint(50, (2, 8))
    example = Batch((), {"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    Runtime.write(
        transformers.GPT2LMHeadModel(config), Signature.of([example]), tmp_path / "model.onnx"
    )
    assert run_file(tmp_path / "model.onnx", ids[:, :1], ids[:, :1] ** 0)[0].shape == (2, 1, 50)


@pytest.mark.parametrize("stage", [pruned, quantized])
def test_data_on_both_sides_gives_a_module_for_both(stage, tmp_path):
    model = branching(lambda x: x.shape[1] > 16)
    result = stage(model, [sequences(8, steps) for steps in (8, 10, 12, 14, 16, 24)])
    for x in (sequences(2, 9), sequences(2, 30)):
        assert relative_error(result.model(x), model(x)) < 0.3
    with pytest.warns(UserWarning, match=r"needs input.shape\[1\] > 16"):
        result.export_onnx(tmp_path / "model.onnx")
    assert_file_equals(tmp_path / "model.onnx", result.model, (x,), 0.02)


@pytest.mark.filterwarnings("error:model.onnx")
def test_a_quantized_module_refuses_to_grow_an_axis_of_one_that_it_holds(tmp_path):
    model = Net(lambda net, x: net.body(x).sum(1) / x.shape[1], body=mlp(4, 32, 3))
    tiny = quantized(model, [sequences(32, 1)])
    with pytest.raises(gnnprune.InputError, match=r"shape\[1\] == 1"):
        tiny.model(sequences(2, 5))
    tiny.export_onnx(tmp_path / "model.onnx")


def test_a_branch_on_the_data_that_matters_only_far_out_is_not_traced_away(tmp_path):
    def forward(net, x):
        return net.body(x if x.min() < 0 else x.clamp(max=20))

    model, x = Net(forward, body=mlp(4, 32, 3)), sequences(2, 20).abs() + 20
    with pytest.raises(gnnprune.InputError, match=r"depends on the data \(at test_conditions.py"):
        export(model, tmp_path / "model.onnx")
    with pytest.warns(UserWarning, match="only its parts"):
        quantized(model, [x - 21])
