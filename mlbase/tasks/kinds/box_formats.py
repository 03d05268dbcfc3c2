"""The forms in which detectors give their boxes, and finding a model's from its outputs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor
from torchvision.ops import batched_nms, box_convert

from mlbase.batches import float_outputs
from mlbase.tasks.average_precision import Boxes
from mlbase.tasks.evidence import Evidence, is_in_unit_range
from mlbase.tasks.kinds.class_scores import two_classes

CONFIDENT = 0.5
_CANDIDATES, _SAME_OBJECT = 1000, 0.7
# A model that repeats more of its confident boxes than this expects them to be suppressed.
_REPEATED_SHARE = 0.2


@dataclass(frozen=True)
class Candidates:
    """A box (N, Q, 4) and class scores (N, Q, C) for each of Q queries or anchors. They are the
    outputs `boxes` and `scores`, or if that is one output, its first four columns and the rest.

    Columns lie along `axis`. A softmax's last class is "no object". With `objectness`, the first
    score multiplies the others. Boxes are `corners`, or else a centre and a size.
    """

    boxes: int
    scores: int
    axis: int = -1
    scoring: Literal["softmax", "sigmoid", "probabilities"] = "probabilities"
    objectness: bool = False
    corners: bool = False
    suppresses: bool = False

    @classmethod
    def find(cls, evidence: Evidence) -> "Candidates | None":
        if not (form := cls._placed(evidence)):
            return None
        outputs = [output for _, output in evidence.survey]
        boxes, scores = (
            torch.cat([x.flatten(0, 1) for x in own])
            for own in zip(*map(form._split, outputs), strict=True)
        )
        form = replace(form, corners=bool((boxes[:, 2:] >= boxes[:, :2]).all()))
        if not is_in_unit_range(scores):
            # Most queries find nothing, so where there is a class for that, it mostly wins.
            none_wins = (scores.argmax(1) == scores.shape[1] - 1).float().mean() > 0.5
            has_none = evidence.setting("num_labels") == scores.shape[1] - 1 or (
                scores.shape[1] > 1 and none_wins and scores[:, -1].median() > 0
            )
            form = replace(form, scoring="softmax" if has_none else "sigmoid")
        elif form.boxes == form.scores and scores.shape[1] > 1:
            # Class scores that are high in the background need an objectness to silence them.
            background = scores[:, 1:].amax(1).median()
            form = replace(form, objectness=bool(background > 0.1 > 2 * scores[:, 0].median()))
        confident, distinct = (
            sum(int((x.scores > CONFIDENT).sum()) for one in outputs for x in way.detections(one))
            for way in (form, replace(form, suppresses=True))
        )
        return replace(form, suppresses=distinct < (1 - _REPEATED_SHARE) * confident)

    @classmethod
    def _placed(cls, evidence: Evidence) -> "Candidates | None":
        outputs = dict(enumerate(evidence.outputs))
        dense = [index for index, x in outputs.items() if x.ndim == 3]
        boxes, scores = evidence.output_called("box"), evidence.output_called("logit", "score")
        if boxes is None or scores is None:
            boxes = next((index for index in dense if outputs[index].shape[2] == 4), None)
            scores = next((index for index in dense if index != boxes), None)
        if boxes in dense and scores in dense and boxes is not None and scores is not None:
            fits = outputs[boxes].shape == (*outputs[scores].shape[:2], 4)
            return cls(boxes, scores) if fits else None
        for axis in (1, 2) if dense else ():
            columns = outputs[dense[0]].movedim(axis, -1)
            if columns.shape[2] > 4 and is_in_unit_range(columns[..., 4:]):
                return cls(dense[0], dense[0], axis)
        return None

    def read(self, output: Any) -> tuple[Tensor, Tensor]:
        """Corners (N, Q, 4), and logits: (N, Q, C + 1) of a softmax, or else (N, Q, C, 2)."""
        boxes, scores = self._split(output)
        if self.objectness:
            scores = scores[..., :1] * scores[..., 1:]
        if self.scoring != "softmax":
            scores = two_classes(scores, probabilities=self.scoring == "probabilities")
        return self.as_corners(boxes), scores

    def as_corners(self, boxes: Tensor) -> Tensor:
        return boxes if self.corners else box_convert(boxes, "cxcywh", "xyxy")

    def probabilities(self, logits: Tensor) -> Tensor:
        """(N, Q, C)."""
        return (
            logits.softmax(-1)[..., :-1]
            if self.scoring == "softmax"
            else logits.softmax(-1)[..., 1]
        )

    def detections(self, output: Any) -> list[Boxes]:
        corners, logits = self.read(output)
        found = []
        for own, scores in zip(corners.cpu(), self.probabilities(logits).cpu(), strict=True):
            if self.scoring == "softmax":
                boxes = Boxes(own, scores.argmax(1), scores.amax(1)).best(_CANDIDATES)
            else:
                best, place = scores.flatten().topk(min(_CANDIDATES, scores.numel()))
                boxes = Boxes(own[place // scores.shape[1]], place % scores.shape[1], best)
            if self.suppresses:
                kept = batched_nms(boxes.corners, boxes.scores, boxes.classes, _SAME_OBJECT)
                boxes = boxes.take(kept)
            found.append(boxes.best())
        return found

    def _split(self, output: Any) -> tuple[Tensor, Tensor]:
        outputs = float_outputs(output)
        if self.boxes != self.scores:
            return outputs[self.boxes], outputs[self.scores]
        columns = outputs[self.boxes].movedim(self.axis, -1)
        return columns[..., :4], columns[..., 4:]


def listed_boxes(images: Any) -> list[Boxes] | None:
    """From a dict for each image, with `boxes`, `labels` or `class_labels`, and any `scores`."""
    is_list = isinstance(images, tuple | list) and len(images) > 0
    if not is_list or not all(isinstance(x, Mapping) and "boxes" in x for x in images):
        return None
    found = []
    for image in images:
        boxes = torch.as_tensor(image["boxes"]).as_subclass(Tensor).cpu().float().reshape(-1, 4)
        classes = image.get("class_labels", image.get("labels", torch.zeros(len(boxes))))
        scores = image.get("scores", torch.ones(len(boxes)))
        found.append(Boxes(boxes, torch.as_tensor(classes).cpu().long(), scores.cpu()))
    return found
