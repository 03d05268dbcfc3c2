import pytest
import torch

from gnn.network import GNNPrunningNet
from gnn.scorer import GNNScorer
from pruning.search.scorers import BASELINE_SCORERS
from tests.helpers import analysed, convnet


def test_a_score_depends_on_the_nodes_neighbours():
    network, x = GNNPrunningNet(in_channels=6, out_channels=128), torch.randn(3, 6)
    edges = torch.tensor([[0, 1], [1, 0]])
    before, after = network(x, edges), network(x + torch.tensor([[1.0], [0], [0]]), edges)
    assert ((before > 0) & (before < 1)).all()
    assert (before != after).tolist() == [True, True, False]


def test_an_untrained_scorer_gives_the_residual_ranking():
    analysis = analysed(convnet())
    price = analysis.price("macs")
    ours, residual = (
        s(analysis, price) for s in (GNNScorer.untrained(), BASELINE_SCORERS["residual"])
    )
    assert torch.equal(ours.argsort(), residual.argsort())


@pytest.mark.parametrize("features", ["basic", "full", "curves", "weights"])
def test_a_saved_scorer_gives_the_same_scores(features, tmp_path):
    scorer, analysis = GNNScorer.untrained(features), analysed(convnet())
    torch.nn.init.normal_(scorer.network.head.weight)
    scorer.save(tmp_path / "scorer")
    price = analysis.price("macs")
    assert torch.equal(
        GNNScorer.load(tmp_path / "scorer")(analysis, price), scorer(analysis, price)
    )
