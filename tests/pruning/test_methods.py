"""Factors, tokens and resolution, alone and under one budget."""

import copy
import math
import pickle
import re

import pytest
import timm
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torchvision.models import VisionTransformer

import gnnprune
from energy.real_macs import real_macs
from gnnprune.pipeline.prune_stage import CutRules
from gnnprune.pipeline.sample import Sample
from graphs.runtime.timing import Bench
from mlbase.batches import Batch, float_outputs
from pruning.methods.factors import decomposition
from pruning.methods.factors.modules import factors_in
from pruning.methods.tokens.folding import fold, folds_in, unfold
from pruning.search.sharing import Curve, Sharing
from tests.helpers import as_if_trained, relative_error, run_onnx

# These networks are untrained, so a cut loses much of what little they tell apart.
pytestmark = pytest.mark.filterwarnings("ignore:The .* went from", "ignore:.* stay in float")


def smooth_images(batches=4, side=32):
    noise = (torch.randn(16, 3, 4, 4) for _ in range(batches))
    return [F.interpolate(x, size=side, mode="bilinear") for x in noise]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 24, 3, 2, 1), nn.ReLU())
        self.dilated = nn.Conv2d(24, 24, 3, padding="same", dilation=2, bias=False)
        self.norm = nn.BatchNorm2d(24)
        self.strided = nn.Conv2d(24, 32, (3, 5), 2, (1, 2))
        self.head = nn.Linear(32, 5)

    def forward(self, x):
        x = self.stem(x)
        x = (x + self.norm(self.dilated(x))).relu()
        return self.head(self.strided(x).relu().mean((2, 3)))


def residual_convnet():
    return as_if_trained(Residual())


def timm_vit(**options):
    sizes = {"img_size": 32, "patch_size": 4, "embed_dim": 32, "depth": 3, "num_heads": 2}
    return timm.models.VisionTransformer(**sizes, num_classes=5, **options).eval()


def eager_vit():
    for block in (model := timm_vit()).blocks:
        block.attn.fused_attn = False
    return model


def torchvision_vit():
    model = VisionTransformer(32, 4, 3, 2, 32, 64, num_classes=5)
    nn.init.normal_(model.heads.head.weight)
    return model.eval()


def hub_vit():
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=32, patch_size=4, intermediate_size=64, **sizes)
    return transformers.ViTForImageClassification(config).eval()


class TokensFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 32, 4, 4)
        self.places = nn.Parameter(torch.randn(1, 32, 8, 8) / 10)
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(32, 2, 64) for _ in range(3)))

    def forward(self, x):
        return self.blocks((self.patches(x) + self.places).flatten(2).permute(2, 0, 1)).mean(0)


TRANSFORMERS = {
    "timm": timm_vit,
    "registers": lambda: timm_vit(reg_tokens=2),
    "pooled": lambda: timm_vit(class_token=False, global_pool="avg"),
    "eager": eager_vit,
    "torchvision": torchvision_vit,
    "hub": hub_vit,
    "tokens first": lambda: TokensFirst().eval(),
}


@torch.no_grad()
def answer(model, x):
    return float_outputs(model(x))[0]


def counted(model, x):
    return real_macs(model, Batch((x,)))


def check_is_a_result(model, small, data, folder):
    """It saves, loads, pickles, retrains, quantizes, profiles and exports."""
    x, path = smooth_images(1)[0][:3], folder / "model.onnx"
    share = counted(small.model, x) / counted(model, x)
    assert small.cut.macs[1] / small.cut.macs[0] == pytest.approx(share, rel=1e-3)
    assert small.cut.params[1] == sum(x.numel() for x in small.model.parameters())
    assert gnnprune.profile(small, data, runtime="torch").macs == pytest.approx(
        small.cut.macs[1], rel=1e-3
    )
    assert torch.equal(answer(pickle.loads(pickle.dumps(small.model)), x), answer(small.model, x))
    retrained = gnnprune.retrain(small, data)
    tiny = gnnprune.quantize(retrained, data, precisions=(8,))
    assert relative_error(answer(tiny.model, x), answer(retrained.model, x)) < 0.1
    for result, tolerance in ((retrained, 1e-3), (tiny, 0.05)):
        result.save(folder)
        assert torch.equal(answer(gnnprune.load(folder, model), x), answer(result.model, x))
        result.export_onnx(path)
        assert relative_error(run_onnx(path, input=x), answer(result.model, x)) < tolerance


@pytest.mark.parametrize(
    "methods", ["factors", "resolution", ("channels", "factors", "resolution")], ids=str
)
def test_a_convnet_under_each_method(methods, tmp_path):
    model, data = residual_convnet(), smooth_images()
    before = copy.deepcopy(model)
    small = gnnprune.prune(model, data, max_macs=0.4, methods=methods)
    assert 0.2 < small.cut.macs[1] / small.cut.macs[0] <= 0.4
    assert relative_error(answer(small.model, data[0]), answer(model, data[0])) < 0.1
    assert torch.equal(answer(model, data[0]), answer(before, data[0]))
    check_is_a_result(model, small, data, tmp_path)


@pytest.mark.parametrize("kind", TRANSFORMERS)
@pytest.mark.parametrize("method", ["tokens", "resolution"])
def test_any_spelling_of_a_vision_transformer(kind, method):
    model, data = TRANSFORMERS[kind](), smooth_images(2)
    small = gnnprune.prune(model, data, max_macs=0.7, methods=method)
    assert counted(small.model, data[0]) <= 0.7 * counted(model, data[0])
    assert relative_error(answer(small.model, data[0]), answer(model, data[0])) < 0.3


@pytest.mark.parametrize("kind", ["pooled", "torchvision", "hub"])
def test_a_transformer_under_every_method_at_once(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("pruning.search.sharing.Sharing.divide", equal_shares)
    model, data = TRANSFORMERS[kind](), smooth_images()
    small = gnnprune.prune(model, data, max_macs=0.15, methods="all")
    assert {x.method for x in small.cut.savings} == {"channels", "factors", "tokens", "resolution"}
    check_is_a_result(model, small, data, tmp_path)


def equal_shares(sharing, depth, trial):
    return dict.fromkeys(sharing.curves, depth / len(sharing.curves))


def test_a_kernel_of_low_rank_is_found_whatever_its_geometry():
    class Signals(nn.Module):
        def __init__(self):
            super().__init__()
            self.filters = nn.Conv1d(16, 32, 5, stride=2, dilation=2, padding=3)
            self.mixer = nn.Linear(32, 48)

        def forward(self, x):
            return self.mixer(self.filters(x).relu().mT)

    model, data = Signals().eval(), [torch.randn(32, 16, 40) for _ in range(4)]
    with torch.no_grad():
        parts = (torch.randn(size, 3) for size in (32, 16, 5))
        model.filters.weight.copy_(torch.einsum("or,ir,kr->oik", *parts))
        model.mixer.weight.copy_(torch.randn(48, 2) @ torch.randn(2, 32))
    small = gnnprune.prune(model, data, max_macs=0.4, methods="factors")
    assert factors_in(small.model) == ["filters", "mixer"]
    x = torch.randn(4, 16, 57)
    assert relative_error(answer(small.model, x), answer(model, x)) < 0.02


def test_over_relaxed_sweeps_fit_a_kernel_as_well_as_twice_as_many_plain_ones(monkeypatch):
    parts = torch.randn(24, 96) * 0.96 ** torch.arange(96), torch.randn(24, 96), torch.randn(9, 96)
    kernel = torch.einsum("or,ir,kr->oik", *parts)
    whitened = decomposition.Whitened(kernel, tuple(map(torch.eye, kernel.shape)))
    error = whitened.fit(48, 20, 0)[1]
    monkeypatch.setattr(decomposition, "_OVER_RELAXATION", 1)
    assert error < whitened.fit(48, 40, 0)[1]


def test_a_layer_whose_weight_forward_reads_stays_whole():
    class Reads(Residual):
        def forward(self, x):
            return super().forward(x.to(self.strided.weight.dtype))

    small = gnnprune.prune(Reads().eval(), smooth_images(), max_macs=0.6, methods="factors")
    assert "dilated" in factors_in(small.model) and "strided" not in factors_in(small.model)


def test_a_kept_layer_is_not_factored():
    options = {"max_macs": 0.8, "methods": "factors", "keep": ["dilated"]}
    small = gnnprune.prune(residual_convnet(), smooth_images(), **options)
    assert "dilated" not in factors_in(small.model)


def test_a_result_keeps_the_models_type_and_mode_and_can_be_cut_again(tmp_path):
    model, data = residual_convnet().double().train(), smooth_images()
    small = gnnprune.prune(model, data, max_macs=0.7, methods="factors")
    assert {x.dtype for x in small.model.parameters()} == {torch.float64}
    assert all(part.training for part in small.model.modules())
    smaller = gnnprune.prune(small, data, max_macs=0.6, methods=("channels", "factors"))
    smaller.save(tmp_path)
    x = data[0].double()
    for instance in (model, small.model):
        loaded = gnnprune.load(tmp_path, instance)
        assert torch.equal(answer(loaded, x), answer(smaller.model.eval(), x))


def test_balanced_ranges_keep_a_small_channel_through_8_bits():
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 4, 1))
    with torch.no_grad():
        sizes = torch.logspace(0, 3, 8)
        model[0].weight *= sizes.view(-1, 1, 1, 1)
        model[2].weight /= sizes.view(1, -1, 1, 1)
    tiny = gnnprune.quantize(model, data := smooth_images(), precisions=(8,))
    assert not tiny.quantization.kept
    assert relative_error(answer(tiny.model, data[0]), answer(model, data[0])) < 0.04


def test_twins_fold_into_each_other_and_unfold_again():
    distinct, copies = torch.randn(2, 4, 16), torch.tensor([0, 1, 1, 2, 3, 3, 3, 0])
    x = distinct[:, copies]
    folded, sizes = fold(x, torch.ones(2, 8), torch.rand(2, 8) + 0.5, 4)
    assert sizes.sort().values.tolist() == [[1, 2, 2, 3]] * 2
    torch.testing.assert_close(unfold(folded, sizes, 8).sort(1).values, x.sort(1).values)


@pytest.mark.parametrize("kind", TRANSFORMERS)
def test_folding_equal_tokens_changes_nothing(kind):
    """That holds only if attention and pooling allow for the sizes."""
    model = TRANSFORMERS[kind]()
    small = gnnprune.prune(model, smooth_images(2), max_macs=0.8, methods="tokens").model
    for network in (model, small):
        for name, table in network.named_parameters():
            table.data *= not any(word in name for word in ("pos", "places"))
    # Three kinds of patch, in unequal numbers.
    x = torch.randn(2, 3, 3, 1)[:, :, [0] * 4 + [1] * 8 + [2] * 20].expand(-1, -1, -1, 32)
    assert folds_in(small)
    assert relative_error(answer(small, x), answer(model, x)) < 1e-4


def test_a_stock_model_opens_without_an_instance_and_is_not_portable(tmp_path, monkeypatch):
    monkeypatch.setattr("pruning.search.sharing.Sharing.divide", equal_shares)
    small = gnnprune.prune(hub_vit(), data := smooth_images(2), max_macs=0.2, methods="all")
    small.save(tmp_path)
    assert torch.equal(answer(gnnprune.load(tmp_path), data[0]), answer(small.model, data[0]))
    folded = gnnprune.prune(hub_vit(), data, max_macs=0.8, methods="tokens")
    with pytest.raises(gnnprune.InputError, match="cannot state this cut"):
        folded.save_pretrained(tmp_path / "stock")


def segmenter():
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 2, 1))


def token_writer():
    return timm_vit(global_pool="")


def rotary():
    sizes = {"img_size": 32, "patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 2}
    model = timm.models.Eva(**sizes, use_rot_pos_emb=True, num_classes=5)
    for weight in (x for x in model.parameters() if x.ndim == 2):
        nn.init.normal_(weight, std=0.3)
    return model.eval()


@pytest.mark.parametrize(
    ("build", "options", "reason"),
    [
        (residual_convnet, {"methods": "tokens"}, "no stack of blocks"),
        (token_writer, {"methods": "tokens"}, "an axis of tokens"),
        (rotary, {"methods": "tokens"}, "each token's place"),
        (segmenter, {"methods": "resolution"}, "follows the image's size"),
        (hub_vit, {"methods": "factors", "portable": True}, "stock code"),
        (segmenter, {"methods": "factor"}, "Did you mean factors"),
        (segmenter, {"methods": ()}, "methods= takes"),
        (residual_convnet, {"methods": "resolution", "max_macs": 0.01}, "the least is 0.2"),
        (residual_convnet, {"methods": "factors", "max_macs": None, "ratio": 0.5}, "counts chan"),
        (timm_vit, {"methods": "tokens", "max_macs": None, "max_params": 0.9}, "the least is 1"),
    ],
)
def test_a_named_method_that_cannot_apply_is_refused(build, options, reason):
    with pytest.raises(gnnprune.InputError, match=reason):
        gnnprune.prune(build(), smooth_images(1), **{"max_macs": 0.8, **options})


def test_inspect_and_the_result_say_what_applies_and_what_it_saved():
    model, data = residual_convnet(), smooth_images()
    found = gnnprune.inspect(model, data)
    assert [name for name, reason in found.methods.items() if reason] == ["tokens"]
    assert "tokens: does not apply, since it has no stack" in str(found)
    small = gnnprune.prune(model, data, max_macs=0.5, methods="all")
    assert "Passed over tokens: it has no stack" in str(small)
    saved = sum(x.macs for x in small.cut.savings)
    assert saved == pytest.approx(small.cut.macs[0] - small.cut.macs[1], rel=0.01)
    factored = gnnprune.prune(model, data, max_macs=0.5, methods="factors")
    assert re.search(r"dilated +factors +[\d,]+ +rank \d+", str(factored))


@pytest.mark.parametrize("budget", ["max_params", "max_energy", "max_latency"])
def test_every_kind_of_budget_is_shared(budget, monkeypatch):
    monkeypatch.setattr("pruning.search.sharing.Sharing.divide", equal_shares)
    # Time is taken to follow the MACs, so that no clock decides the test.
    monkeypatch.setattr("graphs.runtime.latency._time_in_torch", lambda probe, _: probe.macs / 1e6)
    monkeypatch.setattr(Bench, "stopwatch", mac_clock)
    model = residual_convnet()
    options = {budget: 0.2} | ({"runtime": "torch"} if budget == "max_latency" else {})
    small = gnnprune.prune(model, smooth_images(), methods="all", **options)
    assert 0.1 < (small.achieved or small.cut.params[1] / small.cut.params[0]) <= 0.2
    assert small.cut.choice.plans["factors"]
    # Parameters fall with the square of the width, so layers this narrow are cheaper whole.
    assert bool(factors_in(small.model)) == (budget != "max_params")


def mac_clock(bench, model, signature):
    macs = real_macs(model, signature.example.resized(1))
    return lambda: macs / 1e6


def trials_of(**slopes):
    """Each method's distance is its slope times its depth squared."""

    def trial(depths):
        trial.count += 1
        return sum(depths.values()), sum(slopes[name] * x**2 for name, x in depths.items())

    trial.count = 0
    return trial


def test_a_budget_is_divided_at_one_rate_of_damage_and_later_ones_reuse_the_trials():
    sharing, trial = Sharing({name: Curve(10.0) for name in "abc"}), trials_of(a=1, b=3, c=100)
    depths = sharing.divide(0.8, trial)
    assert depths == pytest.approx({"a": 0.6, "b": 0.2}, abs=0.03)
    made = trial.count
    assert sharing.divide(0.85, trial) == depths and trial.count == made <= 8


def test_with_its_time_used_up_a_division_follows_each_methods_first_trial():
    sharing = Sharing({name: Curve(10.0) for name in "abc"}, seconds=0)
    trial = trials_of(a=1, b=2, c=100)
    assert sharing.divide(0.9, trial) == pytest.approx({"a": 0.6, "b": 0.3}, abs=0.03)
    assert sharing.divide(0.3, trial) == pytest.approx({"a": 0.2, "b": 0.1}, abs=0.01)
    assert trial.count == 3


def test_a_method_with_few_plans_takes_a_whole_step():
    curves = {"sizes": Curve(1.0, [0.3, 1.0]), "channels": Curve(10.0)}
    trial = trials_of(sizes=1, channels=1)
    depths = Sharing(curves).divide(
        0.8, lambda x: trial({name: curves[name].reached(own) for name, own in x.items()})
    )
    assert depths == pytest.approx({"sizes": 0.3, "channels": 0.5}, abs=0.02)


def test_a_mixture_that_measures_worse_gives_way_to_the_best_single_method():
    def trial(depths):
        reached, distance = trials_of(a=1, b=2)(depths)
        return reached, distance * len(depths) ** 2

    assert Sharing({name: Curve(10.0) for name in "ab"}).divide(0.8, trial) == {"a": 0.8}


def test_a_mixture_that_is_barely_better_is_taken_only_if_a_trial_shows_it():
    for seconds, taken in ((math.inf, {"a", "b"}), (0, {"a"})):
        sharing = Sharing({name: Curve(10.0) for name in "ab"}, seconds)
        assert sharing.divide(0.8, trials_of(a=1, b=4.5)).keys() == taken


@pytest.mark.parametrize(("passes", "is_rushed"), [(7000, True), (9000, False)])
def test_a_search_with_little_time_takes_the_methods_that_need_no_statistics(
    passes, is_rushed, monkeypatch
):
    monkeypatch.setattr("pruning.methods.channels.analysis._affordable_passes", lambda *_: passes)
    model, rules = residual_convnet(), CutRules(seconds=60).using("all", "drop")
    found = rules.analyse(model, Sample.draw(model, smooth_images(), 64))
    assert set(found.methods) == ({"resolution"} if is_rushed else {"resolution", "factors"})
    assert found.removes_channels != is_rushed
    assert ("time limit" in found.passed_over.get("channels", "")) == is_rushed


def test_what_channels_can_reach_includes_their_branches(monkeypatch):
    seen = []
    monkeypatch.setattr(
        "pruning.search.planning.Sharing", lambda x, _: seen.append(x) or Sharing(x)
    )
    options = {"max_macs": 0.8, "align": 64, "methods": ["channels", "resolution"]}
    gnnprune.prune(residual_convnet(), smooth_images(), **options)
    # No width can move, and the branch has 59% of the MACs.
    assert math.exp(-seen[0]["channels"].deepest) == pytest.approx(0.41, abs=0.03)


def test_all_methods_reach_as_deep_as_channels_alone():
    model = nn.Sequential(
        nn.Conv2d(3, 64, 4, 4), nn.SiLU(), nn.Conv2d(64, 64, 1), nn.SiLU(), nn.Conv2d(64, 16, 1)
    )
    for methods in ("channels", "all"):
        cut = gnnprune.prune(model, smooth_images(), max_macs=0.02, methods=methods).cut
        assert cut.macs[1] <= 0.02 * cut.macs[0]


@pytest.mark.parametrize("methods", ["resolution", ("resolution", "factors")])
def test_smaller_images_leave_the_outputs_their_size(methods, monkeypatch):
    class Summed(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Conv2d(3, 64, 4, 4), nn.Linear(64, 1200)

        def forward(self, x):
            return self.head(self.body(x).relu().sum((2, 3)))

    monkeypatch.setattr("pruning.search.sharing.Sharing.divide", equal_shares)
    model, x = Summed(), smooth_images(1)[0]
    options = {"max_macs": 0.5, "methods": methods, "keep": ["body"]}
    bare, fitted = (
        gnnprune.prune(model, smooth_images(), **options, refit=refit) for refit in (False, True)
    )
    assert relative_error(answer(bare.model, x), answer(model, x)) > 0.3
    assert relative_error(answer(fitted.model, x), answer(model, x)) < 0.1
    assert ("head" in factors_in(fitted.model)) == ("factors" in methods)
