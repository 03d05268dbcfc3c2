import pickle

import pytest
import torch
from torch import nn

import gnnprune
import pruning
from mlbase.modules import clone
from tests.helpers import convnet, images, relative_error, run_onnx, same_weights

X = images()[0][0][:5]


@pytest.mark.parametrize("scorer", ["gnn", "fisher", "l2", "random"])
def test_every_scorer_meets_the_budget_without_labels(scorer):
    model, data = convnet(), (x for x, _ in images())
    small = gnnprune.prune(model, data, max_macs=0.5, scorer=scorer)
    before, after = (gnnprune.profile(m, [X], runtime="torch").macs for m in (model, small.model))
    assert small.cut.macs == (before, after)
    assert 0.35 * before < after <= 0.5 * before
    assert f"{after:,}" in str(small)


def test_the_callers_model_and_random_state_are_left_alone():
    model = convnet().double().train()
    model[1].eval()
    model[0].requires_grad_(False)
    before, data, state = clone(model), images(), torch.get_rng_state()
    small = gnnprune.retrain(gnnprune.prune(model, data, ratio=0.5), data)
    gnnprune.quantize(model, data)
    assert same_weights(model, before)
    assert torch.equal(state, torch.get_rng_state())
    for network in (model, small.model):
        assert [network.training, network[1].training, network[4].training] == [True, False, True]
        assert [network[i].weight.requires_grad for i in (0, 3)] == [False, True]
        assert network(X.double()).dtype == torch.float64


def test_results_are_saved_and_exported_with_their_current_weights(tmp_path):
    small = gnnprune.prune(convnet(), images(), max_params=0.5)
    with torch.no_grad():
        small.model[8].bias += 1
    tiny = gnnprune.quantize(small, images(), precisions=(8, 4), compression=0.18)
    assert tiny.quantization.achieved <= 0.18
    assert relative_error(tiny.model(X), small.model(X)) < 0.05
    for name, result, tolerance in (("small", small, 1e-5), ("tiny", tiny, 0.01)):
        result.save(tmp_path / name)
        result.export_onnx(tmp_path / f"{name}.onnx")
        assert torch.equal(gnnprune.load(tmp_path / name, model=convnet())(X), result.model(X))
        assert (
            relative_error(run_onnx(tmp_path / f"{name}.onnx", input=X), result.model(X))
            < tolerance
        )


def test_loading_needs_an_instance_of_the_saved_class(tmp_path):
    gnnprune.prune(convnet(), images(), ratio=0.5).save(tmp_path)
    with pytest.raises(gnnprune.InputError, match="model="):
        gnnprune.load(tmp_path)
    with pytest.raises(gnnprune.InputError, match="differs from the saved model"):
        gnnprune.load(tmp_path, model=nn.Linear(2, 2))


def test_keyword_inputs_and_a_trained_scorer():
    class Named(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = convnet()

        def forward(self, *, pixels, gain):
            return {"logits": self.body(pixels * gain)}

    data = [{"pixels": x, "gain": torch.ones(16, 1, 1, 1), "labels": y} for x, y in images()]
    model = Named()
    scorer = gnnprune.train_scorer(model, data, epochs=1, steps=2)
    small = gnnprune.prune(model, data, ratio=0.25, scorer=scorer)
    assert small.cut.channels == (24, 18)
    assert small.model(gain=torch.ones(5, 1, 1, 1), pixels=X)["logits"].shape == (5, 4)


def test_several_epochs_refuse_a_generator_before_reading_it():
    small, data = gnnprune.prune(convnet(), images(), ratio=0.5), iter(images())
    with pytest.raises(gnnprune.InputError, match="read again"):
        gnnprune.retrain(small, data, epochs=2)
    assert len(list(data)) == 4


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "exactly one"),
        ({"ratio": 0.5, "max_macs": 0.5}, "exactly one"),
        ({"max_macs": 50}, "fraction"),
        ({"max_macs": 0.001}, "the least is"),
        ({"ratio": 0.5, "scorer": "fischer"}, "nor one of"),
    ],
)
def test_mistakes_name_their_cause(options, cause):
    with pytest.raises(gnnprune.InputError, match=cause):
        gnnprune.prune(convnet(), images(), **options)


def test_a_compression_out_of_reach_is_an_input_error():
    with pytest.raises(gnnprune.InputError, match=r"the smallest is 0\.125"):
        gnnprune.quantize(convnet(), images(), compression=0.1)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_every_stage_stays_on_the_gpu():
    model, data = convnet().cuda(), images()
    scorer = gnnprune.train_scorer(model, data, epochs=1, steps=2)
    small = gnnprune.retrain(gnnprune.prune(model, data, max_macs=0.5, scorer=scorer), data)
    tiny = gnnprune.quantize(small, data)
    assert tiny.model(X.cuda()).is_cuda
    assert gnnprune.profile(tiny.model, data).gpu_ms > 0


def test_a_pickled_result_holds_its_weights_and_its_stubs_keep_their_path():
    result = gnnprune.prune(convnet(), images(), ratio=0.5, scorer="l2")
    assert same_weights(pickle.loads(pickle.dumps(result)).model, result.model)
    assert pickle.loads(b"cpruning.stubs\nStub\n.") is pruning.Stub
