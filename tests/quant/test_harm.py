"""Layers that 8 bits harm keep more, and a row's answer is its own."""

import math

import pytest
import torch
from torch import nn

import gnnprune
from gnnprune import Quantizer
from gnnprune.pipeline import quantize_stage
from gnnprune.pipeline.quantize_stage import QuantizeStage
from gnnprune.pipeline.sample import Sample
from gnnprune.settings.quantization import QuantizationSettings
from pruning.core.evaluator import Evaluator
from quant.rounding import harm
from tests.helpers import Then, convnet, images, relative_error, run_onnx, trained

UNITS = torch.tensor([300, 100, 2, 1, 0.5, 0.5])[:, None]


def point_net(*more):
    """Its first layer reads metres beside fractions, and needs them all."""
    model = nn.Sequential(nn.Conv1d(6, 32, 1), nn.ReLU(), *more, nn.Conv1d(32, 3, 1))
    model[0].weight.data /= UNITS
    return model


def points(batches=6):
    return list((2 * torch.rand(batches, 16, 6, 32) - 1) * UNITS)


def eight_bits(model, data, **options):
    return gnnprune.quantize(model, data, precisions=(8,), **options)


def test_only_the_harmed_layer_keeps_more_in_every_form(tmp_path):
    model, [x] = point_net(), points(1)
    tiny = eight_bits(model, points())
    assert tiny.quantization.kept == {"0": "float weights and a float input"}
    assert tiny.quantization.bits == {"0": 32, "2": 8}
    assert tiny.quantization.achieved == (192 * 32 + 96 * 8) / (288 * 32)
    assert "harm them: 0 (float weights and a float input)" in str(tiny)
    tiny.save(tmp_path)
    assert torch.equal(gnnprune.load(tmp_path, model)(x), tiny.model(x))
    tiny.export_onnx(tmp_path / "model.onnx")
    assert relative_error(run_onnx(tmp_path / "model.onnx", input=x), model(x)) < 0.02


def test_a_spectrogram_front_end_keeps_quiet_clips():
    def clips(size):
        pitch = torch.randint(6, (size,))
        tone = torch.sin(torch.arange(256) * (pitch[:, None] + 1) * 0.4 + 6 * torch.rand(size, 1))
        loudness = 10 ** (-2.5 * torch.rand(size, 1))
        return ((tone + 0.5 * torch.randn(size, 256)) * loudness)[:, None], pitch

    angles = torch.arange(17.0)[:, None] * torch.arange(32) * math.pi / 16
    dft = nn.Conv1d(1, 34, 32, 16, bias=False).requires_grad_(False)
    dft.weight.copy_(torch.cat([angles.cos(), angles.sin()])[:, None])
    log_power = Then(lambda x: (x[:, :17].square() + x[:, 17:].square() + 1e-8).log())
    body = (nn.BatchNorm1d(17), nn.Conv1d(17, 16, 3), nn.ReLU(), Then(lambda x: x.mean(2)))
    model = trained(nn.Sequential(dft, log_power, *body, nn.Linear(16, 6)), *clips(256), steps=40)
    tiny, (x, _) = eight_bits(model, [clips(256)]), clips(300)
    assert (tiny.model(x).argmax(1) == model(x).argmax(1)).float().mean() > 0.99
    assert "0" in tiny.quantization.kept
    assert not {"3", "6"} & tiny.quantization.kept.keys()


def test_positions_are_right_on_a_larger_input(tmp_path):
    def boxes(sides):
        centres = torch.arange(sides.shape[2]).float()
        return 2 * ((centres - sides[:, :1]) + (centres + sides[:, 1:]))

    model, x = nn.Sequential(nn.Conv1d(3, 2, 1), Then(boxes)), torch.randn(2, 3, 100)
    eight_bits(model, [torch.randn(64, 3, 20)]).export_onnx(tmp_path / "model.onnx")
    assert (run_onnx(tmp_path / "model.onnx", input=x) - model(x)).abs().max() < 1


@pytest.mark.parametrize(
    "options",
    [
        {"overrides": {"0": {"bits_weights": 8, "bits_activations": 8}}, "precisions": (8,)},
        {"quantizer": Quantizer(8, 8)},
    ],
)
def test_bits_that_the_user_set_stay(options):
    with pytest.warns(UserWarning, match="went from 100"):
        report = gnnprune.quantize(point_net(), points(), **options).quantization
    assert not report.kept
    assert {layer.bits for layer in report.layers} == {gnnprune.QBits(8, 8)}


@pytest.mark.filterwarnings("ignore:.*went from 100")
@pytest.mark.parametrize(
    ("budget", "kept"),
    [
        ({"precisions": (8,), "compression": 0.25}, "a float input"),
        ({"precisions": (8,), "compression": 0.4}, "float weights and a float input"),
        ({"precisions": (8, 4), "compression": 0.13}, "a float input"),
        ({"precisions": (8, 4), "compression": 0.25}, "float weights and a float input"),
        ({"precisions": (8,), "compression": 0.0625, "ip_budget": "bops"}, None),
        ({"precisions": (8,), "max_energy": 0.5}, "float weights and a float input"),
        ({"precisions": (8,), "max_energy": 0.26}, "a float input"),
    ],
)
def test_a_layer_keeps_only_what_the_budget_has_room_for(budget, kept):
    model = point_net(nn.Conv1d(32, 64, 1), nn.ReLU(), nn.Conv1d(64, 32, 1))
    report = gnnprune.quantize(model, points(), **budget).quantization
    assert report.achieved <= (budget.get("compression") or budget["max_energy"])
    assert report.kept.get("0") == kept


def test_the_passes_do_not_grow_with_the_layers(monkeypatch):
    passes, distance = [], Evaluator.distance
    monkeypatch.setattr(Evaluator, "distance", lambda *args: passes.append(1) or distance(*args))

    def count(model, data):
        passes.clear()
        eight_bits(model, data, validation=data)
        return len(passes)

    assert count(convnet(), images(1, 32)) == 1
    deep = [nn.Conv1d(32, 32, 1, bias=False) for _ in range(24)]
    for layer in deep:
        nn.init.orthogonal_(layer.weight)
    assert count(point_net(*deep), points(1)) <= 10


def test_a_network_with_no_gradient_is_mended_too():
    model, [x] = point_net(), points(1)
    model.append(Then(lambda y: torch.nextafter(y, y.detach()).detach()))
    with pytest.warns(UserWarning, match="no gradient"):
        tiny = eight_bits(model, points())
    assert relative_error(tiny.model(x), model(x)) < 0.05


def test_rows_of_unlike_sizes_get_a_scale_each_and_leave_the_others_alone(tmp_path):
    def rows(count):
        return torch.randn(count, 16) * (2 * torch.randn(count, 1)).exp()

    model = nn.Sequential(nn.Linear(16, 64, bias=False), nn.LayerNorm(64), nn.Linear(64, 4))
    tiny, x, path = eight_bits(model, [rows(512)]), rows(64), tmp_path / "model.onnx"
    tiny.export_onnx(path)
    assert tiny.quantization.kept["0"].startswith("a scale for each row")
    x[0, 3] = -999
    for answer in (tiny.model, lambda x: run_onnx(path, input=x)):
        assert relative_error(answer(x), model(x)) < 0.03
        assert relative_error(answer(x)[1:], answer(x[1:])) < 1e-3
    tiny.save(tmp_path / "saved")
    assert torch.equal(gnnprune.load(tmp_path / "saved", model)(x), tiny.model(x))


def test_an_odd_row_leaves_the_others_alone(tmp_path):
    units, path = torch.tensor([30.0] + [1] * 15), tmp_path / "model.onnx"
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))
    model[0].weight.data /= units
    tiny, x = eight_bits(model, [torch.randn(256, 16) * units]), torch.randn(64, 16) * units
    tiny.export_onnx(path)
    x[0, 3] = 999
    for answer in (tiny.model, lambda x: run_onnx(path, input=x)):
        assert relative_error(answer(x)[1:], answer(x[1:])) < 1e-3
        assert relative_error(answer(x)[1:], model(x[1:])) < 0.05


def test_harm_that_a_search_has_room_for_is_left():
    model, settings = point_net(), QuantizationSettings((8,))
    sample = Sample.draw(model, points(), 96)
    stages = (
        QuantizeStage.start(model, sample, settings, tolerance=harm.Tolerance(room=x))
        for x in (1e-6, 1e3)
    )
    assert [bool(x.planner.kept) for x in stages] == [True, False]


def test_floats_take_the_share_of_a_small_harm_that_a_search_asks_for():
    model, data = convnet(), images(2, 32)
    sample, x = Sample.draw(model, data, 64), torch.cat([x for x, _ in data])

    def error_and_floats(share):
        tolerance = harm.Tolerance(share=share)
        stage = QuantizeStage.start(model, sample, QuantizationSettings((8,)), tolerance=tolerance)
        rounded = stage.build(stage.best_policy()).model
        return relative_error(rounded(x), model(x)), len(stage.planner.kept)

    errors, floats = zip(*map(error_and_floats, (1, 1 / 2, 1 / 8)), strict=True)
    assert 0 == floats[0] < floats[1] < floats[2]
    assert errors[0] > errors[1] > errors[2] > 0


def test_after_a_cut_only_the_harm_beyond_a_share_of_its_own_is_undone(monkeypatch):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(20)))
    sample = Sample.draw(model, [torch.randn(64, 8)], 64)
    steps = [(f"value {x}", harm.FLOAT) for x in range(20)]
    # Twenty small roundings do 0.02 of harm, in a unit of which the cut's share is 0.015.
    monkeypatch.setattr(harm._Roundings, "gains", lambda *_: dict.fromkeys(steps, 0.00101))
    monkeypatch.setattr(harm._Roundings, "harm", lambda _, taken: 0.00101 * (20 - len(taken)))
    counts = []
    for lost in (0, 1e6):
        monkeypatch.setattr(quantize_stage, "distance_lost", lambda _, lost=lost: lost)
        planner = QuantizeStage.start(model, sample, QuantizationSettings((8,))).planner
        counts.append(len(planner.kept))
    assert counts == [17, 6]
