import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models import DenseNet

from gnnprune.zoo.lenet import LeNet5
from gnnprune.zoo.resnet import CifarResNet
from gnnprune.zoo.wrn import WideResNet
from graphs.channels.gating import gated
from graphs.ir.runner import run
from mlbase.batches import Batch, float_outputs
from mlbase.errors import InputError
from pruning.core.budget import Budget, UnreachableBudget
from pruning.core.edits import applied
from pruning.search.choice import choose
from pruning.search.scorers import BASELINE_SCORERS
from tests.helpers import analysed, as_if_trained, convnet, images, prune_to, relative_error
from tests.tiny_transformers import batches, tiny

NETWORKS = {
    "residual streams": lambda: WideResNet(16, 1, 10, 3),
    "padded shortcuts": lambda: CifarResNet(2),
    "flatten": lambda: LeNet5(10, 3),
    "concatenation": lambda: DenseNet(4, (2, 2), 8, 2, num_classes=10),
}


@pytest.mark.parametrize("kind", NETWORKS)
def test_a_cut_network_equals_the_gated_one(kind):
    analysis = analysed(as_if_trained(NETWORKS[kind]()), images(1, shape=(3, 32, 32)))
    program, coupling = analysis.program, analysis.coupling
    kept = choose(
        torch.rand(coupling.count), coupling, analysis.cost("prune"), Budget("prune", 0.5)
    )
    smaller, batch = (
        applied(analysis.model, analysis.edits(kept)),
        Batch((torch.randn(5, 3, 32, 32),)),
    )

    masked = run(gated(program, coupling, kept), batch)
    assert relative_error(batch.feed(smaller), masked) < 1e-5
    assert relative_error(run(program, batch), masked) > 1e-2
    assert sum(p.numel() for p in smaller.parameters()) == analysis.cost("params")(kept)


@pytest.mark.parametrize("kind", ["prune", "macs", "params"])
def test_a_budget_is_met_and_no_more_is_cut_than_that_takes(kind):
    analysis = analysed(convnet(16))
    scores, cost = torch.rand(48), analysis.cost(kind)
    kept = choose(scores, analysis.coupling, cost, Budget(kind, 0.5))
    assert cost(kept) <= cost.total / 2
    assert scores[kept].min() > scores[~kept].max()
    assert cost(scores >= scores[~kept].max()) > cost.total / 2


def test_no_layer_is_emptied():
    analysis = analysed(convnet())
    model, _ = prune_to(analysis, torch.arange(24.0), Budget("prune", 0.9))
    assert (model[0].out_channels, model[3].out_channels) == (1, 1)


def test_a_budget_out_of_reach_gives_the_best_value():
    analysis = analysed(convnet())
    with pytest.raises(UnreachableBudget, match=r"the most is 0\.9166"):
        prune_to(analysis, torch.rand(24), Budget("prune", 0.95))


def test_keep_protects_layers_by_their_whole_name():
    model, _ = prune_to(analysed(convnet(), keep=["3"]), torch.rand(8), Budget("prune", 0.5))
    assert (model[0].out_channels, model[3].out_channels) == (4, 16)
    with pytest.raises(InputError, match="matches no layer"):
        analysed(convnet(), keep=["conv"])


@pytest.mark.parametrize("name", ["fisher", "l2"])
def test_a_channel_with_almost_no_weights_ranks_last(name):
    model = convnet()
    with torch.no_grad():
        model[0].weight[5] *= 1e-3
        model[3].weight[:, 5] *= 1e-3
    analysis = analysed(model)
    scores = BASELINE_SCORERS[name](analysis, analysis.price("macs"))
    assert scores.argmin() == analysis.coupling.axes["0.weight"][0][5]


def test_of_two_copies_the_residual_scorer_drops_one_and_keeps_the_other():
    model = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.Tanh(), torch.nn.Linear(4, 8))
    with torch.no_grad():
        model[0].weight[0], model[0].bias[0] = model[0].weight[1], model[0].bias[1]
        model[2].weight[:, :2] *= 4
    analysis = analysed(model, list(torch.randn(8, 32, 8)))
    price, copies = analysis.price("macs"), analysis.coupling.axes["0.weight"][0][:2].tolist()
    fisher, residual = (
        BASELINE_SCORERS[n](analysis, price).argsort() for n in ("fisher", "residual")
    )
    assert sorted(fisher[2:].tolist()) == sorted(copies)
    assert sorted(residual[[0, 3]].tolist()) == sorted(copies)


@pytest.mark.parametrize("kind", ["distilbert", "gpt2"])
def test_a_mask_gives_what_gates_of_zero_do_with_less_work(kind):
    model = tiny(kind, layers=1)
    analysis = analysed(model, batches(model, count=1, size=32))
    kept, outputs, work = torch.arange(analysis.coupling.count) % 3 == 0, [], []
    for sets in analysis.coupling.families:
        kept[sets[0]] = True
    for gates in (kept, kept.float()):
        with FlopCounterMode(display=False) as counter:
            output = run(gated(analysis.program, analysis.coupling, gates), analysis.sample[0])
        outputs.append(float_outputs(output)[0])
        work.append(counter.get_total_flops())
    assert relative_error(*outputs) < 1e-5
    assert work[0] < 0.8 * work[1]
