"""Which scorer chooses the channels, and which one training starts from."""

import pytest
import torch

import gnnprune
from gnn.judging import CutJudge
from gnn.scorer import GNNScorer
from gnnprune.bundled import SCORER
from gnnprune.pipeline import scoring
from gnnprune.settings.training import ScorerSettings
from pruning.core.held_out import all_fingerprints
from pruning.search.scorers import BASELINE_SCORERS
from tests.helpers import analysed, convnet, images, same_weights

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


def test_training_starts_from_the_closed_form_unless_told_otherwise(tmp_path):
    def start(**settings):
        return scoring.starting_scorer(ScorerSettings(**settings), 0)

    analysis = analysed(convnet())
    scores = (x(analysis, analysis.price("macs")) for x in (start(), BASELINE_SCORERS["measured"]))
    assert (next(scores) - next(scores)).std() < 1e-5
    assert same_weights(start(features="curves").network, GNNScorer.load(SCORER).network)
    assert not start(no_edges=True).edges
    GNNScorer.untrained("full").save(tmp_path / "full")
    assert start(init=str(tmp_path / "full")).features == "full"
    with pytest.warns(UserWarning, match="start from `measured`"):
        assert start(init="bundled", features="full").features == "full"
    with pytest.raises(gnnprune.InputError, match="other --features"):
        start(init="bundled", features="basic")


@pytest.mark.parametrize("option", ["use_temp", "use_steps"])
@pytest.mark.parametrize("features", [None, "curves"])
def test_each_recipe_gives_another_scorer(option, features):
    model = convnet()
    plain, other = (
        gnnprune.train_scorer(model, images(), epochs=3, steps=1, features=features, **x)
        for x in ({}, {option: True})
    )
    assert not same_weights(plain.network, GNNScorer.load(SCORER).network)
    assert not same_weights(plain.network, other.network)


def test_use_temp_lets_the_scores_move_further_from_the_closed_form(monkeypatch):
    analysis, falling = analysed(convnet()), iter(range(99, 0, -1))
    monkeypatch.setattr("gnn.judging.CutJudge.distance", lambda *_: next(falling))
    price = analysis.price("macs")
    plain, sharp = (
        scoring.fit_scorer([analysis], ScorerSettings(3, 2, use_temp=x))(analysis, price)
        - BASELINE_SCORERS["measured"](analysis, price)
        for x in (False, True)
    )
    assert sharp.std() > 2 * plain.std() > 0


def test_the_best_trained_epoch_is_kept_through_a_resume_and_a_reload(monkeypatch, tmp_path):
    analysis, states, checkpoint = analysed(convnet()), [], tmp_path / "scorer.safetensors"
    # Three epochs, and then the closed form, which is better than any of them.
    distances = iter([3.0, 1.0, 2.0, 0.5])

    def distance(_, scores):
        states.append(scores)
        return next(distances)

    def interrupt(epoch, _):
        if epoch == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(CutJudge, "distance", distance)
    settings = ScorerSettings(epochs=3, steps=2)
    with pytest.raises(KeyboardInterrupt):
        scoring.fit_scorer([analysis], settings, checkpoint, interrupt)
    scoring.fit_scorer([analysis], settings, checkpoint).save(tmp_path / "trained")
    scorer = GNNScorer.load(tmp_path / "trained")
    assert (scorer.learnt.best, scorer.learnt.distances, scorer.learnt.prior_distance) == (
        2,
        [3, 1, 2],
        0.5,
    )
    torch.testing.assert_close(scorer(analysis, analysis.price("macs")), states[1])
    assert not torch.allclose(states[1], states[2]) and not torch.allclose(states[1], states[3])


def test_epochs_are_judged_on_samples_that_training_leaves_out():
    judge = CutJudge(analysis := analysed(convnet()))
    parts = (judge.training, judge._trials.evaluator.calibration.sample)
    trained, judged = (set(all_fingerprints(part, analysis.task)) for part in parts)
    assert (len(trained), len(judged), len(trained | judged)) == (48, 16, 64)
