"""Scores between families, and what scoring and refit make of transformers' layers."""

import math

import pytest
import torch
from torch import nn

from gnnprune.pipeline.sample import Sample
from graphs.ir.branches import following_sum
from mlbase.devices import seeded
from pruning.core.budget import Budget
from pruning.core.calibration import shrunk_to
from pruning.search.damage import _log_slope, with_measured_damage
from pruning.search.scorers import BASELINE_SCORERS
from tests.helpers import analysed, convnet, prune_to, relative_error
from tests.tiny_transformers import batches, tiny


def test_a_family_that_the_scores_underrate_gets_its_worth_back():
    model = tiny("distilbert", layers=1)
    analysis = analysed(model, batches(model, size=32))
    price, families = analysis.price("macs"), analysis.coupling.families
    scores = BASELINE_SCORERS["residual"](analysis, price)
    wrong = scores.index_add(0, families[2], torch.full((len(families[2]),), -3.0))
    right, mended = (with_measured_damage(analysis, x, price) for x in (scores, wrong))

    def lead(scores):
        return float(scores[families[2]].median() - scores[families[0]].median())

    assert abs(lead(mended) - lead(right)) < 1 < abs(lead(wrong) - lead(right))
    assert all(mended[sets][wrong[sets].argsort()].diff().min() >= -1e-5 for sets in families)


def test_a_network_of_convolutions_keeps_its_scores():
    analysis = analysed(convnet())
    scores = torch.randn(analysis.coupling.count)
    assert with_measured_damage(analysis, scores, analysis.price("macs")) is scores


class Block(nn.Module):
    """If `flat`, its layers work on (N T, C), as GPT-2's do."""

    def __init__(self, flat):
        super().__init__()
        with seeded(0):
            self.up, self.down, self.flat = nn.Linear(6, 12), nn.Linear(12, 6), flat

    def forward(self, x):
        hidden = self.up(x).tanh()
        rows = hidden.flatten(0, 1) if self.flat else hidden
        return x + self.down(rows).view(x.shape)


def test_flattened_tokens_are_scored_sample_by_sample_and_refitted_towards_their_sum():
    data = list(torch.randn(2, 16, 5, 6))
    found = []
    for analysis in (analysed(Block(flat), data) for flat in (False, True)):
        found.append(analysis.statistics.fisher)
    torch.testing.assert_close(*found, rtol=1e-3, atol=0)
    assert following_sum(analysis.program.op("down:linear:0"), analysis.program).kind == "add"


def test_a_tied_output_layer_is_not_counted_on_to_restore_the_hidden_width():
    shares = []
    for tied in (True, False):
        model = tiny("gpt2", layers=1, tie_word_embeddings=tied)
        analysis = analysed(model, batches(model))
        found, hidden = analysis.statistics, analysis.coupling.families[0]
        shares.append(found.residual_fisher[hidden].sum() / found.fisher[hidden].sum())
    assert shares[0] > 1.1 * shares[1]


def test_padding_is_trimmed_only_where_it_changes_nothing():
    class Pooling(nn.Embedding):
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids).mean(1)

    model = tiny("bert", layers=1)
    data = [{n: nn.functional.pad(x, (0, 20)) for n, x in b.items()} for b in batches(model)]
    data = [{**batch, "labels": batch["input_ids"][:, 0] % 3} for batch in data]
    trimmed, whole = (Sample.draw(m, data, 32).batches for m in (model, Pooling(50, 3)))
    assert max(batch.inputs[0].shape[1] for batch in trimmed) == 12
    assert min(batch.inputs[0].shape[1] for batch in whole) == 29
    assert len({sum(int(b.inputs[1].sum()) for b in sample) for sample in (trimmed, whole)}) == 1
    assert all(torch.equal(batch.target, batch.inputs[0][:, 0] % 3) for batch in trimmed)


def test_a_family_that_is_cheap_only_at_first_is_priced_by_its_deep_cuts():
    sums = torch.arange(1.0, 101).double()
    points = [(math.log(p), math.log(d)) for p, d in ((1, 1), (4, 4), (10, 10), (40, 160))]
    slopes = _log_slope(points, sums).exp()
    assert slopes[[0, 5, 19, 39]].tolist() == pytest.approx([1, 1, 4, 8])


def test_past_the_deepest_measured_cut_a_set_costs_more_as_fewer_are_left():
    slopes = _log_slope([(math.log(40), math.log(80))], torch.arange(1.0, 101).double()).exp()
    assert slopes[[0, 39, 40, 70, 90]].tolist() == pytest.approx([2, 2, 2, 4, 12])


def test_a_huge_token_keeps_its_weight_in_a_refit_unless_the_task_shrinks_it(monkeypatch):
    model = nn.Sequential(nn.Linear(6, 24, bias=False), nn.ReLU(), nn.Linear(24, 6, bias=False))
    x, test = torch.randn(64, 8, 6), torch.randn(64, 8, 6)
    x[:, 0] = 300 * torch.randn(6) + 30 * x[:, 0]
    analysis, scores = analysed(model, list(x.split(16))), torch.rand(24)

    def errors():
        small = prune_to(analysis, scores, Budget("prune", 0.5))[0]
        return [relative_error(small(tokens), model(tokens)) for tokens in (test, x[:, :1])]

    usual, huge = errors()
    monkeypatch.setattr(type(analysis.task), "shrinks_huge_tokens", True)
    usual_if_shrunk, huge_if_shrunk = errors()
    assert usual_if_shrunk < 0.9 * usual
    assert huge < 0.9 * huge_if_shrunk


def test_rows_are_shrunk_to_a_size_and_never_enlarged():
    factors = shrunk_to(torch.tensor([100.0, 2, 1, 0]), torch.tensor(2.0))
    assert factors.flatten().tolist() == pytest.approx([1 / 50, 1, 1, 1])
