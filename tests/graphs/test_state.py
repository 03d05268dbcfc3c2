"""State between calls stays in the module and out of files, and caches survive saving."""

import copy
from collections import deque
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn

import gnnprune
from graphs.ir.signature import Signature
from graphs.runtime.onnx_files import Runtime
from mlbase.batches import Batch
from tests.graphs.networks import Net, assert_file_equals, mlp, pruned, quantized
from tests.helpers import relative_error, same_weights

STAGES = pytest.mark.parametrize("stage", [pruned, quantized])


def in_place(net, x):
    y = net.body(x + net.kept)
    net.kept.data.copy_(x[0])
    return y


def rebound(net, x):
    y = net.body(x if net.kept is None else x + net.kept)
    net.kept = y[0]
    return y


def in_an_object(net, x):
    y = net.body(x + net.kept.last)
    net.kept.last = x[0]
    return y


def delayed(net, x):
    net.kept.append(x[0])
    return net.body(x + net.kept.popleft())


def counted(net, x):
    net.kept += 1
    return net.body(x) * (2 if net.kept > 500 else 1)


STATES = {
    "buffer": (in_place, lambda: nn.Buffer(torch.zeros(4))),
    "attribute": (in_place, lambda: torch.zeros(4)),
    "parameter": (in_place, lambda: nn.Parameter(torch.zeros(4), requires_grad=False)),
    "rebound buffer": (rebound, lambda: nn.Buffer(torch.zeros(4))),
    "rebound attribute": (rebound, lambda: None),
    "object": (in_an_object, lambda: SimpleNamespace(last=0)),
    "delay": (delayed, lambda: deque(torch.zeros(9, 4))),
    "count": (counted, lambda: 0),
}


def stateful(name):
    forward, make = STATES[name]
    return Net(forward, body=mlp(4, 32, 4), kept=make())


def export(model, path, shape=(4, 4)):
    Runtime.write(model, Signature.of([Batch((torch.randn(shape),))]), path)


@pytest.mark.parametrize("name", STATES)
def test_export_names_the_state_and_writes_nothing(name, tmp_path):
    with pytest.raises(gnnprune.InputError, match="keeps state between calls, in kept"):
        export(stateful(name), tmp_path / "model.onnx")
    assert not any(tmp_path.iterdir())


@STAGES
@pytest.mark.parametrize("name", ["buffer", "attribute", "rebound buffer", "rebound attribute"])
def test_a_result_streams_as_its_original_and_is_saved_mid_stream(name, stage, tmp_path):
    model = stateful(name)
    before = copy.deepcopy(model)
    result = stage(model, [torch.rand(32, 4) for _ in range(4)])
    for own in (model, result.model):
        torch.testing.assert_close(own.kept, before.kept)
    assert same_weights(model, before)
    for x in torch.rand(3, 8, 4):
        assert relative_error(result.model(x), model(x)) < (0.4 if stage is pruned else 0.05)
    result.save(tmp_path)
    torch.testing.assert_close(gnnprune.load(tmp_path, before)(x), result.model(x))
    with pytest.raises(gnnprune.InputError, match="kept"):
        result.export_onnx(tmp_path / "model.onnx")


def test_a_cut_spares_what_only_a_second_call_reads():
    def forward(net, x):
        hidden = net.first(x) if net.last is None else net.first(x) + net.back(net.last)
        net.last = x[0]
        return net.rest(hidden.relu())

    model = Net(forward, first=nn.Linear(4, 8), back=nn.Linear(4, 8), rest=mlp(8, 64, 4), last=None)
    small = pruned(model, [torch.randn(64, 4)]).model
    assert [small(x).shape for x in torch.randn(2, 3, 4)] == [(3, 4)] * 2


def cached(net, x):
    """It caches a table that only grows, and keeps a record that nothing reads."""
    if net.length is None or x.shape[1] > net.length:
        net.length, net.table = x.shape[1], torch.arange(x.shape[1])[:, None].sin()
    net.seen, net.calls = x, net.calls + 1
    return net.body(x + net.table[: x.shape[1]])


def caching():
    return Net(cached, body=mlp(4, 32, 4), length=None, calls=0)


@pytest.mark.filterwarnings("error:model.onnx")
def test_a_cache_and_a_record_are_no_state(tmp_path):
    (model := caching())(torch.randn(1, 5, 4))
    export(model, tmp_path / "model.onnx", (4, 20, 4))
    for steps in (3, 50):
        assert_file_equals(tmp_path / "model.onnx", model, (torch.randn(2, steps, 4),))


@STAGES
@pytest.mark.parametrize("called", ["model", "instance"])
def test_a_cache_is_loaded_as_it_was_saved(called, stage, tmp_path):
    models = {"model": caching(), "instance": caching()}
    models[called](torch.randn(1, 40, 4))
    result = stage(models["model"], [torch.randn(16, 20, 4)])
    result.model(x := torch.randn(2, 30, 4))
    result.save(tmp_path)
    torch.testing.assert_close(gnnprune.load(tmp_path, models["instance"])(x), result.model(x))
    assert x.numpy().tobytes() not in (tmp_path / "model.safetensors").read_bytes()


def language_model(name, **settings):
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 4}
    tokens = {"vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(
        name, num_hidden_layers=1, initializer_range=0.15, **sizes, **tokens, **settings
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def prompts(samples, steps):
    return {"input_ids": torch.randint(3, 100, (samples, steps))}


@STAGES
def test_dynamic_rotary_scaling_is_saved_after_a_long_prompt(stage, tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    model = language_model("llama", max_position_embeddings=64, rope_parameters=rope)
    result = stage(model, [short := prompts(8, 16)])
    expected = result.model(**short).logits
    result.model(**prompts(1, 200))
    result.save(tmp_path)
    torch.testing.assert_close(gnnprune.load(tmp_path)(**short).logits, expected)


def test_a_model_that_was_called_before_it_was_quantized_loads(tmp_path):
    factors = {"short_factor": [1.0] * 4, "long_factor": [2.0, 4.0, 8.0, 16.0], "factor": 8.0}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    lengths = {"max_position_embeddings": 512, "original_max_position_embeddings": 64}
    (model := language_model("phi3", rope_parameters=rope, **lengths))(**prompts(1, 8))
    (tiny := quantized(model, [prompts(8, 16)])).save(tmp_path)
    loaded = gnnprune.load(tmp_path)
    for x in (prompts(2, 16), prompts(2, 100)):
        torch.testing.assert_close(loaded(**x)["logits"], tiny.model(**x)["logits"])
