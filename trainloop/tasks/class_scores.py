"""Tasks whose output scores classes: for each sample, at each position, or for the next token."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from trainloop.batches import Batch, float_outputs
from trainloop.errors import InputError
from trainloop.tasks.task import Measurement, Task
from trainloop.tasks.trial import Lookup, Trial

DISTILLATION_TEMPERATURE = 4.0
IGNORED = -100
# Segmentation data sets mark the pixels that have no class so.
_VOID = 255


def cross_entropy(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    """The mean for logits (M, C), over the labels (M,) that are not `IGNORED`."""
    if (
        wrong := labels[(labels != IGNORED) & ((labels < 0) | (labels >= logits.shape[1]))]
    ).numel():
        raise InputError(
            f"The data has label {int(wrong.max())}, and the network {logits.shape[1]} classes."
        )
    labels = labels.to(logits.device, torch.long)
    if (labels == IGNORED).all():
        return 0 * logits.sum()
    return F.cross_entropy(logits, labels, label_smoothing=smoothing)


def integer_target(target: Any) -> Tensor | None:
    return target.long() if isinstance(target, Tensor) and not target.is_floating_point() else None


@dataclass(frozen=True)
class _Tally:
    """Sums over the positions of a batch."""

    labelled: bool
    positions: int
    correct: int
    loss: float


@dataclass(frozen=True)
class ClassScores(Task):
    """The `output`-th floating-point output holds logits along `axis`.

    The distance is T^2 KL(softmax(reference / T) || softmax(output / T)), with T the temperature.
    """

    temperature: ClassVar[float] = DISTILLATION_TEMPERATURE
    hidden_weight: ClassVar[float] = 300.0
    answer_score: ClassVar[float] = 100.0

    output: int = 0
    axis: int = -1

    @abstractmethod
    def labels(self, logits: Tensor, batch: Batch) -> Tensor | None:
        """The class at each position of logits (..., C), or `IGNORED`. None without labels."""

    def positions(self, logits: Tensor, batch: Batch) -> Tensor | None:
        """The mask of the positions of logits (..., C) that count, or None if all do."""
        return None

    def logits(self, output: Any) -> Tensor:
        return float_outputs(output)[self.output].movedim(self.axis, -1)

    def distance(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        new, old = (
            F.log_softmax(self._rows(x, batch) / self.temperature, 1) for x in (output, reference)
        )
        summed = F.kl_div(new, old, reduction="sum", log_target=True)
        return self.temperature**2 * (summed / max(1, len(new)))

    def projection(self, output: Any, batch: Batch) -> Tensor:
        """The Hessian is diag(p) - p p^T, with p the softened probabilities."""
        rows = self._rows(output, batch)
        probabilities = (rows.detach() / self.temperature).softmax(1)
        noise = probabilities.sqrt() * torch.randn_like(probabilities)
        summed = (rows * (noise - probabilities * noise.sum(1, keepdim=True))).sum()
        return summed * math.sqrt(len(self.logits(output)) / max(1, len(rows)))

    def label_loss(self, output: Any, batch: Batch) -> Tensor | None:
        labelled = self.labelled_rows(output, batch)
        return cross_entropy(*labelled) if labelled else None

    def needs_reference(self, output: Any, batch: Batch) -> bool:
        return self.labels(self.logits(output), batch) is None

    def hits(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        if labelled := self.labelled_rows(output, batch):
            return labelled[0].argmax(1) == labelled[1]
        return self._rows(output, batch).argmax(1) == self._rows(reference, batch).argmax(1)

    def labelled_rows(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor] | None:
        """Logits (M, C) and labels (M,) at the positions that have a label and count."""
        logits = self.logits(output)
        if (labels := self.labels(logits, batch)) is None:
            return None
        if labels.shape != logits.shape[:-1]:
            raise InputError(
                f"The labels have shape {tuple(labels.shape)}, and the class scores "
                f"{tuple(logits.shape)}."
            )
        known = (labels := labels.to(logits.device)) != IGNORED
        return logits[known], labels[known]

    def observe(self, output: Any, reference: Any, batch: Batch) -> _Tally:
        hits, given = self.hits(output, reference, batch), self.labelled_rows(output, batch)
        loss = cross_entropy(*given) if given else self.distance(output, reference, batch)
        return _Tally(bool(given), len(hits), int(hits.sum()), float(loss) * len(hits))

    def summarise(self, observations: Sequence[_Tally]) -> Measurement:
        if len({tally.labelled for tally in observations}) > 1:
            raise InputError("Some batches have labels and some have none, so no one measure fits.")
        if not (positions := sum(tally.positions for tally in observations)):
            raise InputError("Every position is padding or has an ignored label.")
        return Measurement(
            "accuracy" if observations[0].labelled else "top-1 agreement",
            100 * sum(tally.correct for tally in observations) / positions,
            sum(tally.loss for tally in observations) / positions,
        )

    def sample_scores(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        logits = self.logits(output)
        if (labels := self.labels(logits, batch)) is None:
            labels, counts = self.logits(reference).argmax(-1), self.positions(logits, batch)
            labels = labels if counts is None else labels.masked_fill(~counts, IGNORED)
        known = (labels := labels.to(logits.device)) != IGNORED
        scores = torch.where(known, self._scores(logits, labels), 0)
        return torch.stack([scores, known], -1).reshape(len(logits), -1, 2).sum(1)

    def _scores(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self.answer_score * (logits.argmax(-1) == labels)

    def _rows(self, output: Any, batch: Batch) -> Tensor:
        logits = self.logits(output)
        counts = self.positions(logits, batch)
        return logits.flatten(0, -2) if counts is None else logits[counts.to(logits.device)]

    @classmethod
    def _find_logits(cls, trial: Trial, shape: str, *ranks: int) -> tuple[int, Tensor]:
        index = trial.output_called("logit") or 0
        if (logits := trial.outputs[index]).ndim not in ranks:
            raise cls._misfit(shape, logits)
        return index, logits

    @classmethod
    def _misfit(cls, shape: str, logits: Tensor) -> InputError:
        return InputError(
            f"The task '{cls.name}' needs scores for 2 or more classes, of shape {shape}. For "
            f"2 samples, the output has shape {tuple(logits.shape)}."
        )


@dataclass(frozen=True)
class Classification(ClassScores):
    """Logits (N, C), and labels (N,)."""

    name: ClassVar[str] = "classification"

    @classmethod
    def of(cls, trial: Trial) -> "Classification":
        index, logits = cls._find_logits(trial, "(N, C)", 2)
        if logits.shape[1] < 2:
            raise cls._misfit("(N, C)", logits)
        return cls(output=index)

    def is_evident(self, trial: Trial) -> bool:
        if trial.batch.target is None:
            return len(trial.outputs) == 1 and trial.output_called("logit") is not None
        target = integer_target(trial.batch.target)
        return len(trial.outputs) == 1 and target is not None and target.ndim == 1

    def labels(self, logits: Tensor, batch: Batch) -> Tensor | None:
        target = integer_target(batch.target)
        return None if target is None or target.shape[1:] not in ((), (1,)) else target.flatten()


@dataclass(frozen=True)
class Tokens(ClassScores):
    """Tagging, with logits (N, T, C), or segmentation, with logits (N, C, ...)."""

    name: ClassVar[str] = "tokens"

    @classmethod
    def of(cls, trial: Trial) -> "Tokens":
        shape = "(N, T, C) or (N, C, ...)"
        index, logits = cls._find_logits(trial, shape, 3, 4, 5)
        axes = (-1, 1) if logits.ndim == 3 else (1, -1)
        tasks = [cls(output=index, axis=axis) for axis in axes]
        task = next(
            (t for t in tasks if not t.needs_reference(trial.outputs, trial.batch)), tasks[0]
        )
        if logits.shape[task.axis] < 2:
            raise cls._misfit(shape, logits)
        return task

    def is_evident(self, trial: Trial) -> bool:
        if len(trial.outputs) > 1:
            return False
        if trial.batch.target is None:
            return trial.output_called("logit") is not None
        logits = self.logits(trial.outputs)
        labels = self.labels(logits, trial.batch)
        return labels is not None and int(labels.max()) < logits.shape[-1]

    def labels(self, logits: Tensor, batch: Batch) -> Tensor | None:
        labels, shape = integer_target(batch.target), logits.shape[:-1]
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


@dataclass(frozen=True)
class LanguageModel(ClassScores):
    """Logits (N, T, V) for the token after each of the inputs `tokens`.

    Labels may be the inputs themselves, or each input's next token.
    """

    name: ClassVar[str] = "language-model"
    temperature: ClassVar[float] = 1.0
    shrinks_huge_tokens: ClassVar[bool] = True
    higher_is_better: ClassVar[bool] = False
    in_percent: ClassVar[bool] = False
    answer_score: ClassVar[float] = 0.0

    tokens: Lookup | None = None

    @classmethod
    def of(cls, trial: Trial) -> "LanguageModel":
        index, logits = cls._find_logits(trial, "(N, T, V)", 3)
        for tokens in trial.lookups:
            if tokens.place.of(trial.batch).shape == logits.shape[:2] and not trial.has_time_first:
                return cls(output=index, tokens=tokens)
        raise InputError(
            f"The task '{cls.name}' needs an input of token ids (N, T) that an embedding reads, "
            "and logits (N, T, V)."
        )

    def is_evident(self, trial: Trial) -> bool:
        assert self.tokens
        logits, ids = trial.outputs[self.output], self.tokens.place.of(trial.batch)
        if len(trial.outputs) > 1 or logits.shape[2] != self.tokens.vocabulary:
            return False
        shifted = self._shifted_labels(trial.batch)
        if shifted is not None and not _repeats(shifted[:, :-1], ids[:, 1:]):
            return False
        return trial.is_causal(self.tokens, self.output)

    def labels(self, logits: Tensor, batch: Batch) -> Tensor:
        if (labels := self._shifted_labels(batch)) is None:
            labels = F.pad(self._given_or_inputs(batch)[:, 1:], (0, 1), value=IGNORED)
        ignored = (labels := labels.to(logits.device)) < 0
        if (real := self.real_positions(logits, batch)) is not None:
            # Both the token and the one after it must be real.
            ignored |= ~(real & F.pad(real[:, 1:], (0, 1), value=True))
        return labels.masked_fill(ignored, IGNORED)

    def positions(self, logits: Tensor, batch: Batch) -> Tensor | None:
        return self.real_positions(logits, batch)

    def label_loss(self, output: Any, batch: Batch) -> Tensor | None:
        return None if batch.target is None else super().label_loss(output, batch)

    def summarise(self, observations: Sequence[_Tally]) -> Measurement:
        found = super().summarise(observations)
        perplexity = float(torch.tensor(found.loss, dtype=torch.float64).exp())
        return Measurement("perplexity", perplexity, found.loss, {found.name: found.value})

    def slope(self, value: float, mean_score: float) -> float:
        return value

    def _scores(self, logits: Tensor, labels: Tensor) -> Tensor:
        return logits.logsumexp(-1) - logits.gather(-1, labels.clamp_min(0)[..., None])[..., 0]

    def _given_or_inputs(self, batch: Batch) -> Tensor:
        assert self.tokens
        ids, given = self.tokens.place.of(batch), integer_target(batch.target)
        return given if given is not None and given.shape == ids.shape else ids.long()

    def _shifted_labels(self, batch: Batch) -> Tensor | None:
        assert self.tokens
        labels = self._given_or_inputs(batch)
        return None if _repeats(labels, self.tokens.place.of(batch)) else labels


def _repeats(labels: Tensor, ids: Tensor) -> bool:
    return bool(((labels == ids) | (labels < 0)).all())
