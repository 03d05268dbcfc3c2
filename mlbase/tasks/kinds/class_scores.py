"""What tasks share whose output scores classes: for a sample, a position or a label."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from mlbase.batches import Batch, float_outputs
from mlbase.errors import InputError
from mlbase.tasks.evidence import Evidence
from mlbase.tasks.measurement import Jackknife, Measurement, is_near_chance, mean_recall
from mlbase.tasks.task import Task

DISTILLATION_TEMPERATURE = 4.0
IGNORED = -100
_LEAST_PROBABILITY = 1e-7
_CONTENDERS = 10


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean for logits (M, C), over the labels (M,) that are not `IGNORED`."""
    _check_classes(labels, logits.shape[1])
    labels = labels.to(logits.device, torch.long)
    if (labels == IGNORED).all():
        return 0 * logits.sum()
    return F.cross_entropy(logits, labels)


def _check_classes(labels: Tensor, classes: int) -> None:
    if (wrong := labels[(labels != IGNORED) & ((labels < 0) | (labels >= classes))]).numel():
        raise InputError(
            f"The data has label {int(wrong.max())}, and the network {classes} classes."
        )


def integer_target(target: Any) -> Tensor | None:
    return target.long() if isinstance(target, Tensor) and not target.is_floating_point() else None


def are_zeros_and_ones(target: Any) -> bool:
    """But for any that are `IGNORED`."""
    return isinstance(target, Tensor) and bool(
        ((target == 0) | (target == 1) | (target.float() == IGNORED)).all()
    )


def two_classes(scores: Tensor, *, probabilities: bool) -> Tensor:
    """Logits (..., 2) whose softmax is the sigmoid of `scores` (...), or is these probabilities."""
    if probabilities:
        scores = scores.clamp(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY).logit()
    return torch.stack([torch.zeros_like(scores), scores], -1)


def summed_kl(logits: Tensor, reference: Tensor) -> Tensor:
    """KL(softmax(reference) || softmax(logits)), summed over the rows of (..., C). A class that the
    reference masks by minus infinity adds nothing."""
    new, old = logits.log_softmax(-1), reference.log_softmax(-1)
    return (old.exp() * (old - new).masked_fill_(old.isneginf(), 0)).sum()


def contending_classes(old: Tensor, new: Tensor) -> Tensor:
    """(M, K): the classes that either of the logits (M, C) ranks highest. They keep their order, so
    that a tie falls as it does among all classes."""
    old, new = (x - x.amax(1, keepdim=True) for x in (old, new))
    return old.maximum(new).topk(min(_CONTENDERS, old.shape[1])).indices.sort().values


def are_distributions(evidence: Evidence, output: int, axis: int = -1) -> bool:
    """Whether the output has been through a softmax."""
    sums = evidence.outputs[output].sum(axis)
    return bool(((sums - 1).abs() < 1e-3).all()) and evidence.are_probabilities(output)


def kl_direction(logits: Tensor) -> Tensor:
    """A random direction (..., C) whose covariance is `summed_kl`'s Hessian, diag(p) - p p^T."""
    probabilities = logits.detach().softmax(-1)
    noise = probabilities.sqrt() * torch.randn_like(probabilities)
    return noise - probabilities * noise.sum(-1, keepdim=True)


@dataclass(frozen=True)
class Tally:
    """For each sample (N, 4): its right answers, its positions, their summed cross-entropy, and its
    right answers other than class 0. For each class that occurs (3, U): its number, its right
    answers and its labels."""

    samples: Tensor
    classes: Tensor


@dataclass(frozen=True)
class ClassScores(Task):
    """The `output`-th floating-point output holds logits along `axis`, or `probabilities`.
    Retraining learns from the labels if it `trusts_labels`.

    The distance is T^2 KL(softmax(reference / T) || softmax(output / T)), with T the temperature.
    """

    temperature: ClassVar[float] = DISTILLATION_TEMPERATURE
    hidden_weight: ClassVar[float] = 1500.0

    output: int = 0
    axis: int = -1
    probabilities: bool = False
    trusts_labels: bool = True

    @abstractmethod
    def labels(self, logits: Tensor, batch: Batch) -> Tensor | None:
        """The class at each position of logits (..., C), or `IGNORED`. None without labels."""

    def positions(self, logits: Tensor, batch: Batch) -> Tensor | None:
        """The mask of the positions of logits (..., C) that count, or None if all do."""
        return None

    def logits(self, output: Any) -> Tensor:
        scores = float_outputs(output)[self.output].movedim(self.axis, -1)
        return scores.clamp_min(_LEAST_PROBABILITY).log() if self.probabilities else scores

    def rows(self, output: Any, batch: Batch) -> Tensor:
        """The logits (M, C) of the positions that count."""
        logits = self.logits(output)
        counts = self.positions(logits, batch)
        return logits.flatten(0, -2) if counts is None else logits[counts.to(logits.device)]

    def distance(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        return self._softened_kl(self.rows(output, batch), self.rows(reference, batch))

    def _softened_kl(self, new: Tensor, old: Tensor) -> Tensor:
        summed = summed_kl(new / self.temperature, old / self.temperature)
        return self.temperature**2 * (summed / max(1, len(new)))

    def projection(self, output: Any, batch: Batch) -> Tensor:
        rows = self.rows(output, batch)
        summed = (rows * kl_direction(rows / self.temperature)).sum()
        return summed * math.sqrt(len(self.logits(output)) / max(1, len(rows)))

    def label_loss(self, output: Any, batch: Batch) -> Tensor | None:
        labelled = self.labelled_rows(output, batch) if self.trusts_labels else None
        return cross_entropy(*labelled) if labelled else None

    def needs_reference(self, output: Any, batch: Batch) -> bool:
        return self.labels(self.logits(output), batch) is None

    def hits(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        if labelled := self.labelled_rows(output, batch):
            return labelled[0].argmax(1) == labelled[1]
        return self.rows(output, batch).argmax(1) == self.rows(reference, batch).argmax(1)

    def labelled_rows(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor] | None:
        """Logits (M, C) and labels (M,) at the positions that have a label and count."""
        logits = self.logits(output)
        if (labels := self._checked_labels(logits, batch)) is None:
            return None
        known = labels != IGNORED
        return logits[known], labels[known]

    def self_labelled(self, output: Any, batch: Batch) -> Batch:
        logits, target = self.logits(output), batch.target
        labels = self.labels(logits, batch) if isinstance(target, Tensor) else None
        if labels is None or labels.numel() != target.numel():
            return batch
        # Labels that the task reads in another way, such as shifted ones, stay.
        own = logits.argmax(-1).reshape(target.shape).to(target)
        labels = labels.reshape(target.shape).to(target.device)
        is_plain = ((labels == target) | (labels == IGNORED)).all()
        return replace(batch, target=own.where(labels != IGNORED, target)) if is_plain else batch

    def tally(self, output: Any, reference: Any, batch: Batch) -> Any:
        logits = self.logits(output)
        if (labels := self._checked_labels(logits, batch)) is None:
            labels, counts = self.logits(reference).argmax(-1), self.positions(logits, batch)
            labels = labels if counts is None else labels.masked_fill(~counts, IGNORED)
        _check_classes(labels, logits.shape[-1])
        known, right = labels != IGNORED, logits.argmax(-1) == labels
        own = logits.gather(-1, labels.clamp_min(0)[..., None])[..., 0]
        losses = (logits.logsumexp(-1) - own).where(known, 0)
        terms = torch.stack([right, known, losses, right & (labels > 0)], -1).cpu().double()
        hits, seen = (labels[x].cpu().bincount(minlength=logits.shape[-1]) for x in (right, known))
        classes = torch.stack([torch.arange(len(seen)), hits, seen])[:, seen > 0]
        return Tally(terms.reshape(len(logits), -1, 4).sum(1), classes)

    def score(self, tallies: Sequence[Any], labelled: bool) -> Measurement:
        sums = torch.cat([tally.samples for tally in tallies])
        _, positions, loss, _ = sums.sum(0).tolist()
        if not positions:
            raise InputError("Every position is padding or has an ignored label.")
        found = self._measure(sums, labelled)
        # Perplexity shows a loss even where the highest score is seldom right.
        near_chance = found.in_percent and is_near_chance(*recall_of(tallies))
        return replace(found, loss=loss / positions, near_chance=near_chance)

    def _measure(self, sums: Tensor, labelled: bool) -> Measurement:
        """From all the tallies' `samples`."""
        accuracy = Jackknife.of_percent(sums[:, 0], sums[:, 1])
        return Measurement.of("accuracy" if labelled else "top-1 agreement", accuracy)

    def _checked_labels(self, logits: Tensor, batch: Batch) -> Tensor | None:
        if (labels := self.labels(logits, batch)) is None:
            return None
        if labels.shape != logits.shape[:-1]:
            raise InputError(
                f"The labels have shape {tuple(labels.shape)}, and the class scores "
                f"{tuple(logits.shape)}."
            )
        return labels.to(logits.device)


def recall_of(tallies: Sequence[Tally]) -> tuple[float, float, float]:
    return mean_recall(*torch.cat([tally.classes for tally in tallies], 1))
