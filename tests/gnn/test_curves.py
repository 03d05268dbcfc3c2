"""The scorers of curves and of weights, what they read, and how they are fitted."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from filelock import FileLock
from torch import nn

from gnn.features.weight_features import WEIGHT_FEATURES, weight_features
from gnn.scorer import GNNScorer
from gnnprune.bundled import SCORER, WEIGHTS_SCORER
from mlbase.devices import seeded
from mlbase.errors import InputError
from pruning.search.choice import cut_to_limit
from pruning.search.scorers import BASELINE_SCORERS
from tests.helpers import analysed, convnet, images, same_weights, trained_convnet
from tests.tiny_transformers import analysis_of

from corpus import cuts, fitting, problems
from corpus.architectures import TinyNetwork
from corpus.members import TRAINING, VALIDATION, Corpus, Member


@pytest.fixture(scope="module")
def trained():
    analysis = analysed(*trained_convnet())
    assert analysis.joint_statistics is analysis.statistics
    return analysis


def test_chained_information_adds_up_to_what_refit_cannot_restore():
    """Three near copies: each residual is small, but the first to go could predict the others."""
    model = nn.Sequential(nn.Linear(4, 3, bias=False), nn.Linear(3, 8, bias=False))
    with torch.no_grad():
        model[0].weight.copy_(torch.tensor([[1, 0, 0, 0], [1, 0.01, 0, 0], [1, 0, 0.01, 0]]))
        model[1].weight.copy_(model[1].weight[:, :1] * torch.tensor([1, 0.9, 0.8]))
    found = analysed(model, list(torch.randn(8, 32, 4))).joint_statistics
    # Without any of them the whole output is lost, which is a distance of 1.
    assert float(found.chained_fisher.sum()) / 2 == pytest.approx(1, rel=0.3)
    assert float(found.joint_fisher[0].max()) / 2 == pytest.approx(1, rel=0.3)
    assert float(found.residual_fisher.sum()) / 2 < 0.25


def test_untrained_curves_are_those_of_residual(trained):
    price, scorer = trained.price("macs"), GNNScorer.untrained("curves")
    apart = scorer(trained, price) - BASELINE_SCORERS["residual"](trained, price)
    assert apart.std() < 1e-4


def test_any_curves_keep_the_order_within_a_family(trained):
    scorer, worth = GNNScorer.untrained("curves"), trained.statistics.residual_fisher
    scorer.network.logits = lambda x, *_: 3 * torch.randn(len(x))
    scores = scorer(trained, trained.price("macs"))
    assert (scores - worth.log() + trained.price("macs").log()).std() > 0.3
    for sets in trained.coupling.families:
        assert scores[sets[worth[sets].argsort()]].diff().min() >= 0


def test_the_bundled_scorer_foresees_the_damage_of_a_network_that_it_never_saw(trained):
    price, trials = trained.price("macs"), trained.trials(128)
    scores = GNNScorer.load(SCORER)(trained, price)
    for kept in (0.6, 0.3):
        cost = trained.cost("macs")
        edits = trained.edits(cut_to_limit(scores, trained.coupling, cost, kept * cost.total))
        foreseen = (scores.exp() * price)[~edits[0].kept].sum()
        assert 1 / 3 < foreseen / trials.distance(edits) < 3


def test_scores_from_weights_run_nothing_and_find_silenced_channels(monkeypatch):
    model = convnet(16)
    with torch.no_grad():
        model[1].weight[:3] *= 0.01
        model[3].weight[:, 3:6] *= 0.01
    one, other = (analysed(model, data) for data in (images(), [torch.rand(4, 3, 8, 8)]))
    monkeypatch.setattr(
        "graphs.ir.runner.Execution.advance", lambda *_: pytest.fail("It ran the network.")
    )
    scorer = GNNScorer.load(WEIGHTS_SCORER)
    scores = scorer(one, one.price("macs"))
    assert torch.equal(scores, scorer(other, other.price("macs")))
    first = scores[one.coupling.axes["0.weight"][0]]
    assert first[:6].max() < first[6:].min()


def test_like_filters_are_linked_and_lose_their_novelty():
    model = convnet(16)
    with torch.no_grad():
        model[3].weight[5] = -2 * model[3].weight[9]
    analysis = analysed(model)
    features, _, links = weight_features(analysis.program, analysis.coupling)
    sets = analysis.coupling.axes["3.weight"][0]
    novelty = features[sets, WEIGHT_FEATURES.index("novelty")]
    assert set(novelty.argsort()[:2].tolist()) == {5, 9}
    assert sets[[5, 9]].tolist() in links.T.tolist()


def test_the_bundled_scorer_of_weights_ranks_a_transformer_more_as_samples_do_than_its_prior():
    analysis = analysis_of("llama")
    price, untrained = analysis.price("macs"), GNNScorer.untrained("weights")
    truth = BASELINE_SCORERS["residual"](analysis, price)
    ours, prior = (
        torch.stack([x(analysis, price), truth]).corrcoef()[0, 1]
        for x in (GNNScorer.load(WEIGHTS_SCORER), untrained)
    )
    assert ours > max(0.5, prior + 0.02)


def test_no_architecture_is_both_fitted_and_held_out():
    fitted, held_out = ({x.architecture for x in own} for own in (TRAINING, VALIDATION))
    assert held_out and not fitted & held_out


def test_a_corpus_is_shared_resumed_and_learnt_from(tmp_path, monkeypatch):
    pixels = np.random.default_rng(0).integers(256, size=(64, 32, 32, 3), dtype=np.uint8)
    np.savez(tmp_path / "images.npz", x_train=pixels, y_train=np.arange(64) % 10)
    monkeypatch.setitem(problems._STEPS, "images", 10)
    monkeypatch.setattr(cuts, "_CUTS_TOGETHER", 6)
    monkeypatch.setattr(cuts, "_MOST_ALONE", 4)
    sources = problems.Sources(tmp_path / "images.npz", tmp_path, tmp_path)
    corpus, network = (
        Corpus(tmp_path, sources, torch.device("cpu")),
        TinyNetwork("preactivated", 1, 4),
    )
    member = Member("tiny", lambda: corpus.analyse(network, 32), 16)
    with FileLock(tmp_path / "tiny.lock"):
        assert list(corpus.measure([member])) == []
    assert list(corpus.measure([member, member])) == [member]

    analysis, measured = corpus.read(member)
    assert set(measured.kinds.tolist()) == {cuts.ALONE, cuts.BRANCH, cuts.TOGETHER}
    with pytest.raises(InputError, match="other channels"):
        corpus.read(replace(member, analyse=lambda: analysed(convnet())))

    example = fitting.CurveExample.of(analysis, measured)
    teacher, again = (fitting.fitted_scorer([example]) for _ in range(2))
    assert same_weights(teacher.network, again.network)
    assert example.loss(teacher) < 0.8 * example.loss(GNNScorer.untrained("curves"))
    ranking = fitting.RankingExample.of(analysis, teacher)
    with seeded(0):
        before = ranking.loss(GNNScorer.untrained("weights"))
    assert ranking.loss(fitting.fitted_scorer([ranking])) < before - 0.05
