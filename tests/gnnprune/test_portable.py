"""Cuts that a model's own config states, which `from_pretrained` opens."""

import subprocess
import sys
from dataclasses import replace
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

import gnnprune
from gnnprune import InputError
from gnnprune.pipeline.prune_stage import CutRules, Deployment, PruneStage
from gnnprune.pipeline.scoring import find_scorer
from gnnprune.portable.blueprint import Blueprint
from gnnprune.portable.fields import DepthField, find_fields
from mlbase.modules import count_parameters
from pruning.core.budget import Budget, UnreachableBudget
from pruning.methods.channels.protection import Protection
from pruning.search.planning import WidthRules
from tests.helpers import convnet, images, relative_error, run_onnx, same_weights
from tests.tiny_transformers import analysis_of, assert_generates_alike, batches, logits, tiny

WITHOUT_GNNPRUNE = """
import sys
sys.modules.update(dict.fromkeys(["gnnprune", "pruning", "graphs", "mlbase"]))
import transformers
from safetensors.torch import load_file, save_file
for folder in sys.argv[1:]:
    [name] = transformers.AutoConfig.from_pretrained(folder).architectures
    model, notes = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not any(notes.values()), notes
    save_file({"logits": model(**load_file(folder + ".in")).logits.detach()}, folder + ".out")
"""


@cache
def stage_for(name, portable=True, **rules):
    rules = CutRules(find_scorer("l2"), WidthRules(**rules), portable=portable)
    return PruneStage(analysis_of(name), rules, Deployment())


@cache
def halved(name):
    return stage_for(name).run(Budget("macs", 0.45))


@torch.no_grad()
def padded_llama():
    """Its first layer does nothing, nor do the first half of the other's heads and units."""
    model = tiny("llama")
    for layer, idle in zip(model.model.layers, (1, 0.5), strict=True):
        for weight in (layer.self_attn.o_proj.weight, layer.mlp.down_proj.weight):
            weight[:, : int(idle * weight.shape[1])] = 0
    return model


@cache
def trimmed_llama():
    model, sizes = padded_llama(), {"num_attention_heads": 2, "num_key_value_heads": 1}
    needed = tiny("llama", 1, head_dim=8, intermediate_size=32, **sizes)
    fraction = count_parameters(needed) / count_parameters(model)
    result = gnnprune.prune(model, batches(model), max_params=fraction, portable=True)
    assert same_weights(model, padded_llama())
    assert model.config.to_dict() == padded_llama().config.to_dict()
    return result


def test_the_width_the_heads_and_the_layer_that_do_nothing_go():
    result = trimmed_llama()
    assert result.config_changes == {
        "intermediate_size": (64, 32),
        "num_attention_heads": (4, 2),
        "num_key_value_heads": (2, 1),
        "num_hidden_layers": (2, 1),
    }
    assert "num_hidden_layers from 2 to 1" in repr(result) and "model.layers.0." in repr(result)
    assert relative_error(logits(result.model), logits(padded_llama())) < 1e-3
    assert_generates_alike(result.model)


def test_from_pretrained_opens_it_in_a_process_without_gnnprune(tmp_path):
    results = {"llama": trimmed_llama(), **{name: halved(name) for name in ("bert", "vit")}}
    for name, result in results.items():
        result.save_pretrained(tmp_path / name)
        save_file(batches(result.model)[0], tmp_path / f"{name}.in")
        assert {file.suffix for file in (tmp_path / name).iterdir()} == {".json", ".safetensors"}
    subprocess.run([sys.executable, "-c", WITHOUT_GNNPRUNE, *results], cwd=tmp_path, check=True)
    for name, result in results.items():
        theirs = load_file(tmp_path / f"{name}.out")["logits"]
        torch.testing.assert_close(theirs, logits(result.model))
        assert result.cut.params[1] == count_parameters(result.model)


@pytest.mark.parametrize("kind", ["macs", "params", "prune"])
def test_a_counted_budget_is_met_to_the_last_unit(kind):
    budget = Budget(kind, 0.2 if kind == "prune" else 0.85)
    result = stage_for("bert", keep_branches=True).run(budget)
    before, after = getattr(result.cut, "channels" if kind == "prune" else kind)
    whole, left = result.config_changes["intermediate_size"]
    assert 0 <= budget.limit(before) - after < (before - after) / (whole - left)


def test_align_and_the_users_limits_hold():
    analysis = analysis_of("gpt2")
    limits = Protection.of(analysis.model, (), {r"transformer\.h\.\d\.mlp": 0.45})
    coupling = limits.apply(analysis.program, analysis.coupling)
    capped = replace(analysis, coupling=coupling, protected=limits.layers)
    stage = replace(stage_for("gpt2", align=8), analysis=capped)
    assert stage.run(Budget("macs", 0.85)).config_changes == {"n_inner": (64, 40)}
    with pytest.raises(UnreachableBudget, match="only n_inner"):
        stage.check(Budget("macs", 0.75))


def test_fields_are_found_whatever_they_are_called():
    def fields(model):
        return {field.path[-1]: field for field in find_fields(Blueprint.of(model))}

    assert fields(tiny("gpt2", n_inner=None))["n_inner"].value == 128
    depth = fields(tiny("qwen3", eos_token_id=[3, 4]))["num_hidden_layers"]
    assert isinstance(depth, DepthField) and list(depth.lists) == [("layer_types",)]


def test_it_is_retrained_saved_opened_quantized_and_exported(tmp_path):
    data = batches(tiny("vit"))
    result = gnnprune.retrain(halved("vit"), data)
    assert "num_hidden_layers" in result.config_changes
    result.save(tmp_path / "saved")
    for instance in (None, tiny("vit")):
        opened = gnnprune.open(tmp_path / "saved", instance)
        assert torch.equal(logits(opened.model), logits(result.model))
        opened.save_pretrained(tmp_path / "stock")
    with pytest.raises(InputError, match="would overwrite"):
        result.save_pretrained(tmp_path / "saved")
    small = gnnprune.quantize(result, data, precisions=(8,), no_reconstruction=True)
    small.export_onnx(tmp_path / "model.onnx")
    assert relative_error(run_onnx(tmp_path / "model.onnx", **data[0]), logits(result.model)) < 0.2
    with pytest.raises(InputError, match="float model"):
        small.save_pretrained(tmp_path / "stock")


def test_what_it_cannot_do_is_refused(tmp_path):
    with pytest.raises(InputError, match="Sequential is not one"):
        gnnprune.prune(convnet(), images(), max_macs=0.5, portable=True)
    with pytest.raises(InputError, match="not of time"):
        gnnprune.prune(tiny("bert"), [], max_latency=0.5, portable=True)
    with pytest.raises(UnreachableBudget, match=r"the least is 0\.\d+, .* intermediate_size"):
        stage_for("bert").check(Budget("macs", 0.05))
    free = stage_for("bert", portable=False).run(Budget("macs", 0.5))
    with pytest.raises(InputError, match="portable=True"):
        free.save_pretrained(tmp_path / "stock")
    assert not (tmp_path / "stock").exists()
    with pytest.raises(InputError, match="other sizes than its config"):
        gnnprune.prune(free, [], max_macs=0.5, portable=True)
