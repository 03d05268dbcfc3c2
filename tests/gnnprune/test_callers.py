"""The API as people really call it."""

import io
import json
import pickle
import threading
from collections import OrderedDict
from contextlib import contextmanager
from functools import cache

import pytest
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler, TensorDataset

import gnnprune
from gnnprune import InputError
from mlbase.data.sampling import draw_sample
from mlbase.devices import seeded
from tests.helpers import relative_error, run_onnx, same_weights


def mlp(*middle):
    with seeded(0):
        return nn.Sequential(nn.Linear(6, 24), *middle, nn.Tanh(), nn.Linear(24, 3)).eval()


def rows(batches=4, size=16):
    with seeded(1):
        return [torch.randn(size, 6) for _ in range(batches)]


@cache
def usual():
    small = gnnprune.prune(mlp(), rows(), max_macs=0.5)
    return small, gnnprune.quantize(small, rows(), precisions=(8,))


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


STATES = {
    "inference mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "float64": lambda: default_dtype(torch.float64),
    "another device": lambda: torch.device("meta"),
}


@pytest.mark.parametrize("state", STATES)
def test_the_callers_state_of_torch_changes_no_result(state, tmp_path):
    model, blank, data, (expected, rounded) = mlp(), mlp(), rows(), usual()
    with STATES[state]():
        small = gnnprune.prune(model, data, max_macs=0.5)
        tiny = gnnprune.quantize(small, data, precisions=(8,))
        tiny.save(tmp_path)
        loaded = gnnprune.load(tmp_path, blank)
    assert same_weights(small.model, expected.model)
    assert torch.equal(loaded(data[0]), rounded.model(data[0]))


@pytest.mark.parametrize("spelled", [torch.Tensor.tolist, torch.Tensor.numpy])
def test_targets_that_are_no_tensors_move_with_their_inputs(spelled):
    model = mlp()
    data = [(x, spelled(model(x).argmax(1))) for x in rows()]

    def accuracy(output, target):
        return (output.argmax(1) == torch.as_tensor(target)).float().mean()

    assert gnnprune.prune(model, data, max_macs=0.9, metric=accuracy).metric[0] == 1


class OwnLoader(DataLoader):
    pass


@pytest.mark.parametrize(
    "loader",
    [
        lambda x: DataLoader(x, batch_sampler=BatchSampler(SequentialSampler(x), 8, False)),
        lambda x: DataLoader(x, batch_sampler=torch.arange(len(x)).view(-1, 4).tolist()),
        lambda x: OwnLoader(x, batch_size=8),
    ],
)
def test_any_loader_over_sorted_data_gives_a_random_sample(loader):
    labels = torch.arange(1000) // 100
    sample = draw_sample(loader(TensorDataset(torch.zeros(1000, 2), labels)), 100)
    assert len(torch.cat([batch.target for batch in sample]).unique()) >= 8


class Flagged(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, x, scale, negate=False):
        return self.layers(x) * (-scale if negate else scale)


def test_a_quantized_network_refuses_another_value_of_a_flag_or_a_number():
    data = [{"x": x, "scale": 2.0, "negate": False} for x in rows()]
    tiny, first = gnnprune.quantize(Flagged(), data, precisions=(8,)).model, data[0]
    assert relative_error(tiny(**first), Flagged()(**first)) < 0.05
    for name, value in {"scale": 3.0, "negate": True}.items():
        with pytest.raises(InputError, match=f"captured with {name} ="):
            tiny(**first | {name: value})


def test_a_flag_that_differs_between_batches_is_refused():
    data = [{"x": x, "scale": 2.0, "negate": i > 1} for i, x in enumerate(rows())]
    with pytest.raises(InputError, match="value of negate differs between batches"):
        gnnprune.inspect(Flagged(), data)


def test_dict_batches_may_have_their_keys_in_any_order():
    data = [{"x": x, "scale": torch.ones(len(x), 1)} for x in rows()]
    mixed = [dict(reversed(x.items())) if i % 2 else x for i, x in enumerate(data)]
    results = (gnnprune.prune(Flagged(), x, max_macs=0.5).model for x in (data, mixed))
    assert same_weights(*results)


def test_an_infinite_input_is_refused_with_its_batch():
    data = rows()
    data[2][5, 1] = torch.inf
    assert mlp()(data[2]).isfinite().all()
    with pytest.raises(InputError, match="infinity in an input, in batch 2"):
        gnnprune.prune(mlp(), data, max_macs=0.5)


def test_a_nan_weight_is_named():
    model = mlp()
    model[2].weight.data[0, 0] = torch.nan
    with pytest.raises(InputError, match=r"2\.weight"):
        gnnprune.prune(model, rows(), max_macs=0.5)


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(6, 16), nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.gru(x)[0][-1])


def test_samples_are_found_on_the_second_axis_where_time_comes_first():
    model, data = TimeFirst(), [torch.randn(5, 20, 6) for _ in range(3)]
    small = gnnprune.prune(model, data, max_macs=0.6, validation=data[:1])
    assert small.signature.example.inputs[0].shape == (5, 2, 6)
    assert small.quality.samples == 20
    assert relative_error(small.model(data[0]), model(data[0])) < 0.3


def test_a_compiled_model_is_retrained_as_the_plain_one_is():
    def retrained(wrap):
        model = wrap(mlp(nn.BatchNorm1d(24), nn.Dropout()))
        small = gnnprune.retrain(gnnprune.prune(model, rows(), max_macs=0.5), rows(30), lr=0.1)
        return list(small.model.state_dict().values())

    compiled = retrained(lambda model: torch.compile(model, backend="eager"))
    torch.testing.assert_close(compiled, retrained(lambda model: model))


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda x: torch.compile(x, backend="eager")])
def test_a_wrapped_models_result_loads_into_the_plain_class_and_back(wrap, tmp_path):
    small, x = gnnprune.prune(wrap(mlp()), rows(), max_macs=0.5), rows()[0]
    tiny = gnnprune.quantize(small, rows(), precisions=(8,))
    for result, instance in ((small, mlp()), (tiny, mlp()), (usual()[0], wrap(mlp()))):
        result.save(tmp_path)
        torch.testing.assert_close(gnnprune.load(tmp_path, instance)(x), result.model(x))


def test_a_recipe_says_whose_channels_were_kept(tmp_path):
    first = usual()[0]
    second = gnnprune.prune(first.model, rows(), max_macs=0.5, refit=False)
    second.save(tmp_path)
    pruning = json.loads((tmp_path / "recipe.json").read_text())["pruning"]
    assert "given to prune" in pruning["kept_of"]
    assert torch.equal(second.model[0].weight, first.model[0].weight[pruning["kept"]["0"]])


def test_options_that_the_budget_has_no_use_for_do_not_pass_in_silence():
    with pytest.raises(InputError, match="hardware= goes with max_energy="):
        gnnprune.prune(mlp(), rows(), ratio=0.5, hardware="asic")
    with pytest.warns(UserWarning, match="latency_batch= have no effect"):
        gnnprune.prune(mlp(), rows(), ratio=0.5, latency_batch=8)


def test_two_calibration_samples_get_a_warning():
    with pytest.warns(UserWarning, match="only 2 sample"):
        gnnprune.prune(mlp(), rows(1, 2), max_macs=0.5)


def test_a_last_batch_of_one_sample_trains_a_network_with_batch_norm():
    small = gnnprune.prune(mlp(nn.BatchNorm1d(24)), rows(), max_macs=0.3, refit=False)
    trained = gnnprune.retrain(small, [*rows(60), torch.randn(1, 6)], lr=0.05)
    assert trained.quality.after > small.quality.after


def test_a_users_loss_runs_outside_autocast():
    from mlbase.batches import Batch
    from mlbase.tasks.kinds.outputs import Outputs
    from pruning.recovery.training.distilling import Distillation

    def loss(output, target):
        assert output.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        return nn.functional.binary_cross_entropy(output.sigmoid(), target)

    batch = Batch((rows()[0],), target=torch.ones(16, 3))
    with torch.autocast("cpu"):
        assert Distillation(mlp(), mlp(), Outputs(), loss=loss).terms(batch)["loss"] > 0


def test_a_quantized_network_can_be_pickled():
    tiny, x = usual()[1].model, rows()[0]
    torch.save(tiny, file := io.BytesIO())
    file.seek(0)
    for copy in (pickle.loads(pickle.dumps(tiny)), torch.load(file, weights_only=False)):
        assert torch.equal(copy(x), tiny(x))


@pytest.mark.parametrize("name", ['a"b', "a'b\\c d"])
def test_a_layer_may_have_any_name(name, tmp_path):
    model, x = nn.Sequential(OrderedDict({name: mlp()})), rows()[0]
    small = gnnprune.prune(model, rows(), max_macs=0.5)
    for result in (small, gnnprune.quantize(small, rows(), precisions=(8,))):
        result.export_onnx(tmp_path / "model.onnx")
        assert relative_error(run_onnx(tmp_path / "model.onnx", input=x), result.model(x)) < 0.02


def test_one_pair_of_inputs_and_targets_is_refused_clearly():
    with pytest.raises(InputError, match="one pair of inputs and targets"):
        gnnprune.prune(mlp(), (rows()[0], torch.zeros(16).long()), max_macs=0.5)


def test_a_model_may_hold_a_lock():
    model = mlp()
    model.lock = threading.Lock()
    assert same_weights(gnnprune.prune(model, rows(), max_macs=0.5).model, usual()[0].model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"qat_epoch": 1}, "does not take qat_epoch=. Did you mean qat_epochs"),
        ({"qat_epochs": -1}, "^qat_epochs= must be 0 or more"),
        ({"qat_epochs": 1.5}, "^qat_epochs= must be a whole number"),
        ({"compression": "0.2"}, "^compression= must be a number, not '0.2'"),
        ({"compression": 0.1}, "^compression=0.1 cannot be met.* Try precisions=8,4,3"),
        ({"precisions": 8}, "^precisions= is a tuple"),
        ({"ip_method": "best"}, "^ip_method= must be"),
        ({"symmetric": "no"}, "^symmetric= must be True or False"),
    ],
)
def test_a_wrong_keyword_or_value_of_quantize_is_named(options, message):
    with pytest.raises(InputError, match=message):
        gnnprune.quantize(mlp(), rows(), **options)
