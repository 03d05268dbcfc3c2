"""Which scorer chooses the channels, and which one training starts from."""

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


@pytest.mark.parametrize("name", ["measured", "gnn"])
def test_the_scorer_that_is_named_chooses_however_bad_it_is(monkeypatch, name):
    monkeypatch.setattr(GNNScorer, "__call__", staticmethod(backwards))
    monkeypatch.setitem(BASELINE_SCORERS, "measured", backwards)
    model = convnet()
    named, given, good = (
        gnnprune.prune(model, images(), max_macs=0.5, scorer=x)
        for x in (name, backwards, "residual")
    )
    assert torch.equal(named.cut.choice.kept, given.cut.choice.kept)
    assert not torch.equal(named.cut.choice.kept, good.cut.choice.kept)
    assert (named.cut.scorer, given.cut.scorer) == (name, "backwards")
    assert f"Scorer: {name}" in str(named)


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
