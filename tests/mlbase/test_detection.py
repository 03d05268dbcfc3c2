"""Detectors are judged by average precision, in whichever form they give their boxes."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchvision.ops import box_convert, box_iou, nms

import gnnprune
from mlbase.batches import Batch
from mlbase.tasks.finding import find_task
from tests.helpers import Then, compared

CLASSES, QUERIES = 3, 12


def scenes(count=40):
    """(N, Q, 4 + C): a centre and a size, and logits. About one query in four is sure."""
    centres = torch.rand(count, QUERIES, 2) + 3 * torch.arange(QUERIES)[:, None]
    boxes = torch.cat([centres, 0.5 + torch.rand(count, QUERIES, 2)], 2)
    is_object = torch.rand(count, QUERIES, 1) < 0.3
    own = F.one_hot(torch.randint(CLASSES, (count, QUERIES)), CLASSES) * is_object
    return torch.cat([boxes, 7 * own - 5 + torch.randn(count, QUERIES, CLASSES)], 2)


def disturbed(x):
    return x + torch.tensor([0.08] * 4 + [2.5] * CLASSES) * (1000 * x).sin()


def listed(x):
    found = []
    for image in x:
        scores, place = image[:, 4:].sigmoid().flatten().sort(descending=True)
        boxes = box_convert(image[place // CLASSES, :4], "cxcywh", "xyxy")
        found.append({"boxes": boxes, "labels": place % CLASSES, "scores": scores})
    return found


def confident(images):
    return [{k: x[k][x["scores"] > 0.5] for k in ("boxes", "labels")} for x in images]


def average_precision(found, truth):
    areas = []
    for label in range(CLASSES):
        rows = [
            (float(score), i, box)
            for i, x in enumerate(found)
            for box, own, score in zip(x["boxes"], x["labels"], x["scores"], strict=True)
            if own == label and score > 0.02
        ]
        rows.sort(key=lambda row: -row[0])
        true = [x["boxes"][x["labels"] == label] for x in truth]
        overlaps = [box_iou(box[None], true[i])[0].tolist() for _, i, box in rows]
        for least in np.linspace(0.5, 0.95, 10):
            taken, right = set(), []
            for (_, i, _), own in zip(rows, overlaps, strict=True):
                free = [(x, j) for j, x in enumerate(own) if x >= least and (i, j) not in taken]
                taken |= {(i, max(free)[1])} if free else set()
                right.append(len(taken))
            recall = np.array(right) / sum(map(len, true))
            precision = np.array(right) / np.arange(1, len(right) + 1)
            areas += [precision[recall >= x].max(initial=0) for x in np.linspace(0, 1, 101)]
    return 100 * np.mean(areas)


def packed(x):
    return torch.cat([100 * x[..., :4], x[..., 4:].sigmoid()], 2)


def with_objectness(x):
    sure, classes = x[..., 4:].sigmoid().amax(2, keepdim=True), x[..., 4:].sigmoid()
    return torch.cat([x[..., :4], sure, classes / sure], 2)


@pytest.mark.parametrize(
    ("form", "task"),
    [
        (lambda x: {"logits": x[..., 4:], "pred_boxes": x[..., :4]}, None),
        (listed, None),
        (packed, "detection"),
        (lambda x: packed(x).mT, "detection"),
        (with_objectness, "detection"),
        (lambda x: (box_convert(x[..., :4], "cxcywh", "xyxy"), x[..., 4:].sigmoid()), "detection"),
    ],
)
def test_without_labels_the_originals_confident_boxes_are_the_truth(form, task):
    x = scenes()
    quality = compared(Then(form), Then(lambda x: form(disturbed(x))), x.split(10), task)
    wanted = average_precision(listed(disturbed(x)), confident(listed(x)))
    assert (quality.before, quality.after) == pytest.approx((100, wanted), abs=0.2)
    assert 20 < wanted < 70 and 1 < quality.error < 5


def test_labels_are_in_the_form_of_the_models_boxes():
    def form(x):
        return {"logits": x[..., 4:], "pred_boxes": x[..., :4]}

    truth = confident(listed(exact := scenes()))
    labels = [
        {"class_labels": x["labels"], "boxes": box_convert(x["boxes"], "xyxy", "cxcywh")}
        for x in truth
    ]
    x = (exact + disturbed(exact)) / 2
    data = [{"x": x[i : i + 2], "labels": labels[i : i + 2]} for i in range(0, len(x), 2)]
    quality = compared(Then(form), Then(lambda x: form(disturbed(x))), data)
    wanted = [average_precision(listed(one), truth) for one in (x, disturbed(x))]
    assert quality.name == "average precision"
    assert [quality.before, quality.after] == pytest.approx(wanted, abs=0.3)


def test_a_class_for_no_object_and_repeated_boxes_are_found():
    sample = [Batch((scenes(),))]
    softmax = Then(
        lambda x: {"logits": F.pad(x[..., 4:] + 5, (0, 1), value=5), "boxes": x[..., :4]}
    )
    form = find_task(softmax, sample).candidates
    assert (form.scoring, form.suppresses) == ("softmax", False)
    thrice = Then(lambda x: packed(x.repeat(1, 3, 1)))
    assert find_task(thrice, sample, "detection").candidates.suppresses


def test_the_projections_gradient_has_the_distances_curvature():
    x, direction = scenes(4), torch.randn(4, QUERIES, 4 + CLASSES) * torch.tensor([1] * 4 + [9] * 3)
    model = Then(lambda x: {"logits": x[..., 4:], "boxes": x[..., :4]})
    task, step = find_task(model, [batch := Batch((x,))]), torch.zeros((), requires_grad=True)
    slopes = [
        torch.autograd.grad(task.projection(model(x + step * direction), batch), step)[0]
        for _ in range(1000)
    ]
    rise = task.distance(model(x.double() + 1e-4 * direction), model(x.double()), batch) / 1e-8
    assert float(torch.stack(slopes).square().mean()) == pytest.approx(8 * float(rise), rel=0.15)


class Detector(nn.Module):
    """Its post-processing depends on the data, so only its body is captured."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(7, 64), nn.ReLU(), nn.Linear(64, 7))

    def forward(self, x):
        found = []
        for image in listed(x + self.body(x) / 4):
            count = len(image["scores"][image["scores"] > 0.02].tolist())
            kept = nms(
                image["boxes"][:count] + 99 * image["labels"][:count, None],
                image["scores"][:count],
                0.9,
            )
            found.append({key: value[kept] for key, value in image.items()})
        return found


@torch.no_grad()
def test_a_detector_that_is_pruned_in_parts_is_judged_by_its_detections():
    model, x = Detector(), scenes()
    small = gnnprune.prune(model, scenes().split(10), max_macs=0.1, validation=x.split(10))
    wanted = average_precision(small.model(x), confident(model(x)))
    assert small.parts and small.task.name == "detection"
    assert small.quality.after == pytest.approx(wanted, abs=0.2) and wanted < 90


def test_a_detector_that_finds_nothing_in_the_sample_is_judged_by_its_outputs():
    class Blind(Detector):
        def forward(self, x):
            return [{key: value[:0] for key, value in x.items()} for x in super().forward(x)]

    assert gnnprune.prune(Blind(), scenes().split(10), max_macs=0.5).task.name == "outputs"
