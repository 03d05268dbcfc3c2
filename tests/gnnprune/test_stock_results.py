"""Stock `transformers` models: cut, generating, saved, and loaded with no instance."""

import json
import sys
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from torch import nn

import gnnprune
from gnnprune import InputError
from gnnprune.portable.blueprint import Blueprint
from gnnprune.results.saved import Origin
from mlbase.io.files import read_tensors
from pruning.core.budget import Budget
from pruning.core.calibration import Calibration
from pruning.search.choice import Choice
from pruning.search.cutting import prune_by
from pruning.search.planning import Planner, WidthRules
from pruning.stubs import put_stubs, stubs_in
from tests.helpers import convnet, images, relative_error, run_onnx, same_weights
from tests.tiny_transformers import analysis_of, assert_generates_alike, batches, logits, tiny

V1 = Path(__file__).parents[1] / "formats/v1"


@cache
def deeply_cut(name):
    """Half of every family goes, and with it the first attention and the last feed-forward."""
    model, analysis = tiny(name), analysis_of(name)
    kept = torch.ones(analysis.coupling.count, dtype=torch.bool)
    for sets in analysis.coupling.families:
        kept[sets[::2]] = False
    first, _, _, last = analysis.removals
    small, cut = prune_by(analysis, lambda _: Choice(kept, (first, last)), Budget("macs", 1.0))
    origin = Origin()
    return gnnprune.Pruned(small, analysis.signature, origin, cut, model, task=analysis.task)


@pytest.fixture
def folder(tmp_path):
    deeply_cut("llama").save(tmp_path)
    return tmp_path


def edit_recipe(folder, change):
    recipe = json.loads((folder / "recipe.json").read_text())
    change(recipe)
    (folder / "recipe.json").write_text(json.dumps(recipe))


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "distilbert", "vit"])
def test_heads_units_and_sublayers_go_and_load_needs_no_instance(name, tmp_path):
    result = deeply_cut(name)
    assert {len(x.kept) / x.before for x in result.cut.layers} - {1} == {0, 0.5}
    result.save(tmp_path)
    for loaded in (gnnprune.load(tmp_path), gnnprune.load(tmp_path, tiny(name))):
        assert type(loaded) is type(result.original) and stubs_in(loaded)
        assert torch.equal(logits(loaded), logits(result.model))


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_generate_counts_tokens_though_the_first_attention_went(name, tmp_path):
    result = deeply_cut(name)
    result.save(tmp_path)
    for model in (result.model, gnnprune.load(tmp_path)):
        assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
        assert_generates_alike(model)
        assert_generates_alike(model, num_beams=2)


def test_a_removed_attention_counts_tokens_in_an_encoder_decoder():
    import transformers

    sizes = dict.fromkeys(("encoder_layers", "decoder_layers", "decoder_attention_heads"), 2)
    sizes |= dict.fromkeys(("d_model", "encoder_ffn_dim", "decoder_ffn_dim"), 16)
    config = transformers.BartConfig(vocab_size=50, init_std=0.3, **sizes)
    model = transformers.BartForConditionalGeneration(config).eval()
    put_stubs(model, {f"model.decoder.layers.0.{x}": 2 for x in ("self_attn", "encoder_attn")})
    assert_generates_alike(model, min_new_tokens=6)


def test_an_aligned_cut_removes_sublayers():
    analysis = analysis_of("gpt2")
    planner = Planner(analysis, torch.rand(analysis.coupling.count), WidthRules(align=8))
    budget = Budget("macs", 0.08)
    model, cut = prune_by(analysis, partial(planner.choose, budget), budget, refits=False)
    assert cut.stubs
    assert_generates_alike(model)


def test_branches_are_weighed_on_as_many_outputs_as_memory_should_hold(monkeypatch):
    analysis, held = analysis_of("gpt2"), {}

    class Watching(type(analysis.task)):
        def distance(self, output, reference, batch):
            held[id(reference)] = reference.logits
            return analysis.task.distance(output, reference, batch)

    monkeypatch.setattr("graphs.ir.memory._CACHE_BYTES", 1)
    watched = Calibration(analysis.program, analysis.sample, Watching())
    losses = replace(analysis, calibration=watched).branch_losses
    assert len(losses) == 4 and min(losses.values()) > 0
    assert sum(map(len, held.values())) == 2


def test_a_quantized_model_loads_with_no_instance(tmp_path):
    result = deeply_cut("distilbert")
    result.save(tmp_path / "float")
    opened, data = gnnprune.open(tmp_path / "float"), batches(result.original)
    assert opened.task_name == "classification"
    small = gnnprune.quantize(opened, data, precisions=(8,), no_reconstruction=True)
    small.save(tmp_path / "small")
    again = gnnprune.open(tmp_path / "small")
    assert torch.equal(again.model(**data[0]).logits, small.model(**data[0]).logits)
    assert "pruned and quantized" in repr(again)


def test_the_attention_the_generation_config_and_the_dtype_come_back(tmp_path):
    model = tiny("llama", attn_implementation="eager").bfloat16()
    model.generation_config.max_new_tokens = 3
    model.config.auto_map = {"AutoModel": "theirs.Model"}
    replace(deeply_cut("llama"), model=model).save(tmp_path)
    edit_recipe(tmp_path, lambda recipe: recipe.update(network={"name": "hf:some/model"}))
    loaded = gnnprune.load(tmp_path)
    assert (loaded.config._attn_implementation, loaded.dtype) == ("eager", torch.bfloat16)
    assert loaded.generation_config.max_new_tokens == 3
    assert torch.equal(logits(loaded), logits(model))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("architecture", "pipeline", "not an architecture"),
        ("architecture", "AutoModel", "not an architecture"),
        ("architecture", "os.system", "not an architecture"),
        ("switches", {"other": True}, "no switch"),
        ("implementations", {"attn_implementation": {"": "some/kernel"}}, "outside transformers"),
        ("implementations", {"attn_implementation": {"": "flash_attention_2"}}, "outside"),
        ("config", {"attn_implementation": "some/kernel"}, "names code"),
        ("config", {"text_config": {"auto_map": {"AutoModel": "theirs.Model"}}}, "names code"),
        ("config", {"hidden_size": "wide"}, "cannot be built"),
    ],
)
def test_a_recipe_cannot_name_code(folder, monkeypatch, key, value, message):
    # Were a check to fail, no model may be built from what it let through.
    monkeypatch.setattr(type(tiny("llama")), "__init__", lambda *_: pytest.fail("It was built."))
    edit_recipe(folder, lambda recipe: recipe["transformers"].update({key: value}))
    with pytest.raises(InputError, match=message):
        gnnprune.load(folder)


def test_without_transformers_load_says_what_to_install(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match="extra hf: pip install transformers"):
        gnnprune.load(folder)


def test_only_what_the_config_builds_counts_as_stock():
    model = tiny("bert")
    bare = type(model.bert)(model.config, add_pooling_layer=False)
    assert Blueprint.of(bare).build().pooler is None
    assert Blueprint.of(type("Own", (type(model),), {})(model.config)) is None
    model.bert.pooler.activation = nn.ReLU()
    assert Blueprint.of(model) is None


@pytest.mark.parametrize("kind", ["pruned", "quantized"])
def test_a_folder_of_the_first_format_opens_saves_and_exports(kind, tmp_path):
    stored, _ = read_tensors(V1 / "outputs.safetensors", "sample")
    x, opened = stored["images"], gnnprune.open(V1 / "evaluate/prune-0.7" / kind)
    opened.save(tmp_path)
    again = gnnprune.open(tmp_path)
    assert again.origin == opened.origin and again.origin.network.name == "LeNet5"
    assert again.details["pruning"] == opened.details["pruning"]
    assert torch.equal(again.model(x), opened.model(x))
    with pytest.raises(InputError, match="original network"):
        gnnprune.retrain(opened, [x])
    if kind == "quantized":
        with pytest.raises(InputError, match="quantized already"):
            gnnprune.quantize(opened, [x])
        again.export_onnx(tmp_path / "model.onnx")
        assert relative_error(run_onnx(tmp_path / "model.onnx", input=x), stored[kind]) < 0.05
        return
    gnnprune.quantize(opened, [x], precisions=(8,), no_reconstruction=True).save(tmp_path)
    assert relative_error(gnnprune.load(tmp_path)(x), stored[kind]) < 0.1


def test_your_own_class_opens_with_an_instance(tmp_path):
    result = gnnprune.prune(convnet(), images(), ratio=0.3, scorer="l2")
    result.save(tmp_path)
    with pytest.raises(InputError, match="model="):
        gnnprune.open(tmp_path)
    assert same_weights(gnnprune.open(tmp_path, convnet()).model, result.model)


def test_importing_everything_leaves_pythons_open_alone():
    names = {}
    exec("from gnnprune import *", names)
    assert "open" not in names and "open" in dir(gnnprune)
