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
from mlbase.tasks.task import Task, one_way

DISTILLATION_TEMPERATURE = 4.0
IGNORED = -100
_LEAST_PROBABILITY = 1e-7


def cross_entropy(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    """The mean for logits (M, C), over the labels (M,) that are not `IGNORED`."""
    _check_classes(labels, logits.shape[1])
    labels = labels.to(logits.device, torch.long)
    if (labels == IGNORED).all():
        return 0 * logits.sum()
    return F.cross_entropy(logits, labels, label_smoothing=smoothing)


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
    """KL(softmax(reference) || softmax(logits)), summed over the rows of (..., C)."""
    new, old = logits.log_softmax(-1), reference.log_softmax(-1)
    return F.kl_div(new, old, reduction="sum", log_target=True)


def kl_direction(logits: Tensor) -> Tensor:
    """A random direction (..., C) whose covariance is `summed_kl`'s Hessian, diag(p) - p p^T."""
    probabilities = logits.detach().softmax(-1)
    noise = probabilities.sqrt() * torch.randn_like(probabilities)
    return noise - probabilities * noise.sum(-1, keepdim=True)


@dataclass(frozen=True)
class Tally:
    """For each sample, its right answers, its positions and their summed cross-entropy (N, 3).
    For each class, its right answers and its labels (2, C)."""

    labelled: bool
    samples: Tensor
    classes: Tensor


@dataclass(frozen=True)
class ClassScores(Task):
    """The `output`-th floating-point output holds logits along `axis`, or `probabilities`.
    Retraining learns from the labels if it `trusts_labels`.

    The distance is T^2 KL(softmax(reference / T) || softmax(output / T)), with T the temperature.
    """

    temperature: ClassVar[float] = DISTILLATION_TEMPERATURE
    hidden_weight: ClassVar[float] = 300.0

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
        new, old = (self.rows(x, batch) / self.temperature for x in (output, reference))
        return self.temperature**2 * (summed_kl(new, old) / max(1, len(new)))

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

    def answers(self, logits: Tensor, reference: Any, batch: Batch) -> tuple[Tensor, bool]:
        """What is right at each position, and whether labels say so or else the original does."""
        if (labels := self._checked_labels(logits, batch)) is not None:
            _check_classes(labels, logits.shape[-1])
            return labels, True
        labels, counts = self.logits(reference).argmax(-1), self.positions(logits, batch)
        return labels if counts is None else labels.masked_fill(~counts, IGNORED), False

    def observe(self, output: Any, reference: Any, batch: Batch) -> Any:
        logits = self.logits(output)
        labels, labelled = self.answers(logits, reference, batch)
        known, right = labels != IGNORED, logits.argmax(-1) == labels
        own = logits.gather(-1, labels.clamp_min(0)[..., None])[..., 0]
        terms = torch.stack([right, known, (logits.logsumexp(-1) - own).where(known, 0)], -1)
        counts = [labels[x].cpu().bincount(minlength=logits.shape[-1]) for x in (right, known)]
        samples = terms.cpu().double().reshape(len(logits), -1, 3).sum(1)
        return Tally(labelled, samples, torch.stack(counts))

    def summarise(self, observations: Sequence[Any]) -> Measurement:
        labelled = one_way(tally.labelled for tally in observations)
        right, positions, loss = torch.cat([tally.samples for tally in observations]).T
        if not positions.any():
            raise InputError("Every position is padding or has an ignored label.")
        accuracy = Jackknife.of_percent(right, positions)
        return Measurement(
            "accuracy" if labelled else "top-1 agreement",
            float(accuracy.values),
            float(loss.sum() / positions.sum()) if labelled else math.nan,
            jackknife=accuracy,
            near_chance=labelled and is_near_chance(*recall_of(observations)),
        )

    def _checked_labels(self, logits: Tensor, batch: Batch) -> Tensor | None:
        if (labels := self.labels(logits, batch)) is None:
            return None
        if labels.shape != logits.shape[:-1]:
            raise InputError(
                f"The labels have shape {tuple(labels.shape)}, and the class scores "
                f"{tuple(logits.shape)}."
            )
        return labels.to(logits.device)

    @classmethod
    def _find_scores(cls, evidence: Evidence, shape: str, *ranks: int) -> tuple[int, Tensor]:
        index = evidence.output_called("logit") or 0
        if (scores := evidence.outputs[index]).ndim not in ranks:
            raise cls._misfit(shape, scores)
        return index, scores

    @classmethod
    def _misfit(cls, shape: str, scores: Tensor) -> InputError:
        return InputError(
            f"The task '{cls.name}' needs class scores of shape {shape}. For 2 samples, the output "
            f"has shape {tuple(scores.shape)}."
        )


def recall_of(tallies: Sequence[Tally]) -> tuple[float, float, float]:
    """As `mean_recall`. A batch may score more classes than another, as in pointing at tokens."""
    counts = torch.zeros(2, max(tally.classes.shape[1] for tally in tallies))
    for tally in tallies:
        counts[:, : tally.classes.shape[1]] += tally.classes
    return mean_recall(counts)
