"""Retraining: its judge, its held-out samples, its time limit and its optimizer."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import gnnprune
from gnnprune.data.images import GREY, ImageBatches
from gnnprune.pipeline.retrain_stage import _hold_out
from gnnprune.zoo.resnet import CifarResNet
from mlbase.batches import Batch, Batches
from mlbase.errors import InputError
from mlbase.loop import fit
from mlbase.optimizing.schedule import Schedule
from mlbase.tasks.finding import find_task
from mlbase.tasks.kinds.outputs import Outputs
from pruning.core.held_out import fingerprints
from pruning.recovery.training.early_stopping import EarlyStopping
from pruning.recovery.training.retraining import retrain, retraining_schedule
from pruning.recovery.training.views import holds_images, mixed_views
from tests.helpers import as_if_trained, convnet, relative_error, same_weights
from tests.tiny_transformers import tiny


def mlp():
    return nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 3))


@pytest.fixture
def clock(monkeypatch):
    """Time passes only when a test adds to it."""
    now = [1.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    return now


def test_retraining_that_does_harm_gives_its_start_back_and_says_so():
    data = list(torch.randn(8, 32, 6))
    small = gnnprune.prune(mlp(), data, ratio=0.5)
    with pytest.warns(UserWarning, match="did not lower the loss of .* on 28 held-out samples"):
        trained = gnnprune.retrain(small, data, lr=1e4)
    assert trained.retraining.kept_start and "kept as it was" in repr(trained)
    assert same_weights(trained.model, small.model)


@pytest.mark.parametrize("scale", [1e-2, 1, 100])
def test_no_rate_needs_tuning_for_the_size_of_the_weights(scale):
    model, data, x = mlp(), list(torch.randn(8, 32, 6) / scale), torch.randn(256, 6) / scale
    model[0].weight.data *= scale
    small = gnnprune.prune(model, data, ratio=0.5, refit=False)
    trained = gnnprune.retrain(small, data, epochs=20)
    before, after = (relative_error(m(x), model(x)) for m in (small.model, trained.model))
    assert after < 0.3 * before
    assert trained.retraining.after < trained.retraining.before


@pytest.mark.parametrize(
    ("width", "offset", "is_fast", "expected"),
    [
        pytest.param(512, 0, True, torch.bfloat16, id="large"),
        pytest.param(64, 0, True, torch.float32, id="small"),
        pytest.param(512, 0, False, torch.float32, id="emulated"),
        pytest.param(512, 300, True, torch.float32, id="rounding hides the loss"),
    ],
)
def test_bfloat16_serves_only_where_it_pays(width, offset, is_fast, expected, monkeypatch):
    for module in ("mlbase.loop", "pruning.recovery.training.retraining"):
        monkeypatch.setattr(f"{module}.has_fast_bfloat16", lambda _: is_fast)
    model = nn.Sequential(nn.Linear(256, width), nn.Tanh(), nn.Linear(width, 8))
    model[2].bias.data += offset
    data, types = list(torch.randn(4, 16, 256)), set()
    small = gnnprune.prune(model, data, ratio=0.5, scorer="l2", refit=False)

    def note(layer, inputs, output):
        if output.requires_grad:
            types.add(output.dtype)

    small.model[0].register_forward_hook(note)
    trained = gnnprune.retrain(small, data)
    assert {x.dtype for x in trained.model.parameters()} == {torch.float32}
    assert types == {expected}


def test_the_judge_gets_samples_that_neither_refit_nor_training_fits():
    data = list(torch.randn(8, 32, 6))
    small = gnnprune.prune(mlp(), data, ratio=0.5)
    batches, judge, refitted_on_all = _hold_out(data, small, small.task, seed=5)
    judged, trained = (
        {one for batch in own for one in fingerprints(batch, small.task)}
        for own in (judge.samples, batches)
    )
    assert (len(judged), len(trained), refitted_on_all) == (28, 196, True)
    assert not judged & trained and not judged & small.fitted
    assert len(small.validation.reserved - judged - trained) == 32
    assert [len(batch) for batch in batches] == [32] * 8


def test_no_view_of_a_held_out_image_is_trained_on():
    pixels, rows = torch.randint(256, (64, 3, 10, 10)), torch.arange(64)
    data = ImageBatches(pixels, rows, rows, GREY)
    small = gnnprune.prune(convnet(), data, ratio=0.5, task="outputs")
    batches, judge, _ = _hold_out(data.for_training(16), small, small.task, seed=0)
    judged, trained = (torch.cat([x.target for x in own]) for own in (judge.samples, batches))
    assert len(judged) == 8
    assert sorted([*judged.tolist(), *trained.tolist()]) == rows.tolist()


def test_a_fingerprint_ignores_padding_and_the_order_of_keywords():
    ids, mask = torch.tensor([[5, 6, 0, 0], [5, 6, 7, 8]]), torch.tensor([[1, 1, 0, 0], [1] * 4])
    padded = Batch((), {"input_ids": ids, "attention_mask": mask})
    short = Batch((), {"attention_mask": mask[:1, :2], "input_ids": ids[:1, :2]})
    task = find_task(tiny("bert"), [padded])
    first, second = fingerprints(padded, task)
    assert fingerprints(short, task) == [first] != [second]


def test_too_few_samples_are_all_trained_on_and_the_result_says_so():
    data = [torch.randn(8, 6)]
    trained = gnnprune.retrain(gnnprune.prune(mlp(), data, ratio=0.5, refit=False), data, epochs=9)
    assert "its 8 training samples, too few to hold any out" in repr(trained)


def test_the_best_state_is_kept_over_a_later_worse_one_and_across_a_resume(tmp_path, monkeypatch):
    model, data = mlp(), Batches(list(torch.randn(8, 32, 6)))
    small, x = gnnprune.prune(model, data.data, ratio=0.5, refit=False).model, torch.randn(64, 6)
    rates = [0.05, 0.05, 5.0, 5.0]
    monkeypatch.setattr(Schedule, "rate", lambda _, epoch, *__: rates[epoch])

    def run(**options):
        judge, schedule = EarlyStopping([Batch((x,))]), Schedule(4, 1.0, largest_gradient=1)
        options |= {"task": Outputs(), "stopping": judge}
        return retrain(small, model, data, Batch((x,)), schedule, **options), judge

    best, judge = run()
    assert relative_error(best(x), model(x)) < relative_error(small(x), model(x))
    assert judge.report.after == pytest.approx(Outputs().distance(best(x), model(x), None).item())
    last = rates.pop()
    with pytest.raises(IndexError):
        run(checkpoint=tmp_path / "state.safetensors")
    rates.append(last)
    assert same_weights(run(checkpoint=tmp_path / "state.safetensors")[0], best)


def test_a_time_limit_sets_the_schedule_and_a_resumed_run_uses_what_is_left(clock, tmp_path):
    model, progress, data = nn.Linear(2, 1), [], Batches([torch.ones(4, 2)] * 3)

    def objective(batch, step):
        clock[0] += 1
        progress.append(step.progress)
        return {"loss": batch.feed(model).square().mean()}

    def interrupt(epoch, _):
        if epoch == 1:
            raise KeyboardInterrupt

    def run(**options):
        return fit(model, objective, data, Schedule(1, 0.1, seconds=10), **options)

    with pytest.raises(KeyboardInterrupt):
        run(checkpoint=tmp_path / "state", on_epoch=interrupt)
    clock[0] += 1000
    assert [epoch["seconds"] for epoch in run(checkpoint=tmp_path / "state")] == [3, 6, 9, 10]
    run(checkpoint=tmp_path / "state")
    assert progress[1:] == pytest.approx([(step + 0.5) / 10 for step in range(1, 10)])


@pytest.mark.filterwarnings("ignore:The data has no length")
def test_a_time_limit_covers_the_whole_call_on_data_with_no_end(clock, monkeypatch):
    monkeypatch.setattr("mlbase.data.streams.MOST_UNCOUNTED", 10_000)

    class Endless:
        def __iter__(self):
            for _ in itertools.count():
                clock[0] += 1
                yield torch.randn(32, 6)

    small, start = gnnprune.prune(mlp(), Endless(), ratio=0.5, refit=False), clock[0]
    trained = gnnprune.retrain(small, Endless(), time_limit=200)
    assert 195 <= clock[0] - start <= 201
    assert not trained.retraining.kept_start


def test_a_time_limit_leaves_room_to_measure_when_the_originals_outputs_are_kept(clock):
    def tick(_, inputs):
        clock[0] += len(inputs[0]) == 7 or torch.is_grad_enabled()

    (model := mlp()).register_forward_pre_hook(tick)
    data, dev = list(torch.randn(4, 32, 6)), list(torch.randn(20, 7, 6))
    small, start = gnnprune.prune(model, data, ratio=0.5, validation=dev), clock[0]
    gnnprune.retrain(small, data, time_limit=100)
    assert 90 <= clock[0] - start <= 101


def test_a_time_limit_that_goes_mostly_on_measuring_gets_a_warning(clock):
    class Slow(list):
        def __iter__(self):
            for batch in super().__iter__():
                clock[0] += 1
                yield batch

    data, dev = Slow(torch.randn(4, 32, 6)), Slow(torch.randn(30, 8, 6))
    small = gnnprune.prune(mlp(), data, ratio=0.5, validation=dev)
    with pytest.warns(UserWarning, match="takes about 60 s of time_limit=50"):
        gnnprune.retrain(small, data, time_limit=50)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"epochs": 2, "time_limit": 5}, "not both"),
        ({"time_limit": 0}, "seconds above 0"),
        ({"time_limit": "5"}, "seconds above 0"),
        ({"time_limit": 5}, "A time limit needs data that can be read again"),
    ],
)
def test_a_time_limit_that_cannot_serve_is_refused(options, cause):
    data = [torch.randn(8, 6)]
    with pytest.raises(InputError, match=cause):
        gnnprune.retrain(gnnprune.prune(mlp(), data, ratio=0.5), iter(data), **options)


def test_few_images_teach_through_views_with_the_norms_statistics_frozen():
    model, data = as_if_trained(CifarResNet(1, classes=4)), list(torch.randn(4, 16, 3, 16, 16))
    small = gnnprune.prune(model, data, max_macs=0.5, scorer="l2", refit=False)
    trained, x = gnnprune.retrain(small, data, epochs=6).model, torch.randn(32, 3, 16, 16)
    assert relative_error(trained(x), model(x)) < 0.6 * relative_error(small.model(x), model(x))
    assert torch.equal(trained.bn1.running_mean, small.model.bn1.running_mean)


def test_views_are_new_images_with_no_labels():
    batch = Batch((), {"pixels": torch.rand(4, 3, 16, 16)}, torch.arange(4))
    view = mixed_views(batch)
    assert view.target is None and view.inputs[0].shape == (4, 3, 16, 16)
    assert relative_error(view.inputs[0], batch.inputs[0]) > 0.1
    assert holds_images(batch)
    assert not holds_images(Batch((batch.inputs[0], torch.ones(4, 16, 16))))


def test_an_embedding_table_is_left_alone_and_stays_trainable():
    model, data = tiny("bert"), [{"input_ids": torch.randint(1, 30, (16, 8))} for _ in range(4)]
    small = gnnprune.prune(model, data, max_macs=0.5, scorer="l2", refit=False)
    trained = gnnprune.retrain(small, data, epochs=4)
    before, after = (m.model.get_input_embeddings().weight for m in (small, trained))
    assert not trained.retraining.kept_start
    assert torch.equal(before, after) and after.requires_grad


@pytest.mark.parametrize(
    "spell", [list, np.array, lambda values: [{"y": torch.tensor(value)} for value in values]]
)
def test_targets_that_are_not_tensors_stay_with_their_inputs(spell):
    data, model = [(x, spell(x[:, 0].tolist())) for x in torch.randn(8, 16, 6)], mlp()
    inputs, pairs = [], []
    model.register_forward_pre_hook(lambda _, args: inputs.append(args[0][:, 0].tolist()))

    def loss(output, target):
        pairs.append(inputs[-1] == [float(y["y"] if isinstance(y, dict) else y) for y in target])
        return 0 * output.sum()

    small = gnnprune.prune(model, data, ratio=0.5, refit=False, task="outputs")
    gnnprune.retrain(small, data, epochs=4, loss=loss)
    assert len(pairs) > 32 and all(pairs)


def test_the_judge_gets_no_batch_of_one():
    data = list(torch.randn(33, 8, 6))
    small = gnnprune.prune(mlp(), data, ratio=0.5, validation=[torch.randn(8, 6)])
    assert [len(x) for x in _hold_out(data, small, small.task, 0)[1].samples] == [8, 8, 8, 8, 2]


def test_a_recurrent_layers_dropout_is_off_while_it_learns_and_back_after():
    model, data = nn.LSTM(3, 4, 2, batch_first=True, dropout=0.5).eval(), [torch.randn(2, 5, 3)]
    batches, seen = Batches(data), []
    model.register_forward_hook(lambda _, __, output: seen.append(output[0].detach()))
    trained = retrain(
        model, model, batches, next(iter(batches)), retraining_schedule(), task=Outputs()
    )
    torch.testing.assert_close(seen[-1], seen[0])
    assert trained.dropout == 0.5


def test_the_classic_rate_does_not_wreck_a_network_with_batch_norms():
    model, data = as_if_trained(CifarResNet(1, classes=4)), list(torch.randn(16, 16, 3, 8, 8))
    small = gnnprune.prune(model, data, max_macs=0.5, scorer="l2", refit=False)
    schedule, x = replace(retraining_schedule(3, lr=0.1), decay="steps"), torch.randn(64, 3, 8, 8)
    trained = retrain(
        small.model,
        model,
        Batches(data),
        Batch((x,)),
        schedule,
        task=small.task,
        taps=small.cut.taps,
    )
    assert relative_error(trained(x), model(x)) < 0.8 * relative_error(small.model(x), model(x))
