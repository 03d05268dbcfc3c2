"""One class for each sample, or for each of its positions."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from mlbase.batches import Batch, float_outputs
from mlbase.tasks.evidence import Evidence
from mlbase.tasks.kinds.class_scores import (
    IGNORED,
    ClassScores,
    are_distributions,
    are_zeros_and_ones,
    contending_classes,
    integer_target,
    recall_of,
    two_classes,
)
from mlbase.tasks.measurement import is_near_chance, mean_recall
from mlbase.tasks.task import AmbiguousTask

# Segmentation data sets mark the pixels that have no class so.
_VOID = 255
# With fewer outputs for each class, a model is too narrow to be an encoder.
_WIDE = 4


@dataclass(frozen=True)
class Classification(ClassScores):
    """Scores (N, C) and labels (N,), (N, 1) or one-hot. A `binary` model gives a single score."""

    name: ClassVar[str] = "classification"

    binary: bool = False

    @classmethod
    def of(cls, evidence: Evidence) -> "Classification":
        index, scores = cls._find_output(evidence, "class scores of shape (N, C) or (N,)", 1, 2)
        if scores.shape[1:] in ((), (1,)):
            return cls(output=index, probabilities=evidence.are_probabilities(index), binary=True)
        return cls(output=index, probabilities=are_distributions(evidence, index))

    def is_evident(self, evidence: Evidence) -> bool:
        is_named = "logit" in evidence.names[self.output]
        is_encoder = evidence.is_named_as_vectors(self.output) and not is_named
        if is_encoder or evidence.setting("problem_type") == "regression":
            return False
        if evidence.batch.target is None:
            is_scores = is_named or self.probabilities or self._has_log_probabilities(evidence)
            return is_scores and evidence.heads == [self.output] and not self.binary
        logits = self.logits(evidence.outputs)
        labels = [self.labels(logits, batch) for batch in evidence.sample]
        known = [x for x in labels if x is not None]
        if len(known) < len(labels) or (self.binary and not all(map(are_zeros_and_ones, known))):
            return False
        if evidence.heads != [self.output]:
            return self._is_the_answer(evidence)
        classes = int(torch.cat(known).max()) + 1
        return is_named or classes >= logits.shape[1] or self._is_no_encoder(evidence)

    def logits(self, output: Any) -> Tensor:
        if not self.binary:
            return super().logits(output)
        scores = float_outputs(output)[self.output].flatten()
        return two_classes(scores, probabilities=self.probabilities)

    def labels(self, logits: Tensor, batch: Batch) -> Tensor | None:
        if not isinstance(target := batch.target, Tensor):
            return None
        if target.shape[1:] in ((), (1,)):
            is_whole = not target.is_floating_point() or torch.equal(target, target.round())
            return target.flatten().long() if is_whole else None
        return _one_hot_classes(target, -1) if target.shape[1:] == logits.shape[1:] else None

    def answer_distance(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        """Softened, a thousand classes count almost alike, and few of them could be the answer."""
        new, old = self.rows(output, batch), self.rows(reference, batch)
        classes = contending_classes(old, new)
        return self._softened_kl(new.gather(1, classes), old.gather(1, classes))

    def class_answers(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor] | None:
        return self.labelled_rows(output, batch)

    def _has_log_probabilities(self, evidence: Evidence) -> bool:
        return bool((self.logits(evidence.outputs).logsumexp(1).abs() < 1e-5).all())

    def _is_the_answer(self, evidence: Evidence) -> bool:
        """Whether the labels are for this output, and the others only lead up to it."""
        if evidence.final_heads == [self.output]:
            return self._is_no_encoder(evidence)
        if self._fits_labels(evidence) and _is_above_chance(*self._recall(evidence)):
            raise AmbiguousTask.among(
                f"The labels are for one of the model's {len(evidence.heads)} outputs.",
                classification="judges that one by its accuracy, and no other",
                outputs="keeps every output close to the original's",
            )
        return False

    def _is_no_encoder(self, evidence: Evidence) -> bool:
        """An original near chance is no classifier of these labels."""
        if not (self._fits_labels(evidence) and is_near_chance(*self._recall(evidence))):
            return True
        vectors = torch.cat([self.logits(output).cpu() for _, output in evidence.survey])
        labels = self._surveyed_labels(evidence)
        if vectors.shape[1] < _WIDE * len(labels.unique()):
            return False
        apart = torch.cdist(vectors, vectors)
        # A sample's copies are no neighbours.
        same = labels == labels[apart.masked_fill(apart < 1e-3 * apart.mean(), torch.inf).argmin(1)]
        recall = mean_recall(labels, same, torch.ones_like(same))
        if len(labels.unique()) > 1 and _is_above_chance(*recall):
            raise AmbiguousTask.among(
                f"The model's {vectors.shape[1]} outputs tell the labels apart, but its highest "
                "output is not the label.",
                embedding="if it is an encoder",
                classification="if the labels are numbered in another way than its classes",
                outputs="for anything else",
            )
        return False

    def _fits_labels(self, evidence: Evidence) -> bool:
        labels = self._surveyed_labels(evidence)
        labels, classes = labels[labels != IGNORED], self.logits(evidence.outputs).shape[1]
        rows = all(len(self.logits(output)) == len(b.target) for b, output in evidence.survey)
        return rows and len(labels) > 0 and bool(((labels >= 0) & (labels < classes)).all())

    def _surveyed_labels(self, evidence: Evidence) -> Tensor:
        labels = (self.labels(self.logits(output), batch) for batch, output in evidence.survey)
        return torch.cat([x.cpu() for x in labels if x is not None])

    def _recall(self, evidence: Evidence) -> tuple[float, float, float]:
        return recall_of([self.tally(output, None, batch) for batch, output in evidence.survey])


@dataclass(frozen=True)
class Tokens(ClassScores):
    """Tagging, with logits (N, T, C), or segmentation, with logits (N, C, ...)."""

    name: ClassVar[str] = "tokens"

    @classmethod
    def of(cls, evidence: Evidence) -> "Tokens":
        form = "class scores of shape (N, T, C) or (N, C, ...), with 2 or more classes"
        index, logits = cls._find_output(evidence, form, 3, 4, 5)
        axes = (-1, 1) if logits.ndim == 3 else (1, -1)
        tasks = [cls(output=index, axis=axis) for axis in axes]
        task = next(
            (t for t in tasks if not t.needs_reference(evidence.outputs, evidence.batch)), tasks[0]
        )
        if logits.shape[task.axis] < 2:
            raise cls._misfit(form, logits)
        return replace(task, probabilities=are_distributions(evidence, index, task.axis))

    def is_evident(self, evidence: Evidence) -> bool:
        if evidence.batch.target is None:
            return evidence.heads == [self.output] and "logit" in evidence.names[self.output]
        logits = self.logits(evidence.outputs)
        labels = self.labels(logits, evidence.batch)
        fits = labels is not None and int(labels.max()) < logits.shape[-1]
        return fits and evidence.final_heads == [self.output]

    def labels(self, logits: Tensor, batch: Batch) -> Tensor | None:
        labels, shape = integer_target(target := batch.target), logits.shape[:-1]
        if isinstance(target, Tensor) and target.shape == logits.movedim(-1, self.axis).shape:
            labels = _one_hot_classes(target, self.axis) if logits.shape[-1] > 1 else None
        if labels is None or labels.shape not in (shape, (shape[0], 1, *shape[1:])):
            return None
        labels = labels.reshape(shape).to(logits.device)
        ignored = (labels < 0) | ((labels == _VOID) & (logits.shape[-1] <= _VOID))
        if (real := self.real_positions(logits, batch)) is not None and real.shape == shape:
            ignored |= ~real
        return labels.masked_fill(ignored, IGNORED)

    def positions(self, logits: Tensor, batch: Batch) -> Tensor | None:
        labels = self.labels(logits, batch)
        return self.real_positions(logits, batch) if labels is None else labels != IGNORED


def is_one_hot(target: Tensor, axis: int) -> bool:
    return are_zeros_and_ones(target) and bool((target.sum(axis) == 1).all())


def _one_hot_classes(target: Tensor, axis: int) -> Tensor | None:
    return target.float().argmax(axis) if is_one_hot(target, axis) else None


def _is_above_chance(score: float, chance: float, error: float) -> bool:
    return score > chance + 3 * error
