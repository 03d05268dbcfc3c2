import pytest
import torch
from torch import nn

from gnnprune.zoo.resnet import CifarResNet
from mlbase.batches import Batch, Batches
from mlbase.optimizing.schedule import Schedule
from mlbase.tasks.kinds.outputs import Outputs
from pruning.core.budget import Budget
from pruning.recovery.ridge import RidgeRegression, Targets
from pruning.recovery.training.retraining import retrain
from pruning.recovery.training.taps import tapped
from tests.helpers import analysed, as_if_trained, convnet, images, prune_to, relative_error


@pytest.mark.parametrize("geometry", [{}, {"stride": 2, "padding": 1}, {"dilation": 2}])
def test_refit_restores_a_channel_that_is_a_copy_of_another(geometry):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 5, 3, **geometry))
    with torch.no_grad():
        model[0].weight[0], model[0].bias[0] = 2 * model[0].weight[1], 2 * model[0].bias[1]
    analysis, x = analysed(model), torch.randn(8, 3, 8, 8)
    scores = torch.ones(4).index_fill(0, analysis.coupling.axes["0.weight"][0][:1], 0)
    plain, _ = prune_to(analysis, scores, Budget("prune", 0.25), refit=False)
    refitted, _ = prune_to(analysis, scores, Budget("prune", 0.25))
    assert relative_error(plain(x), model(x)) > 0.1
    assert relative_error(refitted(x), model(x)) < 0.01


def test_refit_helps_a_residual_network_on_new_inputs():
    model, data = as_if_trained(CifarResNet(1)), images(9)
    analysis, x = analysed(model, data[1:]), data[0][0]
    scores, budget = torch.rand(analysis.coupling.count), Budget("macs", 0.5)
    plain, refitted = (prune_to(analysis, scores, budget, refit=on)[0] for on in (False, True))
    assert relative_error(refitted(x), model(x)) < 0.5 * relative_error(plain(x), model(x))


def test_channels_that_are_all_but_constant_win_no_huge_weights():
    model = convnet()
    with torch.no_grad():
        model[1].weight[:4], model[1].bias[:4] = 1e-6, 0.5
    analysis = analysed(model, keep=["3"])
    scores = torch.zeros(8).index_fill(0, analysis.coupling.axes["0.weight"][0][:4], 1)
    smaller, _ = prune_to(analysis, scores, Budget("prune", 0.5))
    assert smaller[3].weight.abs().max() < 10 * model[3].weight.abs().max()


@pytest.mark.parametrize("size", [1e-3, 1e-5])
def test_a_dead_channel_before_a_sum_stays_within_its_norms_reach(size):
    model = as_if_trained(CifarResNet(2))
    block = model.layer1[1]
    with torch.no_grad():
        # As weight decay leaves it: the norm's eps outweighs the variance.
        block.conv2.weight[0] *= size
        block.bn2.running_var[0], block.bn2.running_mean[0], block.bn2.weight[0] = size**2, 0, 3e-5
    analysis, seen = analysed(model, keep=["conv1"]), []
    small, _ = prune_to(analysis, torch.rand(analysis.coupling.count), Budget("macs", 0.5))
    norm = small.layer1[1].bn2
    norm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][:, 0]))
    small(torch.randn(16, 3, 8, 8))
    assert (seen[0] - norm.running_mean[0]).std() < 10 * (norm.running_var[0] + norm.eps).sqrt()


def test_a_channel_is_refitted_however_large_the_variance_that_its_norm_divides_out():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 5, 3), nn.BatchNorm2d(5))
    with torch.no_grad():
        model[0].weight[0], model[0].bias[0] = 2 * model[0].weight[1], 2 * model[0].bias[1]
        model[2].weight[0] *= 1e3
        model[3].running_var[0] *= 1e6
    analysis, x = analysed(model.eval()), torch.randn(8, 3, 8, 8)
    scores = torch.ones(4).index_fill(0, analysis.coupling.axes["0.weight"][0][:1], 0)
    refitted, _ = prune_to(analysis, scores, Budget("prune", 0.25))
    assert relative_error(refitted(x)[:, 0], model(x)[:, 0]) < 0.01


def test_retraining_without_labels_moves_towards_the_original():
    model = nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 3))
    data, x = list(torch.randn(8, 32, 6)), torch.randn(64, 6)
    smaller, _ = prune_to(analysed(model, data), torch.rand(32), Budget("prune", 0.5), refit=False)
    trained = retrain(
        smaller, model, Batches(data), Batch((x,)), Schedule(10, 0.02), task=Outputs()
    )
    assert relative_error(trained(x), model(x)) < 0.5 * relative_error(smaller(x), model(x))


def test_a_target_behind_a_relu_may_be_any_negative_value():
    x, truth = torch.randn(2048, 4), torch.randn(4, 1)
    y = (x @ truth).clamp_min(0)
    low, held_out = y.masked_fill(y == 0, -torch.inf), torch.arange(2048) % 8 == 0

    def fit(bound):
        regression = RidgeRegression(with_bias=True)
        regression.add(x, Targets(y, bound, y, torch.ones(1)), held_out)
        return regression.solve(variance=1)

    plain, relaxed = fit(y), fit(low)
    assert relative_error(relaxed.weights, truth) < 0.5 * relative_error(plain.weights, truth)


@pytest.mark.parametrize(
    "reader",
    [
        lambda: nn.ConvTranspose2d(4, 5, 3, stride=2, padding=1, output_padding=1),
        lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 5, 3)),
        lambda: nn.utils.parametrizations.weight_norm(nn.ConvTranspose2d(4, 5, 2)),
    ],
)
def test_transposed_and_normalised_weights_are_refitted(reader):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), reader())
    with torch.no_grad():
        model[0].weight[0], model[0].bias[0] = 2 * model[0].weight[1], 2 * model[0].bias[1]
    analysis, x = analysed(model), torch.randn(8, 3, 8, 8)
    scores = torch.ones(4).index_fill(0, analysis.coupling.axes["0.weight"][0][:1], 0)
    assert relative_error(prune_to(analysis, scores, Budget("prune", 0.25))[0](x), model(x)) < 0.01


def test_taps_compare_each_blocks_kept_channels_and_leave_no_hook():
    model = as_if_trained(CifarResNet(1, classes=4))
    analysis, x = analysed(model), torch.randn(4, 3, 8, 8)
    small, cut = prune_to(analysis, torch.rand(analysis.coupling.count), Budget("prune", 0.4))
    with tapped(small, model, cut.taps) as errors:
        model(x), small(x)
    kept = next(layer.kept for layer in cut.layers if layer.layer == "layer1.0.conv2")
    wanted, actual = (m.layer1(m.bn1(m.conv1(x)).relu()) for m in (model, small))
    assert len(kept) < 16
    assert [tap.module for tap in cut.taps] == ["layer1.0", "layer2.0", "layer3.0"]
    assert errors[0].item() == pytest.approx(relative_error(actual, wanted[:, kept]) ** 2, 1e-4)
    assert not any(part._forward_hooks for part in (*model.modules(), *small.modules()))


def test_a_run_shorter_than_its_warm_up_stays_below_the_peak_rate():
    schedule = Schedule(1, 1.0, least_warm_up=100)
    assert [schedule.rate(0, 0.15, steps) for steps in (20, 1000)] == pytest.approx([0.03, 1])


@pytest.mark.parametrize(
    ("arrange", "shape"),
    [(lambda x: x[None], (4, 32, 6)), (lambda x: x.flatten(0, 1), (1, 1, 200, 6))],
)
def test_refit_finds_rows_to_judge_on_whatever_the_first_axis_holds(arrange, shape):
    class Arranged(nn.Sequential):
        def forward(self, x):
            return super().forward(arrange(x))

    model, data = Arranged(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 3)), list(torch.randn(shape))
    analysis, scores, x = analysed(model, data), torch.rand(32), torch.randn(shape[1:])
    cuts = (prune_to(analysis, scores, Budget("prune", 0.5), refit=on)[0] for on in (False, True))
    plain, refitted = (relative_error(cut(x), model(x)) for cut in cuts)
    assert refitted < 0.5 * plain
