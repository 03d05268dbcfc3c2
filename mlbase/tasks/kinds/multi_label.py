"""Labels that exclude no others, each with a sigmoid of its own."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from mlbase.batches import Batch, float_outputs, squeezed
from mlbase.tasks.evidence import Evidence
from mlbase.tasks.kinds.class_scores import IGNORED, ClassScores, are_zeros_and_ones, two_classes
from mlbase.tasks.kinds.classification import is_one_hot
from mlbase.tasks.measurement import Jackknife, Measurement


@dataclass(frozen=True)
class MultiLabel(ClassScores):
    """Scores (N, C), or (N, C, ...) as for masks, and labels of that shape. Each score is a choice
    between two classes. The measure is F1 over all of them: 2 TP / (2 TP + FP + FN)."""

    name: ClassVar[str] = "multi-label"

    @classmethod
    def of(cls, evidence: Evidence) -> "MultiLabel":
        index, _ = cls._find_output(evidence, "class scores of shape (N, C, ...)", 1, 2, 3, 4, 5)
        return cls(output=index, probabilities=evidence.are_probabilities(index))

    @classmethod
    def is_possible(cls, evidence: Evidence) -> bool:
        if kind := evidence.setting("problem_type"):
            return bool(kind == "multi_label_classification")
        return all(are_zeros_and_ones(batch.target) for batch in evidence.sample)

    def is_evident(self, evidence: Evidence) -> bool:
        if evidence.setting("problem_type"):
            return True
        sample, outputs = evidence.sample, evidence.outputs
        if outputs[self.output][0].numel() < 2 or evidence.final_heads != [self.output]:
            return False
        if self.needs_reference(outputs, evidence.batch):
            return False
        axes = [axis for axis in (1, -1) if evidence.batch.target.shape[axis] > 1]
        return not any(all(is_one_hot(batch.target, axis) for batch in sample) for axis in axes)

    def logits(self, output: Any) -> Tensor:
        return two_classes(float_outputs(output)[self.output], probabilities=self.probabilities)

    def labels(self, logits: Tensor, batch: Batch) -> Tensor | None:
        target, shape = batch.target, logits.shape[:-1]
        if not isinstance(target, Tensor) or squeezed(target.shape) != squeezed(shape):
            return None
        target = target.to(logits.device).reshape(shape).float()
        if bool((target > 1).any()):
            return None
        # A soft label counts as the nearer answer. NaN and negative ones are unknown.
        unknown = ~(target >= 0)
        if (real := self.positions(logits, batch)) is not None:
            unknown |= ~real
        return (target >= 0.5).long().masked_fill(unknown, IGNORED)

    def positions(self, logits: Tensor, batch: Batch) -> Tensor | None:
        scores = logits[..., 1]
        if (real := self.real_positions(scores, batch)) is None:
            return None
        return real.reshape(*real.shape, *[1] * (scores.ndim - 2)).expand_as(scores)

    def _measure(self, sums: Tensor, labelled: bool) -> Measurement:
        right, positions, _, true_positives = sums.T
        terms = torch.stack([2 * true_positives, 2 * true_positives + positions - right], 1)
        f1 = Jackknife.of(terms[:, None], _f1, 100 / max(1, int(terms[:, 1].sum())))
        return Measurement.of("F1" if labelled else "F1 against the original's labels", f1)


def _f1(sums: Tensor) -> Tensor:
    """Where no label is on and none is predicted, nothing is wrong."""
    return (100 * sums[..., 0] / sums[..., 1]).where(sums[..., 1] > 0, 100)
