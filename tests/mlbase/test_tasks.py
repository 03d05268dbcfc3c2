import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gnnprune
from mlbase.batches import Batch
from mlbase.data.sampling import draw_sample
from mlbase.errors import InputError
from mlbase.tasks.finding import find_task
from mlbase.tasks.kinds.classification import Classification

VOCABULARY, LENGTH = 11, 6
GENERATOR = torch.Generator().manual_seed(0)
IDS = torch.randint(1, VOCABULARY, (32, LENGTH), generator=GENERATOR)
MASK = (torch.arange(LENGTH) < torch.randint(2, LENGTH + 1, (32, 1), generator=GENERATOR)).long()
ROWS, MAPS = torch.randn(32, 5, generator=GENERATOR), torch.randn(32, 3, 4, 4, generator=GENERATOR)
MAP_CLASSES = MAPS.mean((2, 3)).argmax(1)


class Words(nn.Module):
    """Each position sees those before it or, unless `causal`, all the real ones."""

    def __init__(self, outputs, causal=False):
        super().__init__()
        self.table, self.causal = nn.Embedding(VOCABULARY, 8), causal
        self.head = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, outputs))

    def forward(self, ids, mask=None):
        x = self.table(ids)
        seen = x if mask is None else x * mask[..., None]
        return self.head(x + (seen.cumsum(1) if self.causal else seen.sum(1, keepdim=True)))


class Ending(nn.Module):
    def __init__(self, body, end):
        super().__init__()
        self.body, self.end = body, end

    def forward(self, x):
        return self.end(self.body(x))


def task_for(model, batch, name=None):
    return find_task(model, draw_sample([batch], 32), name)


def linear(end=lambda y: y):
    return Ending(nn.Linear(5, 4), end)


def as_encoder(y):
    return {"last_hidden_state": y[:, None], "pooler_output": y.tanh()}


def with_scores(features):
    return features, features.mean((2, 3))


@pytest.mark.parametrize(
    ("build", "batch", "name"),
    [
        (linear, (ROWS, IDS[:, 0] % 4), "classification"),
        (lambda: linear(lambda y: {"logits": y}), ROWS, "classification"),
        (linear, (ROWS, IDS[:, :1] % 4), "classification"),
        (linear, (ROWS, F.one_hot(IDS[:, 0] % 4).float()), "classification"),
        (lambda: nn.Linear(5, 1), (ROWS, (ROWS[:, :1] > 0).float()), "classification"),
        (lambda: nn.Linear(5, 1), (ROWS, IDS[:, 0]), "outputs"),
        (linear, (ROWS, ROWS[:, :4] > 0), "multi-label"),
        (lambda: nn.Conv2d(3, 1, 1), (MAPS, (MAPS[:, :1] > 0).float()), "multi-label"),
        (lambda: linear(nn.Softmax(1)), ROWS, "classification"),
        (lambda: linear(nn.LogSoftmax(1)), ROWS, "classification"),
        (lambda: Ending(nn.BatchNorm2d(3), with_scores), (MAPS, MAP_CLASSES), "classification"),
        (linear, ROWS, "outputs"),
        (linear, (ROWS, ROWS[:, :4]), "outputs"),
        (lambda: linear(lambda y: {"logits": y}), (ROWS, ROWS[:, :4]), "outputs"),
        (lambda: linear(lambda y: {"logits": y, "boxes": y.sin()}), (ROWS, IDS[:, 0]), "outputs"),
        (lambda: linear(F.normalize), ROWS, "embedding"),
        (lambda: linear(lambda y: {"embeddings": y}), ROWS, "embedding"),
        (lambda: linear(as_encoder), (ROWS, IDS[:, 0] % 4), "embedding"),
        (lambda: Words(3), (IDS, IDS % 3), "tokens"),
        (lambda: Words(3), (IDS, IDS + 50), "outputs"),
        (lambda: nn.Conv2d(3, 7, 1), (MAPS, (MAPS[:, 0] > 0) * 255), "tokens"),
        (lambda: nn.Conv2d(3, 7, 1), (MAPS, MAPS), "outputs"),
        (lambda: Words(VOCABULARY, causal=True), IDS, "language-model"),
        (lambda: Words(VOCABULARY, causal=True), (IDS, IDS), "language-model"),
        (lambda: Words(VOCABULARY, causal=True), (IDS[:, :-1], IDS[:, 1:]), "language-model"),
        (lambda: Words(VOCABULARY, causal=True), (IDS, IDS.flip(1)), "tokens"),
        (lambda: Words(VOCABULARY), (IDS, IDS), "tokens"),
    ],
)
def test_the_kind_follows_from_the_outputs_and_labels(build, batch, name):
    assert task_for(build(), batch).name == name


def test_targets_that_a_stated_task_cannot_read_get_a_warning():
    with pytest.warns(UserWarning, match="takes the data as unlabelled"):
        task_for(linear(), (ROWS, ROWS[:, :4]), "classification")


def test_a_classifier_is_measured_by_its_labels_or_else_by_the_original():
    model, original, labels = linear(), linear(), IDS[:, 0] % 4
    task = task_for(model, ROWS, "classification")
    for target, wanted, name in (
        (labels, labels, "accuracy"),
        (None, original(ROWS).argmax(1), "top-1 agreement"),
    ):
        batch = Batch((ROWS,), {}, target)
        found = task.measure(model, [batch.take(slice(5)), batch.take(slice(5, 32))], original)
        right = 100 * float((model(ROWS).argmax(1) == wanted).double().mean())
        assert (found.name, found.value) == (name, pytest.approx(right))
    with pytest.raises(InputError, match="needs the original"):
        task.measure(model, [Batch((ROWS,))])


@torch.no_grad()
def test_a_segmenter_is_measured_on_the_pixels_that_have_a_class():
    model, labels = nn.Conv2d(3, 4, 1), torch.randint(4, (32, 4, 4))
    labels[:, 0] = 255
    found = task_for(model, (MAPS, labels)).measure(model, [Batch((MAPS,), {}, labels)])
    right = (model(MAPS).argmax(1) == labels)[:, 1:].double().mean()
    assert found.value == pytest.approx(100 * float(right))
    assert found.loss == pytest.approx(
        float(F.cross_entropy(model(MAPS), labels, ignore_index=255))
    )


@pytest.mark.parametrize("labels", [None, IDS.masked_fill(MASK == 0, -100), "shifted"])
@torch.no_grad()
def test_perplexity_is_of_the_next_real_token(labels):
    model = Words(VOCABULARY, causal=True)
    following = F.pad(IDS.masked_fill(MASK == 0, -100)[:, 1:], (0, 1), value=-100)
    batch = Batch((IDS, MASK), {}, following if isinstance(labels, str) else labels)
    found = task_for(model, batch).measure(model, [batch])
    expected = math.exp(F.cross_entropy(model(IDS, MASK).mT, following))
    assert (found.name, found.value) == ("perplexity", pytest.approx(expected, rel=1e-5))


@pytest.mark.parametrize(
    "name", ["tokens", "language-model", "multi-label", "embedding", "outputs"]
)
def test_the_projections_gradient_has_the_distances_curvature(name):
    model, batch = Words(VOCABULARY, causal=True), Batch((IDS, MASK))
    task, output, direction = (
        task_for(model, batch, name),
        model(IDS, MASK).detach(),
        torch.randn(32, LENGTH, VOCABULARY),
    )
    step = torch.zeros((), requires_grad=True)
    slopes = [
        torch.autograd.grad(task.projection(output + step * direction, batch), step)[0]
        for _ in range(600)
    ]
    rise = task.distance(output.double() + 1e-3 * direction, output.double(), batch) / 1e-6
    # For the sum over the samples, a second-order rise is half the curvature.
    expected = 2 * len(batch) * rise
    assert float(torch.stack(slopes).square().mean()) == pytest.approx(float(expected), rel=0.2)


@pytest.mark.parametrize(
    "name", ["tokens", "language-model", "multi-label", "embedding", "outputs"]
)
def test_what_fills_the_padding_changes_no_stage_of_pruning(name):
    model, results = Words(VOCABULARY, causal=True), []
    for filler in (0, 7):
        data = [((IDS.masked_fill(MASK == 0, filler), MASK), None)]
        small = gnnprune.prune(model, data, max_macs=0.6, task=name)
        results.append(gnnprune.retrain(small, data).model.state_dict())
    torch.testing.assert_close(*results)


def test_a_mask_that_marks_the_padding_is_read_as_that():
    model = Words(3)
    for mask in (MASK, 1 - MASK):
        batch = Batch((IDS, mask))
        assert torch.equal(task_for(model, batch).padding.real(batch), MASK.bool())


def test_an_embeddings_padding_index_marks_the_padding():
    model, batch = Words(3), Batch((IDS * MASK,))
    model.table.padding_idx = 0
    assert torch.equal(task_for(model, batch).padding.real(batch), MASK.bool())


@pytest.mark.parametrize(
    ("build", "batch", "axis"),
    [
        (lambda: nn.Conv2d(3, 4, 1), Batch((MAPS,), {}, (MAPS[:, 0] > 0).long()), 1),
        (lambda: Words(VOCABULARY, causal=True), Batch((IDS,)), -1),
    ],
)
@torch.no_grad()
def test_a_softmax_at_each_position_changes_no_figure(build, batch, axis):
    original, changed, figures = build(), build(), []
    for end in (nn.Identity(), nn.Softmax(axis)):
        task, model = task_for(Ending(original, end), batch), Ending(changed, end)
        distance = task.distance(batch.feed(model), end(batch.feed(original)), batch)
        figures.append((task.measure(model, [batch]).loss, float(distance)))
    assert figures[1] == pytest.approx(figures[0], rel=1e-3)


@pytest.mark.parametrize("name", ["classification", "outputs"])
def test_scores_that_are_masked_by_minus_infinity_count_for_nothing(name):
    model, batch = linear(lambda y: F.pad(y, (0, 1), value=-math.inf)), Batch((ROWS,))
    task, reference = task_for(model, batch, name), model(ROWS).detach()
    output = (1.5 * reference).requires_grad_()
    distance = task.distance(output, reference, batch)
    plain = task_for(model.body, batch, name).distance(output[:, :4], reference[:, :4], batch)
    assert distance.item() == pytest.approx(plain.item() * (0.8 if name == "outputs" else 1))
    assert torch.autograd.grad(distance, output)[0].isfinite().all()


def test_only_classes_that_could_be_the_answer_count_in_its_distance():
    task, batch = Classification(), Batch((ROWS,), {}, None)
    old = torch.randn(32, 100) + 9 * (torch.arange(100) < 10)
    noise, outsider = torch.randn(32, 100) * (torch.arange(100) >= 10), torch.eye(100)[50]
    assert task.answer_distance(old + noise / 2, old, batch) == 0
    assert task.distance(old + noise / 2, old, batch) > 0.02
    assert task.answer_distance(old + 15 * outsider, old, batch) > 1
    few = old[:, :10], old[:, 10:20], batch
    assert task.answer_distance(*few) == pytest.approx(task.distance(*few))
