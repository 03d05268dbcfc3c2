"""The calibration, edits, the evaluator and meeting a budget."""

import json
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gnnprune
from gnnprune.zoo.resnet import CifarResNet
from graphs.ir import memory
from graphs.ir.runner import Execution, run
from mlbase import products
from mlbase.batches import Batch, tensors_in
from mlbase.tasks.kinds.outputs import Outputs
from pruning.core.budget import meet
from pruning.core.calibration import Activation, Calibration
from pruning.core.edits import applied, priced, simulated
from pruning.core.evaluator import Evaluator
from pruning.recovery.absorbing import absorbed
from pruning.recovery.refitting import fitted_layers
from tests.helpers import analysed, as_if_trained, convnet, images, relative_error
from tests.tiny_transformers import batches, tiny


def without(analysis, family):
    sets = analysis.coupling.families[family]
    kept = torch.ones(analysis.coupling.count, dtype=torch.bool)
    return analysis.edits(kept.index_fill(0, sets[1::2], False))


@pytest.fixture
def passes(monkeypatch):
    """Counts the samples that each layer of any program takes. The user's module is not counted."""
    seen, call = Counter(), Execution._call

    def counting(self, program, op, *rest):
        call(self, program, op, *rest)
        if op.kind in ("linear", "conv2d"):
            seen[op.name] += len(self.values[op.name])

    monkeypatch.setattr(Execution, "_call", counting)

    def since_last(samples):
        mean = sum(seen.values()) / len(seen) / samples
        seen.clear()
        return mean

    return since_last


def transformer():
    model = tiny("distilbert", layers=2)
    return model, batches(model, count=4, size=32)


@pytest.mark.parametrize(
    ("make", "most"),
    [
        (transformer, (7.0, 1.1, 2.8)),
        (lambda: (as_if_trained(CifarResNet(1)), images(8)), (3.6, 1.1, 2.1)),
    ],
)
def test_the_passes_over_the_data_stay_few(make, most, passes, monkeypatch):
    """To prune, for each further budget, and for 8 bits. The caps shrink with the sample."""
    monkeypatch.setattr("quant.planning._ENOUGH_SAMPLES", 32)
    monkeypatch.setattr("quant.planning._MACS_PER_PASS", 0)
    model, data = make()
    options = {"validation": data[:1]}
    gnnprune.prune(model, data, max_macs=0.5, **options)
    first = passes(128)
    small = gnnprune.prune(model, data, max_macs=[0.5, 0.7], **options)[0]
    further = passes(128) - first
    gnnprune.quantize(small, data, precisions=(8,), **options)
    counted = (first, further, passes(128))
    assert all(0.5 < count <= bound for count, bound in zip(counted, most, strict=True)), counted


def test_expected_statistics_come_from_one_pass_and_are_kept(passes):
    x = torch.randn(64, 5, 6) @ torch.randn(6, 6) + 3
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4), nn.Linear(4, 4))
    calibration = Calibration(
        analysed(model, [x]).program, [Batch((b,)) for b in x.split(8)], Outputs()
    )
    hidden, output = Activation("0:linear:0", -1), Activation("2:linear:0", -1, 64)
    passes(1)
    calibration.expect([hidden, output])
    rows = list(calibration.rows(output))
    covariance, again = calibration.covariance(hidden), list(calibration.rows(output))
    assert passes(64) == 1
    with torch.no_grad():
        fitted = model[0](x[:56]).flatten(0, 1)
        torch.testing.assert_close(
            covariance.blocks[0], fitted.T.cov(correction=0), atol=1e-4, rtol=1e-4
        )
        torch.testing.assert_close(covariance.mean, fitted.mean(0))
        torch.testing.assert_close(again[1].values, model[:3](x[8:16])[rows[1].places])
    assert sum(len(own.values) for own in rows) == 64


def test_a_resumed_run_gives_the_distance_of_a_whole_one_in_any_order():
    analysis = analysed(as_if_trained(CifarResNet(1)))
    judged = analysis.calibration.last(16)
    evaluator = Evaluator(judged)
    trials = [without(analysis, 1), without(analysis, -1), [*analysis.removals.values()][1:2]]
    for edits in (*trials, trials[0]):
        edited, before = simulated(analysis.program, edits), evaluator.passes
        outputs = (run(edited, batch) for batch in judged.sample)
        whole = analysis.task.mean_distance(outputs, judged.outputs, judged.sample)
        assert evaluator.distance(edited) == pytest.approx(whole, rel=1e-4)
        assert whole > 0 and evaluator.passes - before < 1
    assert evaluator.distance(analysis.program) == pytest.approx(0, abs=1e-7)


def test_edits_are_applied_simulated_and_priced_alike():
    analysis, x = analysed(as_if_trained(CifarResNet(1))), images()[0][0]
    edits = [*without(analysis, 0), [*analysis.removals.values()][1]]
    before, model = analysis.model(x), applied(analysis.model, edits)
    assert relative_error(model(x), run(simulated(analysis.program, edits), Batch((x,)))) < 1e-5
    assert priced(analysis.cost("params"), edits).total == sum(
        p.numel() for p in model.parameters()
    )
    assert torch.equal(analysis.model(x), before)


def test_a_saved_result_holds_its_edits(tmp_path):
    small = gnnprune.prune(convnet(), images(), ratio=0.5, scorer="l2")
    small.save(tmp_path)
    [edit] = json.loads((tmp_path / "recipe.json").read_text())["edits"]
    assert edit["kind"] == "remove-channels"
    for layer in (x for x in small.cut.layers if x.layer in ("0", "3")):
        removed = edit["outputs"].get(layer.layer, [])
        assert sorted([*removed, *layer.kept]) == list(range(layer.before))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("make", [nn.Linear, lambda *x, bias: nn.Conv1d(*x, 3, bias=bias)])
def test_a_layer_absorbs_an_input_that_the_others_predict(make, bias):
    model = nn.Sequential(make(4, 4, bias=True), make(4, 3, bias=bias))
    with torch.no_grad():
        for tensor in model[0].parameters():
            tensor[0] = tensor[1] - 2 * tensor[2]
        model[0].bias[0] += bias
    analysis = analysed(model, list(torch.randn(4, 64, 4, 9 if model[0].weight.ndim > 2 else 4)))
    gone = analysis.coupling.axes["0.weight"][0][:1]
    edits = analysis.edits(torch.ones(4, dtype=torch.bool).index_fill(0, gone, False))
    cut, layers = (
        simulated(analysis.program, edits),
        fitted_layers(analysis.program, edits, analysis.layers),
    )
    x = analysis.sample[0]
    plain, mended = (
        relative_error(run(program, x), x.feed(model))
        for program in (cut, absorbed(analysis.calibration, cut, layers))
    )
    assert mended < 0.05 * plain


@pytest.mark.parametrize("cost", [lambda x: x, lambda x: 0.3 + 0.7 * x, lambda x: x**2])
def test_a_budget_is_met_and_filled_though_the_prediction_is_wrong(cost):
    plan, spent = meet(0.5, lambda aim: (aim, aim), cost)
    assert 0.48 <= spent == cost(plan) <= 0.5


def test_a_budget_out_of_reach_gives_the_cheapest_plan():
    assert meet(0.5, lambda aim: (max(aim, 0.2),) * 2, lambda x: 0.6 + x) == (0.2, 0.8)


def test_tensors_beyond_memory_come_back_as_they_were_from_one_file(monkeypatch):
    monkeypatch.setattr(memory, "_CACHE_BYTES", 0)
    store, x = memory.Store(), torch.randn(2, 3, 4, 5)
    for size in (1, 40, 7):
        values = {
            "layouts": [
                x.to(memory_format=torch.channels_last),
                x[:, ::2],
                x[:1].expand(3, 3, 4, 5),
            ],
            "others": (x.bfloat16(), x > 0, x.sum(), x[:0], torch.arange(size), 5),
        }
        for key in range(3):
            store[key] = values
        assert all(t.is_meta or not t.numel() for t in tensors_in(store._values[0]))
        torch.testing.assert_close([store[key] for key in range(3)], [values] * 3, rtol=0, atol=0)
    assert store[0]["layouts"][0].is_contiguous(memory_format=torch.channels_last)
    file = store._file
    del store
    assert file.closed


def test_large_products_are_those_of_torch(monkeypatch):
    monkeypatch.setattr(products, "_LEAST_MACS", 0)
    monkeypatch.setattr(products, "_HAS_AVX512", True)
    monkeypatch.setattr(products, "_NARROWEST_HALVED", 4)
    x, weight, bias = torch.randn(3, 7, 9), torch.randn(9, 5).T, torch.randn(5)
    torch.testing.assert_close(products.linear(x, weight, bias), F.linear(x, weight, bias))
    for rows in (x, x[:1], x[0]):
        torch.testing.assert_close(products.gram(rows), rows.mT @ rows)
    assert products.linear(x.requires_grad_(), weight).requires_grad
