"""Each option changes the loss, or the optimizer, as `docs/gnn.md` says."""

import math
from dataclasses import replace

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gnn.loss import LossRecipe, ScorerLoss, temper, temperature_at
from gnnprune.pipeline.scoring import fit_scorer
from gnnprune.settings.training import ScorerSettings
from graphs.channels.gating import gated
from graphs.ir.runner import run
from mlbase.devices import seeded
from mlbase.loop import TrainingStep
from mlbase.tasks.kinds.class_scores import cross_entropy
from tests.helpers import analysed, convnet, same_weights

DEFAULT = LossRecipe("hard", "balanced", "distillation", 10, 0.1, False, False)
CLASSIC = LossRecipe("soft", "classic", "labels", 10, 0.1, False, False)
LOGITS = torch.linspace(-2, 2, 24)[torch.arange(24) * 7 % 24]


@pytest.fixture(scope="module")
def analysis():
    with seeded(0):
        # No batch norm, so that the gated network is the plain program.
        return analysed(torch.nn.Sequential(*(convnet()[i] for i in (0, 2, 3, 5, 6, 7, 8))))


def evaluate(analysis, recipe, epoch=0):
    logits = LOGITS.clone().requires_grad_()
    with seeded(0):
        terms = ScorerLoss(analysis, recipe, 9)(
            logits, analysis.sample[0], TrainingStep(epoch, 0.5)
        )
    return terms, torch.autograd.grad(terms["loss"], logits)[0]


def test_the_classic_loss_and_its_gradient_are_the_formulas(analysis):
    logits, batch = LOGITS.clone().requires_grad_(), analysis.sample[0]
    masked = run(gated(analysis.program, analysis.coupling, logits.sigmoid()), batch)
    expected = 10 * cross_entropy(masked, batch.target) + 0.1 * logits.sigmoid().sum().log2()
    terms, gradient = evaluate(analysis, CLASSIC)
    torch.testing.assert_close(terms["loss"], expected)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected, logits)[0])


@pytest.mark.parametrize("recipe", [DEFAULT, CLASSIC])
def test_each_gamma_scales_its_own_term(analysis, recipe):
    data = evaluate(analysis, replace(recipe, gamma2=0))[1]
    sparsity = evaluate(analysis, replace(recipe, gamma1=0))[1]
    both = evaluate(analysis, replace(recipe, gamma1=20, gamma2=0.3))[1]
    assert data.norm() > 0
    assert (sparsity > 0).all()
    torch.testing.assert_close(both, 2 * data + 3 * sparsity)


def test_the_solved_sparsity_weight_balances_the_data_gradient(analysis):
    data = evaluate(analysis, replace(DEFAULT, gamma2=0))[1]
    sparsity = evaluate(analysis, replace(DEFAULT, gamma1=0))[1]
    torch.testing.assert_close(sparsity.sum(), data.sum().abs())


@pytest.mark.parametrize("recipe", [DEFAULT, CLASSIC])
def test_use_steps_follows_one_term_in_each_epoch(analysis, recipe):
    for epoch in range(7):
        alone = replace(recipe, **{"gamma1" if epoch in (0, 3, 6) else "gamma2": 0})
        stepped = evaluate(analysis, replace(recipe, use_steps=True), epoch)[1]
        torch.testing.assert_close(stepped, evaluate(analysis, alone, epoch)[1])


def test_use_temp_sharpens_soft_gates_more_after_each_third(analysis):
    assert [temperature_at(epoch, 9) for epoch in range(9)] == [1, 1, 1, 2, 2, 2, 4, 4, 4]
    formula = math.exp(4 * 0.8) / (math.exp(4 * 0.8) + math.exp(4 * 0.2))
    assert float(temper(torch.tensor(0.8), 4)) == pytest.approx(formula)
    loss = ScorerLoss(analysis, replace(CLASSIC, use_temp=True), 9)
    _, gates = loss.scores_and_gates(LOGITS, TrainingStep(8, 1))
    torch.testing.assert_close(gates, temper(LOGITS.sigmoid(), 4))


def test_use_temp_changes_only_the_gradient_of_hard_gates(analysis):
    plain, plain_gradient = evaluate(analysis, DEFAULT, 8)
    sharp, sharp_gradient = evaluate(analysis, replace(DEFAULT, use_temp=True), 8)
    assert plain["data"] == sharp["data"]
    assert not torch.allclose(plain_gradient, sharp_gradient)


def test_hard_gates_are_a_real_cut_at_a_new_budget_each_step(analysis):
    loss, cost = ScorerLoss(analysis, DEFAULT, 9), analysis.cost("macs")
    cuts = torch.stack([loss.scores_and_gates(LOGITS, TrainingStep(0, 1))[1] for _ in range(20)])
    assert cuts.unique().tolist() == [0, 1]
    assert len({cost(gates) for gates in cuts}) > 4


@pytest.mark.parametrize(
    ("opt", "kind", "drops"),
    [("adam", "Adam", [0] * 10), ("sgd", "SGD", [0, 0, 0, 1, 1, 1, 2, 2, 3, 3])],
)
def test_opt_chooses_the_optimizer_and_its_schedule(analysis, opt, kind, drops):
    steps = []

    def record(optimizer, *_):
        steps.append({"kind": type(optimizer).__name__, **optimizer.param_groups[0]})

    with register_optimizer_step_pre_hook(record):
        fit_scorer(
            [analysis], ScorerSettings(epochs=10, steps=1, opt=opt, lr=0.5, features="basic")
        )
    assert [step["lr"] for step in steps] == pytest.approx([0.5 * 0.2**n for n in drops])
    assert steps[0]["kind"] == kind
    if opt == "sgd":
        settings = [steps[0][name] for name in ("nesterov", "momentum", "weight_decay")]
        assert settings == [True, 0.9, 5e-4]


@pytest.mark.parametrize(
    "change",
    [
        *({"use_temp": True}, {"use_steps": True}, {"gamma1": 1.0}, {"gamma2": 1.0}),
        *(
            {"gates": "soft"},
            {"sparsity": "classic"},
            {"data_term": "labels"},
            {"lr": 0.01},
            {"no_edges": True},
        ),
    ],
)
def test_each_setting_reaches_training(analysis, change):
    base = ScorerSettings(epochs=3, steps=1, features="basic")
    first, again, other = (fit_scorer([analysis], s) for s in (base, base, replace(base, **change)))
    assert same_weights(first.network, again.network)
    assert not same_weights(first.network, other.network)


def test_a_scorer_learns_from_scratch_which_channels_are_idle():
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 4))
    with torch.no_grad():
        model[0].weight[::2] *= 0.01
        model[0].bias.zero_()
    analysis = analysed(model, list(torch.randn(4, 32, 16)))
    scorer = fit_scorer([analysis], ScorerSettings(epochs=2, steps=30, features="basic"))
    scores = scorer(analysis, analysis.price("macs"))[analysis.coupling.axes["0.weight"][0]]
    assert scores[::2].max() < scores[1::2].min()
