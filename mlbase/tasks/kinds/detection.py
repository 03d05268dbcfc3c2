"""Boxes with classes and scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from mlbase.batches import Batch, float_outputs
from mlbase.errors import InputError
from mlbase.tasks.average_precision import Boxes, Matches, average_precision
from mlbase.tasks.evidence import Evidence
from mlbase.tasks.kinds.box_formats import CONFIDENT, Candidates, listed_boxes
from mlbase.tasks.kinds.class_scores import ClassScores, kl_direction, summed_kl
from mlbase.tasks.kinds.outputs import Outputs
from mlbase.tasks.measurement import Measurement, is_near_chance
from mlbase.tasks.task import Task

# Sides that each move by a tenth of the box cost about half of its average precision. So does a
# divergence of half a nat in its class, and this makes the two alike.
_SHIFT = 0.3


@dataclass(frozen=True)
class Detection(Task):
    """The output is `candidates`, or else a list of finished detections for each image.

    The measure is average precision. Without labels, the true boxes are the original's that score
    at least `confident`. An image's distance is the sum over its candidates of
    KL(reference's classes || output's) + p log(1 + |error of the corners / (0.3 size)|^2),
    with p the reference's highest probability of an object, and size its box's width or height.
    """

    name: ClassVar[str] = "detection"
    hidden_weight: ClassVar[float] = ClassScores.hidden_weight

    candidates: Candidates | None = None
    confident: float = CONFIDENT

    @classmethod
    def of(cls, evidence: Evidence) -> "Detection":
        if _finished(evidence.output) is not None:
            return cls()
        if candidates := Candidates.find(evidence):
            return cls(candidates=candidates)
        raise InputError(
            f"The task '{cls.name}' needs boxes (N, Q, 4) and scores (N, Q, C), or both in one "
            "tensor, or a dict of `boxes`, `labels` and `scores` for each image."
        )

    @classmethod
    def is_possible(cls, evidence: Evidence) -> bool:
        has_boxes = evidence.output_called("box") is not None or listed_boxes(evidence.batch.target)
        # Average precision of the boxes would not show what masks or keypoints lose.
        return bool(has_boxes) and evidence.output_called("mask", "keypoint") is None

    def is_evident(self, evidence: Evidence) -> bool:
        return any(len(x.scores) for _, output in evidence.survey for x in self._detections(output))

    def fitted(self, evidence: Evidence) -> Self:
        """A model that is never that sure still gets about one true box for every other image."""
        images = [x.scores for _, output in evidence.survey for x in self._detections(output)]
        best = torch.cat(images).sort(descending=True).values[: math.ceil(len(images) / 2)]
        is_sure = not len(best) or best[0] > CONFIDENT
        return replace(self, confident=CONFIDENT if is_sure else float(best[-1]))

    def distance(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        if not (form := self.candidates):
            new, old = ([x.shape for x in float_outputs(one)] for one in (output, reference))
            if new != old:
                return torch.tensor(math.nan)
            return Outputs().distance(output, reference, batch)
        (boxes, logits), (old_boxes, old_logits) = form.read(output), form.read(reference)
        shifts = ((boxes - old_boxes) / _tolerance(old_boxes)).square().sum(2).log1p()
        weights = form.probabilities(old_logits).amax(2)
        return (summed_kl(logits, old_logits) + (weights * shifts).sum()) / len(boxes)

    def projection(self, output: Any, batch: Batch) -> Tensor:
        if not (form := self.candidates):
            return Outputs().projection(output, batch)
        boxes, logits = form.read(output)
        weights = form.probabilities(logits.detach()).amax(2, keepdim=True)
        direction = torch.randn_like(boxes) * (2 * weights).sqrt() / _tolerance(boxes.detach())
        return (logits * kl_direction(logits)).sum() + (boxes * direction).sum()

    def needs_reference(self, output: Any, batch: Batch) -> bool:
        return listed_boxes(batch.target) is None

    def tally(self, output: Any, reference: Any, batch: Batch) -> list[Matches]:
        if (truth := listed_boxes(batch.target)) is None:
            truth = [x.take(x.scores >= self.confident) for x in self._detections(reference)]
        elif form := self.candidates:
            truth = [replace(x, corners=form.as_corners(x.corners)) for x in truth]
        return [Matches.of(*pair) for pair in zip(self._detections(output), truth, strict=True)]

    def score(self, tallies: Sequence[list[Matches]], labelled: bool) -> Measurement:
        images = list(chain(*tallies))
        if not (boxes := sum(len(x.true_classes) for x in images)):
            source = "The labels hold" if labelled else "The original finds"
            raise InputError(f"{source} no object in these images, so none can be seen to be lost.")
        precision, at_half = average_precision(images)
        found = sum(int(x.is_right[x.found.scores >= self.confident, 0].sum()) for x in images)
        return Measurement.of(
            "average precision" + ("" if labelled else " on the original's detections"),
            precision,
            others={"AP50": at_half, "recall of confident detections": 100 * found / boxes},
            near_chance=is_near_chance(at_half / 100, 0, 0),
        )

    def _detections(self, output: Any) -> list[Boxes]:
        if self.candidates:
            return self.candidates.detections(output)
        return [boxes.best() for boxes in _finished(output) or ()]


def _finished(output: Any) -> list[Boxes] | None:
    images = listed_boxes(output)
    return images if images and all("scores" in image for image in output) else None


def _tolerance(corners: Tensor) -> Tensor:
    """(N, Q, 4). A box without area is judged as a small one."""
    sizes = (corners[..., 2:] - corners[..., :2]).abs()
    return _SHIFT * sizes.clamp_min(0.01 * float(sizes.mean()) + 1e-12).repeat(1, 1, 2)
