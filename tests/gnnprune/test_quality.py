"""Every result says what it lost, on samples that no stage fitted."""

import functools
import itertools
import json
import math
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

import gnnprune
from mlbase.batches import Batch, Batches, bytes_held
from mlbase.data.sampling import draw_sample
from mlbase.modules import feed_copy
from mlbase.quality.comparison import Comparison
from mlbase.quality.meter import QualityMeter, Validation
from mlbase.tasks.finding import find_task
from mlbase.tasks.kinds.classification import Classification
from pruning.core.held_out import all_fingerprints
from pruning.core.set_aside import SET_ASIDE, SET_ASIDE_TO_CHOOSE, spare_count
from tests.helpers import convnet, images, same_weights
from tests.helpers import trained_convnet as train_convnet

trained_convnet = functools.cache(train_convnet)


def hits(model, data):
    return torch.cat([model(x).argmax(1) == y for x, y in data]).double()


def test_the_figures_are_those_of_the_validation_data():
    model, data = trained_convnet()
    train, dev = data[:8], data[8:]
    small = gnnprune.prune(model, train, max_macs=0.1, validation=iter(dev), scorer="l2")
    for result in (
        small,
        trained := gnnprune.retrain(small, train),
        gnnprune.quantize(trained, train),
    ):
        old, new = 100 * hits(model, dev), 100 * hits(result.model, dev)
        quality, change = result.quality, (new - old).numpy()
        assert (quality.name, quality.samples) == ("accuracy", len(old))
        assert (quality.before, quality.after) == pytest.approx(
            (old.mean().item(), new.mean().item())
        )
        margin = 1.96 * change.std() / math.sqrt(len(old))
        assert quality.interval == pytest.approx(
            (change.mean() - margin, change.mean() + margin), abs=0.1
        )
        assert repr(result).startswith(
            f"Accuracy: {old.mean():.2f}% before, {new.mean():.2f}% after"
        )


@pytest.mark.parametrize(
    ("samples", "to_measure", "to_choose"),
    [(20, 0, 0), (500, 62, 250), (3000, 256, 1500), (9000, 256, 2048)],
)
def test_a_search_sets_aside_half_of_a_small_set(samples, to_measure, to_choose):
    assert spare_count(samples, 1024, SET_ASIDE) == to_measure
    assert spare_count(samples, 1024, SET_ASIDE_TO_CHOOSE) == to_choose


def test_no_stage_fits_the_samples_that_are_set_aside():
    model, seen = convnet(), []
    data = images(batches=16)
    small = gnnprune.prune(model, data, max_macs=0.5)
    aside = small.validation.reserved
    assert small.quality.samples == len(aside) == 32
    assert "set aside" in repr(small) and not aside & small.fitted

    def spy(output, target):
        return 0 * output.sum()

    def record(module, inputs):
        if torch.is_grad_enabled():
            seen.append(Batch(inputs))

    small.model.register_forward_pre_hook(record)
    trained = gnnprune.retrain(small, data, loss=spy)
    fitted = set(all_fingerprints(seen, small.task))
    assert len(fitted) > 150 and not fitted & aside
    assert trained.quality.before == small.quality.before


def test_quantization_leaves_them_out_too():
    small = gnnprune.prune(convnet(), images(batches=16), max_macs=0.5)
    with pytest.raises(gnnprune.InputError, match="Every sample"):
        gnnprune.quantize(small, small.validation.batches)


def test_too_few_samples_to_spare_are_called_so():
    small = gnnprune.prune(convnet(), images(), max_macs=0.5)
    assert small.quality.samples == 64 and "too few to spare" in repr(small)


def test_a_metric_replaces_the_measure_and_is_passed_on():
    model, data = convnet(), images()
    loss = nn.functional.cross_entropy
    small = gnnprune.prune(
        model, data, ratio=0.3, validation=data[:3], metric=loss, higher_is_better=False
    )
    tiny = gnnprune.quantize(small, data)
    before, after = (
        sum(loss(m(x), y).item() for x, y in data[:3]) / 3 for m in (model, tiny.model)
    )
    assert (tiny.quality.before, tiny.quality.after) == pytest.approx((before, after), rel=1e-4)
    assert tiny.quality.drop == pytest.approx(100 * (after - before) / before, abs=0.01)


def test_only_a_large_loss_is_warned_of():
    model, data = trained_convnet()
    with pytest.warns(UserWarning, match="accuracy went from .* Retrain it"):
        gnnprune.prune(model, data, max_macs=0.1, scorer="random", refit=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*went from")
        gnnprune.prune(model, data, max_macs=0.9)


def test_it_is_saved_and_shown(tmp_path):
    model = convnet()
    small = gnnprune.prune(model, images(), max_macs=0.5)
    small.save(tmp_path)
    assert gnnprune.open(tmp_path, model).quality == small.quality
    small.write_report(tmp_path / "report.html")
    figure = f"{small.quality.after:.2f}% after"
    assert figure in (tmp_path / "report.html").read_text()
    assert figure in small._repr_html_() and "<style>" not in small._repr_html_()


def test_a_figure_that_is_not_finite_is_saved_too():
    quality = Comparison(
        "perplexity", 20.0, math.inf, 1, (-math.inf, math.inf), math.inf, 1, "test", loss=2
    )
    assert (
        Comparison.from_json(json.loads(json.dumps(quality.to_json(), allow_nan=False))) == quality
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"validation": []}, "validation= cannot be used. It gave no batches"),
        ({"validation": torch.zeros(4, 3, 8, 8)}, "validation= cannot be used"),
        ({"validation": [torch.zeros(4, 5)]}, "validation data does not fit"),
        ({"higher_is_better": False}, "only with metric="),
        ({"metric": "accuracy"}, "metric= is a function"),
        ({"metric": lambda *_: 1.0}, "Give higher_is_better="),
        ({"metric": lambda output, _: output}, "must return one number"),
    ],
)
def test_a_mistake_is_named_before_any_scoring(options, cause):
    with pytest.raises(gnnprune.InputError, match=cause):
        gnnprune.prune(convnet(), images(), ratio=0.5, scorer=lambda *_: 1 / 0, **options)


def test_samples_that_all_agree_claim_no_certainty():
    model, data = convnet(), Batches(images(batches=2))
    meter = QualityMeter(model, Classification(), Validation(data))
    quality = meter.of_runner(lambda _, reference: 1.01 * reference, "")
    assert quality.after == quality.before and quality.interval[0] < -300 / 32 / 1.1


class Causal(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Embedding(12, 8), nn.Linear(8, 12))


@pytest.mark.parametrize(
    "task",
    [
        "classification",
        "multi-label",
        "ranking",
        "tokens",
        "language-model",
        "embedding",
        "outputs",
    ],
)
def test_the_standard_error_is_the_spread_over_fresh_samples(task):
    model = Causal() if task in ("tokens", "language-model") else nn.Linear(8, 5)
    qualities, found = [], None
    for _ in range(80):
        x = torch.randint(12, (200, 6)) if isinstance(model, Causal) else torch.randn(200, 8)
        sample = [Batch((part,)) for part in x.split(100)]
        found = found or find_task(model, sample, task)
        noise = torch.randn(200, *model(x).shape[1:]).split(100)
        noisy = iter(noise)
        meter = QualityMeter(model, found, Validation(sample))
        qualities.append(meter.of_runner(lambda _, old, n=noisy: old + 0.3 * next(n), ""))
    spread = torch.tensor([q.after - q.before for q in qualities]).std()
    assert sum(q.error for q in qualities) / 80 == pytest.approx(spread, rel=0.25)


def test_labels_in_the_validation_data_alone_show_the_task():
    model, data = trained_convnet()
    small = gnnprune.prune(model, [x for x, _ in data[:4]], max_macs=0.7, validation=data[4:])
    assert small.task.name == "classification"
    assert small.quality.after == pytest.approx(100 * hits(small.model, data[4:]).mean().item())


@pytest.mark.parametrize("label", [-1, 99])
def test_labels_of_no_class_stop_only_the_validation_data(label):
    model, data = convnet(), [(x, torch.full_like(y, label)) for x, y in images()]
    with pytest.warns(UserWarning, match=f"label {label}.* agreement, with no labels"):
        tiny = gnnprune.quantize(gnnprune.prune(model, data, ratio=0.3), data, precisions=(8,))
    assert tiny.quality.name == "top-1 agreement"
    with pytest.raises(gnnprune.InputError, match=f"label {label}"):
        gnnprune.prune(model, data, ratio=0.3, validation=data)


class Jittered(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.01 * torch.randn_like(x), y


@pytest.mark.parametrize("buckets", [False, True])
def test_a_loader_that_augments_leaves_out_the_items_that_were_set_aside(buckets):
    x, y = (torch.cat(column) for column in zip(*images(batches=16), strict=True))
    plain = DataLoader(Subset(TensorDataset(x, y), range(255, 50, -1)), 32)
    small, varied, fitted = gnnprune.prune(convnet(), plain, max_macs=0.8), Jittered(x, y), []
    aside = torch.cat([batch.args[0] for batch in small.validation.batches])
    indices = set(torch.cdist(aside.flatten(1), x.flatten(1)).argmin(1).tolist())
    how = (
        {"batch_sampler": torch.arange(256).view(-1, 8).tolist()} if buckets else {"batch_size": 32}
    )
    small.model.register_forward_pre_hook(
        lambda _, inputs: (fitted if torch.is_grad_enabled() else []).append(inputs[0])
    )
    result = gnnprune.retrain(small, DataLoader(varied, **how))
    assert result.quality.measured_on == "set-aside" and result.retraining.held_out
    fitted = set(torch.cdist(torch.cat(fitted).flatten(1), x.flatten(1)).argmin(1).tolist())
    assert len(indices) >= 16 and not fitted & indices
    assert len(fitted) == 256 - len(indices) - result.retraining.samples


def test_a_loader_that_augments_other_items_gets_its_own_set_aside():
    data = images(batches=16)
    small = gnnprune.prune(convnet(), data, max_macs=0.8)
    varied = Jittered(*(torch.cat(x) for x in zip(*data, strict=True)))
    assert gnnprune.retrain(small, DataLoader(varied, 32)).quality.measured_on == "held-out"


def error_rate(output, target):
    return (output.argmax(1) != target).float().mean()


@pytest.mark.parametrize("is_trained", [True, False])
@pytest.mark.parametrize(
    ("metric", "higher"),
    [(nn.functional.cross_entropy, False), (error_rate, False), (lambda *x: -error_rate(*x), True)],
)
def test_damage_shows_a_metrics_direction(is_trained, metric, higher):
    model, data = trained_convnet() if is_trained else (convnet(), images())
    small = gnnprune.prune(model, data, max_macs=0.2, metric=metric, scorer="l2")
    assert small.quality.higher_is_better == higher
    assert small.quality.drop > 0 or not is_trained


class Precision:
    """Of class 0, over all batches, which is no mean of theirs."""

    def reset(self):
        self.right = self.claimed = 0

    def update(self, output, target):
        self.claimed += int((claims := output.argmax(1) == 0).sum())
        self.right += int((claims & (target == 0)).sum())

    def compute(self):
        return self.right / max(1, self.claimed)


@pytest.mark.parametrize("batch", [8, 1536])
def test_a_metric_may_gather_over_all_batches(batch):
    model, data = trained_convnet()
    x, y = (torch.cat(column) for column in zip(*data[8:], strict=True))
    dev = list(zip(x.split(batch), y.split(batch), strict=True))
    small = gnnprune.prune(model, data[:8], max_macs=0.1, validation=dev, metric=Precision())
    changes, outputs = [], [model(x), small.model(x)]
    for rows in [torch.arange(len(y)), *torch.randint(len(y), (200, len(y)))]:
        before, after = ((y[rows][z[rows].argmax(1) == 0] == 0).double().mean() for z in outputs)
        changes.append(float(after - before))
    quality = small.quality
    assert quality.after - quality.before == pytest.approx(changes[0]) and quality.higher_is_better
    assert quality.error == pytest.approx(float(torch.tensor(changes).std()), rel=0.5)


class Stream(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


@pytest.mark.parametrize("form", [list, iter, Stream, lambda x: DataLoader(Stream(x), None)])
def test_data_that_is_sorted_by_class_is_drawn_from_all_over(form):
    labels = (torch.arange(20_000) // 2000).split(500)
    sample = draw_sample(form([(y[:, None].float(), y) for y in labels]), 1000)
    drawn = torch.cat([batch.target for batch in sample])
    assert len(drawn) == 1000 and drawn.bincount().min() > 60
    assert torch.equal(torch.cat([batch.args[0][:, 0] for batch in sample]).long(), drawn)


def test_a_sorted_stream_that_passes_the_bound_is_refused():
    endless = ((torch.zeros(1000, 1), torch.full((1000,), i // 30)) for i in itertools.count())
    with pytest.raises(gnnprune.InputError, match=r"sorted by its labels.* 100,000 samples"):
        draw_sample(endless, 100)


def test_a_metric_keeps_its_direction_and_does_not_stop_pickling():
    def error(output, target):
        return nn.functional.cross_entropy(output, target)

    data = images()
    small = gnnprune.prune(convnet(), data, ratio=0.3, metric=error, higher_is_better=False)
    assert not gnnprune.retrain(small, data, metric=error).quality.higher_is_better
    assert pickle.loads(pickle.dumps(small)).quality == small.quality


def test_quantizing_a_saved_cut_still_shows_what_the_cut_lost(tmp_path):
    model, data = convnet(), images()
    (small := gnnprune.prune(model, data, max_macs=0.3)).save(tmp_path)
    tiny = gnnprune.quantize(gnnprune.open(tmp_path, model), data, precisions=(8,))
    assert str(small.quality) in repr(tiny)


def test_a_time_limit_ends_an_endless_stream(monkeypatch):
    monkeypatch.setattr("mlbase.data.streams.MOST_UNCOUNTED", 2000)

    class Endless(IterableDataset):
        def __iter__(self):
            return ((torch.randn(8, 3, 8, 8), torch.zeros(8).long()) for _ in itertools.count())

    stream = DataLoader(Endless(), batch_size=None)
    with pytest.warns(UserWarning, match="has not ended after 2,000 samples"):
        small = gnnprune.prune(convnet(), stream, ratio=0.3, calibration=64)
    assert gnnprune.retrain(small, stream, time_limit=1).retraining


def test_a_batch_with_large_outputs_is_measured_in_pieces(monkeypatch):
    model, data = trained_convnet()
    dev = [tuple(torch.cat(x)[:33] for x in zip(*data[8:], strict=True))]
    whole = gnnprune.prune(model, data[:4], max_macs=0.3, validation=dev).quality
    monkeypatch.setattr("mlbase.quality.meter._OUTPUT_BYTES", 1)
    sizes, see = [], QualityMeter._see
    monkeypatch.setattr(
        QualityMeter, "_see", lambda *args: sizes.append(len(args[3])) or see(*args)
    )
    pieces = gnnprune.prune(model, data[:4], max_macs=0.3, validation=dev).quality
    assert set(sizes) == {2, 3} and pieces.samples == 33
    for name in ("before", "after", "interval", "distance"):
        assert getattr(pieces, name) == pytest.approx(getattr(whole, name), rel=1e-4)


@pytest.mark.parametrize("metric", [None, error_rate, Precision()])
@pytest.mark.parametrize("as_loader", [False, True])
def test_a_chain_runs_the_original_on_the_validation_data_once(metric, as_loader, monkeypatch):
    data, dev = images(), [(x + 1, y) for x, y in images(batches=3, size=10)]
    if as_loader:
        dev = DataLoader(TensorDataset(*map(torch.cat, zip(*dev, strict=True))), 10, shuffle=True)
        monkeypatch.setattr("mlbase.quality.meter._HELD_INPUT_BYTES", 0)
    model, runs = convnet(), []

    def feed(network, batch):
        runs.append(len(batch) * same_weights(network, model))
        return feed_copy(network, batch)

    monkeypatch.setattr("mlbase.quality.meter.feed_copy", feed)
    options = {"validation": dev, "metric": metric, "scorer": "l2"}
    first, small = gnnprune.prune(model, data, ratio=[0.2, 0.4], **options)
    tiny = gnnprune.quantize(gnnprune.retrain(small, data), data, precisions=(8,))
    # Two more show how large the outputs are.
    assert sum(runs) in (30, 32) and tiny.quality.before == first.quality.before


def test_outputs_that_outgrow_the_bound_are_not_kept_and_none_are_pickled(monkeypatch):
    model, validation = convnet(), Validation(list(Batches(images())))
    kept = QualityMeter(model, Classification(), validation).of_original()
    assert bytes_held(validation.references) == 64 * 4 * 4
    copied = pickle.loads(pickle.dumps(validation))
    monkeypatch.setattr("mlbase.quality.references._MOST_BYTES", 600)
    assert QualityMeter(model, Classification(), copied).of_original() == kept
    assert bytes_held(copied.references) == 0


def test_validation_data_that_changes_gets_its_own_references():
    model, data, dev = convnet(), images(), images(batches=1)
    small = gnnprune.prune(model, data, ratio=0.3, validation=dev, scorer="l2")
    dev[0] = (-dev[0][0], model(-dev[0][0]).argmax(1))
    assert gnnprune.retrain(small, data).quality.before == 100
