"""A scorer's trial against its prior, and which scorer training starts from."""

import pytest
import torch

import gnnprune
from gnn.scorer import GNNScorer
from gnnprune.bundled import SCORER
from gnnprune.pipeline import scoring
from gnnprune.settings.training import ScorerSettings
from pruning.search.scorers import BASELINE_SCORERS
from tests.helpers import convnet, images, same_weights

RESIDUAL = BASELINE_SCORERS["residual"]


def backwards(analysis, price):
    return -RESIDUAL(analysis, price)


@pytest.mark.parametrize("options", [{}, {"scorer": "gnn"}])
@pytest.mark.parametrize("is_better", [True, False])
def test_a_scorer_gives_way_if_its_prior_does_better_on_a_real_cut(monkeypatch, is_better, options):
    model = torch.nn.Sequential(torch.nn.Linear(32, 16), torch.nn.ReLU(), torch.nn.Linear(16, 4))
    data = list(torch.randn(4, 32, 32))
    with torch.no_grad():
        model[2].weight[:, ::2] *= 0.01
    ours, prior = (RESIDUAL, backwards) if is_better else (backwards, RESIDUAL)
    monkeypatch.setattr(GNNScorer, "__call__", staticmethod(ours))
    monkeypatch.setitem(BASELINE_SCORERS, "measured", ours)
    monkeypatch.setitem(BASELINE_SCORERS, "residual", prior)
    default, best = (
        gnnprune.prune(model, data, max_macs=0.5, **x) for x in (options, {"scorer": RESIDUAL})
    )
    assert torch.equal(default.cut.choice.kept, best.cut.choice.kept)
    assert ("`residual`'s, since it left a distance" in str(default)) != is_better


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"calibration": 8}, "needs 16 samples"), ({"loss": torch.nn.CrossEntropyLoss()}, "loss=")],
)
def test_where_no_trial_can_tell_the_gnn_is_its_prior(options, reason):
    model = convnet()
    default, prior = (
        gnnprune.prune(model, images(), max_macs=0.5, scorer=x, **options)
        for x in ("gnn", RESIDUAL)
    )
    assert torch.equal(default.cut.choice.kept, prior.cut.choice.kept)
    assert reason in default.cut.why_prior


def test_scores_that_are_the_priors_need_no_trial(monkeypatch):
    monkeypatch.setattr(scoring, "TrialCuts", None)
    assert gnnprune.prune(convnet(), images(), max_macs=0.5).cut.why_prior == ""


def test_a_file_is_used_as_it_is_unless_it_is_the_runs_own():
    assert isinstance(scoring.find_scorer(SCORER), GNNScorer)
    assert isinstance(scoring.find_scorer(SCORER, priors=("residual",)), scoring.OnTrial)


def test_training_starts_from_the_bundled_curves_unless_told_otherwise(tmp_path):
    def start(**settings):
        return scoring.starting_scorer(ScorerSettings(**settings), 0)

    assert same_weights(start().network, GNNScorer.load(SCORER).network)
    assert not start(no_edges=True).edges
    GNNScorer.untrained("full").save(tmp_path / "full")
    assert start(init=str(tmp_path / "full")).features == "full"
    with pytest.warns(UserWarning, match="start from `residual`"):
        assert start(init="bundled", features="full").features == "full"
    with pytest.raises(gnnprune.InputError, match="other --features"):
        start(init="bundled", features="basic")


@pytest.mark.parametrize("option", ["use_temp", "use_steps"])
def test_the_curves_are_fine_tuned_by_each_recipe(option):
    model = convnet()
    plain, other = (
        gnnprune.train_scorer(model, images(), epochs=3, steps=1, **x) for x in ({}, {option: True})
    )
    assert not same_weights(plain.network, GNNScorer.load(SCORER).network)
    assert not same_weights(plain.network, other.network)
