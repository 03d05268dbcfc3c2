import pytest
import torch
from torch import nn

from pruning.methods.channels import statistics
from pruning.methods.channels.shrinkage import FOLDS, shrink
from tests.helpers import analysed

SETS = torch.arange(400)


def rare_events():
    """Every set is worth the same, but most folds see little of it."""
    return torch.rand(FOLDS, len(SETS)) ** 6 + 1e-9


def test_importances_on_which_the_folds_agree_stay_as_they_are():
    folds = torch.rand(len(SETS)).pow(4).expand(FOLDS, -1)
    torch.testing.assert_close(shrink(folds, [SETS]), folds.sum(0))


def test_luck_is_flattened_and_the_order_and_total_stay():
    folds = rare_events()
    plain, shrunk = folds.sum(0), shrink(folds, [SETS])
    lower = plain.argsort()[:200]
    assert plain[lower].sum() / plain.sum() < 0.2
    assert shrunk[lower].sum() / shrunk.sum() > 0.4
    assert (shrunk[plain.argsort()].diff() >= 0).all()
    torch.testing.assert_close(shrunk.sum(), plain.sum())


def test_each_family_is_judged_alone_and_dead_sets_stay_worthless():
    folds = torch.cat([rare_events(), torch.rand(len(SETS)).expand(FOLDS, -1)], 1)
    folds[:, 7] = 0
    shrunk = shrink(folds, [SETS, SETS + 400])
    assert shrunk[7] == 0
    assert shrunk[SETS].std() < folds.sum(0)[SETS].std() / 2
    torch.testing.assert_close(shrunk[400:], folds.sum(0)[400:])


@pytest.mark.parametrize("filled", [0, 1])
@pytest.mark.parametrize("width", [1, 5])
def test_without_a_second_fold_nothing_is_corrected(filled, width):
    folds = torch.zeros(FOLDS, width)
    folds[:filled] = torch.rand(width)
    assert torch.equal(shrink(folds, [torch.arange(width)]), folds.sum(0))


@pytest.mark.parametrize("kind", ["fisher", "residual_fisher"])
def test_a_small_sample_does_not_underrate_units_that_seldom_fire(kind, monkeypatch):
    model = nn.Sequential(nn.Linear(64, 200), nn.Softplus(4), nn.Linear(200, 10, bias=False))
    with torch.no_grad():
        model[0].weight.normal_(0, 1 / 4)
        model[0].bias.fill_(-5)

    def importances(batches):
        torch.manual_seed(1)
        return getattr(analysed(model, list(torch.randn(batches, 16, 64))).statistics, kind)

    few, many = importances(4), importances(150)
    monkeypatch.setattr(statistics, "shrink", lambda folds, _: folds.sum(0))
    lower = few.argsort()[:100]
    corrected, true, plain = (x[lower].sum() / x.sum() for x in (few, many, importances(4)))
    assert 2 * plain < corrected < 2 * true
