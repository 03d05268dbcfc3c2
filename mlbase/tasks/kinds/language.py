"""Models that predict the next token: of a text, or of the target for a source."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from mlbase.batches import Batch
from mlbase.errors import InputError
from mlbase.tasks.evidence import Evidence, Lookup
from mlbase.tasks.kinds.class_scores import IGNORED, ClassScores, are_distributions, integer_target
from mlbase.tasks.measurement import Jackknife, Measurement, ratio
from mlbase.tasks.published import words_of
from mlbase.tasks.task import Network

_MOST_GENERATED = 64


@dataclass(frozen=True)
class NextToken(ClassScores):
    """Logits (N, T, V) for the token after each of the inputs `tokens`, judged by perplexity."""

    temperature: ClassVar[float] = 1.0
    shrinks_huge_tokens: ClassVar[bool] = True

    tokens: Lookup | None = None

    def ids(self, batch: Batch) -> Tensor:
        assert self.tokens
        return self.tokens.place.of(batch)

    def distance_at(self, drop: float) -> float:
        return math.log1p(drop / 100)

    def answers_per_sample(self, batch: Batch) -> int:
        return self.ids(batch).shape[1]

    def label_loss(self, output: Any, batch: Batch) -> Tensor | None:
        return None if batch.target is None else super().label_loss(output, batch)

    def _measure(self, sums: Tensor, labelled: bool) -> Measurement:
        accuracy = {"accuracy": float(100 * ratio(sums.sum(0)))}
        perplexity = Jackknife.of(sums[:, None, [2, 1]], lambda total: ratio(total).exp())
        return Measurement.of(
            "perplexity", perplexity, others=accuracy, higher_is_better=False, in_percent=False
        )

    @classmethod
    def _find_tokens(cls, evidence: Evidence) -> tuple[int, list[Lookup]]:
        """The logits, and the inputs that have a token for each of their positions."""
        index, logits = cls._find_output(evidence, "class scores of shape (N, T, V)", 3)
        fitting = [
            x for x in evidence.lookups if x.place.of(evidence.batch).shape == logits.shape[:2]
        ]
        if not fitting or evidence.has_time_first:
            raise InputError(
                f"The task '{cls.name}' needs an input of token ids (N, T) that an embedding "
                "reads, and logits (N, T, V)."
            )
        return index, fitting

    def _scores_its_tokens(self, evidence: Evidence) -> bool:
        assert self.tokens
        vocabulary = evidence.outputs[self.output].shape[2]
        return vocabulary == self.tokens.vocabulary and evidence.final_heads == [self.output]


@dataclass(frozen=True)
class LanguageModel(NextToken):
    """Labels may be the inputs themselves, or each input's next token."""

    name: ClassVar[str] = "language-model"

    @classmethod
    def of(cls, evidence: Evidence) -> "LanguageModel":
        index, fitting = cls._find_tokens(evidence)
        return cls(
            output=index, probabilities=are_distributions(evidence, index), tokens=fitting[0]
        )

    def is_evident(self, evidence: Evidence) -> bool:
        assert self.tokens
        shifted = self._shifted_labels(evidence.batch)
        if shifted is not None and not _repeats(shifted[:, :-1], self.ids(evidence.batch)[:, 1:]):
            return False
        return self._scores_its_tokens(evidence) and evidence.is_causal(self.tokens, self.output)

    def labels(self, logits: Tensor, batch: Batch) -> Tensor:
        if (labels := self._shifted_labels(batch)) is None:
            labels = _following(self._given_or_inputs(batch))
        ignored = (labels := labels.to(logits.device)) < 0
        if (real := self.real_positions(logits, batch)) is not None:
            # Both the token and the one after it must be real.
            ignored |= ~(real & F.pad(real[:, 1:], (0, 1), value=True))
        return labels.masked_fill(ignored, IGNORED)

    def positions(self, logits: Tensor, batch: Batch) -> Tensor | None:
        return self.real_positions(logits, batch)

    def _given_or_inputs(self, batch: Batch) -> Tensor:
        ids, given = self.ids(batch), integer_target(batch.target)
        return given if given is not None and given.shape == ids.shape else ids.long()

    def _shifted_labels(self, batch: Batch) -> Tensor | None:
        labels = self._given_or_inputs(batch)
        return None if _repeats(labels, self.ids(batch)) else labels


@dataclass(frozen=True)
class SequenceToSequence(NextToken):
    """`tokens` are the decoder's, and the labels are the tokens that follow them. A target closes
    with one of the `ends`, and is filled up with `filler`. `source` is its id or folder."""

    name: ClassVar[str] = "sequence-to-sequence"
    trims_padding: ClassVar[bool] = False

    ends: tuple[int, ...] = ()
    filler: int | None = None
    source: str = field(default="", repr=False)

    @classmethod
    def of(cls, evidence: Evidence) -> "SequenceToSequence":
        index, fitting = cls._find_tokens(evidence)
        vocabulary = evidence.outputs[index].shape[2]
        # The decoder runs last, so in a text too short to show causality, the last lookup is its.
        causal = (
            x for x in fitting[::-1] if x.vocabulary == vocabulary and evidence.is_causal(x, index)
        )
        tokens, ends = next(causal, fitting[-1]), evidence.setting("eos_token_id")
        filler = evidence.setting("pad_token_id")
        return cls(
            output=index,
            probabilities=are_distributions(evidence, index),
            tokens=tokens,
            ends=tuple([ends] if isinstance(ends, int) else ends or ()),
            filler=tokens.padding_id if filler is None else filler,
            source=evidence.setting("name_or_path") or "",
        )

    def is_evident(self, evidence: Evidence) -> bool:
        """The source is read whole: audio, an image, or a text whose end changes the start."""
        assert self.tokens
        if evidence.setting("is_encoder_decoder") is False or not self._scores_its_tokens(evidence):
            return False
        if not evidence.is_causal(self.tokens, self.output):
            return False
        texts = (x for x in evidence.lookups if x.place != self.tokens.place)
        return (
            bool(evidence.setting("is_encoder_decoder"))
            or any(x.is_floating_point() and x.ndim > 2 for x in evidence.batch.inputs)
            or not all(evidence.is_causal(text, self.output) for text in texts)
        )

    def labels(self, logits: Tensor, batch: Batch) -> Tensor:
        ids, labels = self.ids(batch), integer_target(batch.target)
        labels = labels if labels is not None and labels.shape == ids.shape else _following(ids)
        ignored = labels < 0
        if self.filler is not None:
            trailing = (ignored | (labels == self.filler)).flip(1).long().cumprod(1).flip(1).bool()
            # Where one token both ends and fills, the first of them is the end.
            ignored |= trailing & (trailing.cumsum(1) > int(self.filler in self.ends))
        return labels.masked_fill(ignored, IGNORED).to(logits.device)

    def positions(self, logits: Tensor, batch: Batch) -> Tensor:
        return self.labels(logits, batch) != IGNORED

    def error_rates(self, found: Sequence[Tensor], wanted: Sequence[Tensor]) -> dict[str, float]:
        words = words_of(self.source)
        new, old = ([(words or list)(self._text(x)) for x in chain(*xs)] for xs in (found, wanted))
        rate = 100 * sum(map(edit_distance, new, old)) / max(1, sum(map(len, old)))
        return {f"{'word' if words else 'token'} error rate": rate}

    def generate(self, network: Network, batch: Batch, guess: Tensor | None = None) -> Tensor:
        """(N, T + 1): the first token, and the T most likely ones after it.

        Each run corrects the `guess`, or the target, at every position, and settles one more. So it
        needs no cache and no other length, and serves a file as well as a module.
        """
        batch = batch.map(torch.clone)
        ids = self.ids(batch) if guess is None else self.ids(batch).copy_(guess[:, :-1])
        for _ in range(min(ids.shape[1], _MOST_GENERATED)):
            tokens = torch.cat([ids[:, :1], self.logits(network(batch)).argmax(2).to(ids)], 1)
            pairs = zip(tokens[:, :-1], ids, strict=True)
            if all(self._text(new) == self._text(old) for new, old in pairs):
                break
            ids.copy_(tokens[:, :-1])
        return tokens

    def _text(self, tokens: Tensor) -> list[Any]:
        """Those after the first, up to and with the end."""
        text = tokens[1 : 1 + _MOST_GENERATED].tolist()
        return text[: next((i + 1 for i, token in enumerate(text) if token in self.ends), None)]


def edit_distance(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The fewest insertions, deletions and substitutions that turn one into the other."""
    row = list(range(len(second) + 1))
    for item in first:
        above, row = row, [row[0] + 1]
        for j, other in enumerate(second):
            row.append(min(above[j + 1] + 1, row[j] + 1, above[j] + (item != other)))
    return row[-1]


def _following(ids: Tensor) -> Tensor:
    return F.pad(ids[:, 1:].long(), (0, 1), value=IGNORED)


def _repeats(labels: Tensor, ids: Tensor) -> bool:
    return bool(((labels == ids) | (labels < 0)).all())
