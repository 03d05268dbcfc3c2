"""Aligned widths, removed branches, and budgets that a measurement corrects."""

from dataclasses import replace

import onnx
import pytest
import torch
from torch import nn
from torchvision.models.convnext import CNBlock
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.models.vision_transformer import EncoderBlock

import gnnprune
from gnnprune.results.saved import Origin
from gnnprune.zoo.resnet import CifarResNet
from gnnprune.zoo.wrn import WideBlock
from mlbase.errors import InputError
from pruning.core.budget import Budget, UnreachableBudget
from pruning.search.choice import Choice
from pruning.search.cutting import prune_by
from pruning.search.planning import Planner, WidthRules
from pruning.stubs import stubs_in
from tests.awkward import CASES
from tests.helpers import analysed, as_if_trained, convnet, images, relative_error, run_onnx


class Tokens(nn.Module):
    def forward(self, x):
        return x.flatten(2).transpose(1, 2)


class InPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(16, 8, 1), nn.ReLU(), nn.Conv2d(8, 16, 1))

    def forward(self, x):
        x += 0.5 * torch.tanh(self.body(x))
        return x


BLOCKS = {
    "basic": lambda: [nn.ReLU(), BasicBlock(16, 16)],
    "bottleneck": lambda: [Bottleneck(16, 4, downsample=nn.Conv2d(16, 16, 1))],
    "pre-activated": lambda: [WideBlock(16, 16, 1)],
    "stochastic depth": lambda: [CNBlock(16, 0.5, 0.2)],
    "transformer": lambda: [Tokens(), EncoderBlock(2, 16, 32, 0.1, 0.1)],
    "in place": lambda: [InPlace()],
}


def around(block):
    return as_if_trained(
        nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), *BLOCKS[block](), nn.Flatten(), nn.Linear(256, 4))
    )


def without_all_branches(analysis, refit=True):
    inside = torch.stack([x.interior for x in analysis.removals.values()]).any(0)
    choice = Choice(~inside, tuple(analysis.removals))
    return prune_by(analysis, lambda _: choice, Budget("macs", 1), refits=refit)


@pytest.mark.parametrize("block", BLOCKS)
def test_a_branch_leaves_the_users_class_which_trains_and_reloads(block, tmp_path):
    analysis, x = analysed(around(block)), torch.randn(5, 3, 8, 8)
    assert len(analysis.removals) == (2 if block == "transformer" else 1)
    model, cut = without_all_branches(analysis)
    profile = gnnprune.profile(model, images(), runtime="torch")
    assert (cut.macs[1], cut.params[1]) == (profile.macs, profile.params)
    assert cut.macs[1] < cut.macs[0]
    assert not any(layer.counts.kind == "add" for layer in profile.layers)

    small = gnnprune.Pruned(model, analysis.signature, Origin(), cut, analysis.model)
    trained = gnnprune.retrain(small, images())
    trained.model.train()(x).sum().backward()
    trained.save(tmp_path)
    assert torch.equal(gnnprune.load(tmp_path, around(block))(x), trained.model.eval()(x))


def test_refit_takes_over_a_removed_branchs_constant():
    model, x = around("pre-activated"), torch.randn(8, 3, 8, 8)
    model[1].bn2.weight.data.zero_()
    model[1].bn2.bias.data.fill_(5)
    model[1].conv2 = nn.Conv2d(16, 16, 1)
    plain, refitted = (without_all_branches(analysed(model), on)[0](x) for on in (False, True))
    assert relative_error(refitted, model(x)) < 0.02 < 0.5 < relative_error(plain, model(x))


class Adding(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


@pytest.mark.parametrize(("refits", "cheaper"), [(True, "2:add:0"), (False, "3:add:0")])
def test_a_branch_is_worth_what_refit_cannot_make_up_for(refits, cheaper):
    linear = Adding(nn.Linear(6, 12), nn.Linear(12, 6))
    wavy = Adding(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 6))
    linear[1].weight.data *= 5
    wavy[0].weight.data *= 10
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), linear, wavy, nn.Linear(6, 4))
    analysis = replace(analysed(model, list(torch.randn(8, 32, 6))), refits=refits)
    least, most = sorted(analysis.branch_losses.values())
    assert analysis.branch_losses[cheaper] == least < most / 2


def with_a_faint_branch():
    model = as_if_trained(CifarResNet(2, classes=4))
    for tensor in model.layer1[1].bn2.parameters():
        tensor.data *= 1e-3
    # Without this, the distances are near the rounding error of a float.
    model.linear.weight.data *= 30
    return model


def test_the_least_useful_branch_goes_and_the_exports_keep_nothing_of_it(tmp_path):
    model, x = with_a_faint_branch(), torch.randn(3, 3, 8, 8)
    small = gnnprune.prune(model, images(), max_macs=0.85, align=16, scorer="residual")
    assert small.cut.choice.branches == ("layer1.1:add:0",)
    assert "1 residual branch(es): layer1.1.conv1" in repr(small)

    for result in (small, tiny := gnnprune.quantize(small, images(), precisions=(8,))):
        result.export_onnx(tmp_path / "model.onnx")
        kinds = [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node]
        assert (kinds.count("Conv"), kinds.count("Add"), kinds.count("Relu")) == (11, 5, 11)
        assert relative_error(run_onnx(tmp_path / "model.onnx", input=x), result.model(x)) < 0.05
    tiny.save(tmp_path)
    assert torch.equal(gnnprune.load(tmp_path, model)(x), tiny.model(x))


@pytest.mark.parametrize(
    "options", [{"keep_branches": True}, {"keep": ["layer1.1.conv2"]}, {"max_layer_ratio": 0.9}]
)
def test_a_protected_branch_stays(options):
    model = with_a_faint_branch()
    small = gnnprune.prune(model, images(), max_macs=0.85, align=16, scorer="l2", **options)
    assert "layer1.1.conv1" not in stubs_in(small.model)


def test_a_branch_whose_stubs_break_forward_stays():
    class ReadsItsLayer(InPlace):
        def forward(self, x):
            return x + self.body(x) / self.body[0].kernel_size[0]

    model = nn.Sequential(nn.Conv2d(3, 16, 1), ReadsItsLayer(), InPlace(), nn.Conv2d(16, 4, 1))
    assert [list(x.stubs) for x in analysed(model).removals.values()] == [["2.body"]]


@pytest.mark.parametrize(
    "budget", [{"ratio": 0.4}, {"max_macs": 0.5}, {"max_params": 0.5}, {"max_energy": 0.5}]
)
def test_every_kind_of_budget_is_met_at_aligned_widths(budget):
    model = convnet(24)
    small = gnnprune.prune(model, images(), align=8, scorer="fisher", **budget)
    assert small.model[0].out_channels % 8 == small.model[3].out_channels % 8 == 0
    before, after = (gnnprune.profile(m, images(), runtime="torch") for m in (model, small.model))
    kept = {
        "ratio": small.cut.channels[1] / 72,
        "max_macs": after.macs / before.macs,
        "max_params": after.params / before.params,
        "max_energy": after.energy_pj / before.energy_pj,
    }
    assert 0.35 < kept[next(iter(budget))] <= small.cut.budget.kept_fraction


@pytest.mark.filterwarnings("ignore:.*weight_norm` is deprecated")
@pytest.mark.parametrize("name", CASES)
def test_an_awkward_network_is_aligned(name):
    build, shapes = CASES[name]
    data = [(tuple(torch.randn(8, *shape[1:]) for shape in shapes), None)]
    small = gnnprune.prune(build(), data, max_macs=0.7, align=2, scorer="l2", refit=False)
    assert small.cut.macs[1] <= 0.7 * small.cut.macs[0]
    assert all(len(x.kept) % 2 == 0 or len(x.kept) == x.before for x in small.cut.layers)


def test_an_alignment_that_leaves_too_much_is_named():
    with pytest.raises(InputError, match=r"the least is 0\.\d+, at multiples of 8 channels"):
        gnnprune.prune(convnet(), images(), max_macs=0.3, align=8)


@pytest.mark.parametrize("fixed", [0.0, 0.35])
@pytest.mark.parametrize("power", [0.5, 2])
def test_measurements_correct_a_wrong_model_of_the_cost(fixed, power):
    analysis = analysed(convnet(32))
    planner, cost = Planner(analysis, torch.randn(96), WidthRules(1)), analysis.cost("macs")

    def measure(model):
        share = model[0].out_channels * model[3].out_channels / (32 * 64)
        return fixed + (1 - fixed) * share**power

    budget = Budget("latency", 0.6)
    choice = planner.within(budget, cost, measure)
    assert 0.55 < measure(prune_by(analysis, lambda _: choice, budget)[0]) == choice.achieved <= 0.6
    with pytest.raises(UnreachableBudget, match=r"the least is 0\.9"):
        planner.within(budget, cost, lambda model: 0.9)


@pytest.mark.parametrize(("ratio", "step"), [(0.49, 16), (0.86, 2)])
def test_a_ratio_gives_widths_that_run_well_unless_told_otherwise(ratio, step):
    model = convnet(96)
    aligned, free = (gnnprune.prune(model, images(), ratio=ratio, align=x) for x in (None, 1))
    before, after = free.cut.channels
    assert after == int((1 - ratio) * before)
    assert after - step <= aligned.cut.channels[1] <= after
    assert {aligned.model[index].out_channels % step for index in (0, 3)} == {0}


@pytest.mark.parametrize("ratio", [0.02, 0.125, 0.3])
def test_rounded_widths_follow_any_scores_and_stay_near_the_ratio_and_within_limits(ratio):
    model = nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2)
    )
    options = {"scorer": lambda *_: torch.arange(128.0), "max_layer_ratio": 0.4}
    cut = gnnprune.prune(model, [torch.randn(16, 4)], ratio=ratio, **options).cut
    assert 0 <= 1 - cut.channels[1] / 128 - ratio <= 0.03
    first = cut.layers[0].kept
    assert len(first) >= 39 and first == tuple(range(64 - len(first), 64))
