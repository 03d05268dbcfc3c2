"""COCO's average precision: over the classes, ten overlaps from 0.5 to 0.95, and 101 recalls."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision.ops import box_iou

from mlbase.tasks.measurement import Jackknife

MOST_DETECTIONS = 100
_OVERLAPS = torch.linspace(0.5, 0.95, 10, dtype=torch.float64)
_RECALLS = torch.linspace(0, 1, 101, dtype=torch.float64)
_MOST_DRAWS = 50


@dataclass(frozen=True)
class Boxes:
    """One image's `corners` (M, 4) as x0, y0, x1, y1, with `classes` (M,) and `scores` (M,)."""

    corners: Tensor
    classes: Tensor
    scores: Tensor

    def take(self, rows: Tensor) -> "Boxes":
        return Boxes(self.corners[rows], self.classes[rows], self.scores[rows])

    def best(self, count: int = MOST_DETECTIONS) -> "Boxes":
        """On the CPU, the surest first."""
        own = Boxes(self.corners.cpu(), self.classes.cpu(), self.scores.cpu().nan_to_num(0))
        return own.take(own.scores.argsort(descending=True, stable=True)[:count])


@dataclass(frozen=True)
class Matches:
    """One image's detections, whether each `is_right` (M, 10) at each overlap, and the classes of
    its true boxes."""

    found: Boxes
    is_right: Tensor
    true_classes: Tensor

    @classmethod
    def of(cls, found: Boxes, truth: Boxes) -> "Matches":
        """Each detection, the surest first, takes the free true box that it overlaps most."""
        overlaps = box_iou(found.corners.double(), truth.corners.double()).nan_to_num(0)
        # A box without area overlaps nothing, not even itself.
        overlaps[(found.corners[:, None] == truth.corners).all(2)] = 1
        overlaps *= found.classes[:, None] == truth.classes
        is_right = torch.zeros(len(overlaps), len(_OVERLAPS), dtype=torch.bool)
        is_free = torch.ones(len(_OVERLAPS), overlaps.shape[1], dtype=torch.bool)
        for row in (overlaps >= _OVERLAPS[0]).any(1).nonzero()[:, 0].tolist():
            overlap, box = (overlaps[row] * is_free).max(1)
            is_right[row] = hit = overlap >= _OVERLAPS
            is_free[hit, box[hit]] = False
        return cls(found, is_right, truth.classes)


def average_precision(images: Sequence[Matches]) -> tuple[Jackknife, float]:
    """In percent, and that at the overlap 0.5 alone. A draw is a group of images."""
    draws = min(len(images), _MOST_DRAWS)
    # The first row keeps every image, and each other leaves out one draw.
    keeps = torch.arange(-1, draws)[:, None] != torch.arange(len(images)) % draws
    scores = torch.cat([x.found.scores for x in images])
    order = scores.argsort(descending=True, stable=True)
    image = torch.repeat_interleave(torch.tensor([len(x.is_right) for x in images]))[order]
    classes = torch.cat([x.found.classes for x in images])[order]
    is_right = torch.cat([x.is_right for x in images])[order]
    true_classes = torch.cat([x.true_classes for x in images])
    true_image = torch.repeat_interleave(torch.tensor([len(x.true_classes) for x in images]))

    summed = torch.zeros(draws + 1, len(_OVERLAPS), dtype=torch.float64)
    present = torch.zeros(draws + 1, 1)
    for one in true_classes.unique().tolist():
        truths, own = keeps[:, true_image[true_classes == one]].sum(1), classes == one
        summed += _area(is_right[own].T, keeps[:, image[own]], truths)
        present += truths[:, None] > 0
    values = 100 * summed / present
    mean = values.mean(1, keepdim=True)
    return Jackknife(mean[0], mean[1:], 100 / len(true_classes)), float(values[0, 0])


def _area(is_right: Tensor, kept: Tensor, truths: Tensor) -> Tensor:
    """(G, 10), for one class: its detections (10, M) in order, those `kept` (G, M), and the number
    of true boxes (G,). Precision at a recall is the best at that recall or a higher one."""
    # Only right detections raise the recall, so only they can hold the best precision.
    useful = is_right.any(0)
    ranks = kept.cumsum(1)[:, None, useful].clamp_min(1)
    right = (is_right[:, useful] & kept[:, None, useful]).cumsum(2).double()
    envelope = (right / ranks).flip(2).cummax(2).values.flip(2)
    envelope = torch.cat([envelope, envelope.new_zeros(*envelope.shape[:2], 1)], 2)
    recall = right / truths.clamp_min(1)[:, None, None]
    places = torch.searchsorted(recall, _RECALLS.expand(*recall.shape[:2], -1).contiguous())
    return envelope.gather(2, places).mean(2)
