"""Extractive question answering: the answer is a span of the passage."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from mlbase.batches import SPAN_KEYS, Batch, float_outputs, tensors_in
from mlbase.errors import InputError
from mlbase.tasks.evidence import Evidence, InputPlace
from mlbase.tasks.kinds.class_scores import IGNORED, ClassScores
from mlbase.tasks.measurement import Jackknife, Measurement, is_near_chance
from mlbase.tasks.pairs import Pairs

_LONGEST_ANSWER = 30
_MASKED = -1e4
# Fewer empty answers than this are windows that missed theirs, and no questions without one.
_UNANSWERABLE_SHARE = 0.1


@dataclass(frozen=True)
class QuestionAnswering(ClassScores):
    """Logits (N, T) for the answer's start and for its `end`, or both in one output (N, T, 2).

    The answer is the span in the second of the `pairs` with the highest sum of the two. The first
    token stands for no answer. The measure is the mean F1 of the answer's `tokens`.
    """

    name: ClassVar[str] = "question-answering"

    end: int = 1
    tokens: InputPlace | None = None
    pairs: Pairs | None = None

    @classmethod
    def of(cls, evidence: Evidence) -> "QuestionAnswering":
        start, end = evidence.output_called("start"), evidence.output_called("end")
        if start is None or end is None:
            start, end = 0, int(evidence.outputs[0].ndim == 2 and len(evidence.outputs) > 1)
        first, second = evidence.outputs[start], evidence.outputs[end]
        is_joint = start == end and first.shape[2:] == (2,)
        if not (is_joint or (start != end and first.ndim == 2 and first.shape == second.shape)):
            raise cls._misfit("logits (N, T) for the start and for the end, or (N, T, 2)", first)
        texts = (x for x in evidence.lookups if x.place.of(evidence.batch).shape == first.shape[:2])
        words = max(texts, key=lambda x: x.vocabulary, default=None)
        return cls(output=start, end=end, tokens=words and words.place)

    def is_evident(self, evidence: Evidence) -> bool:
        names = evidence.names[self.output], evidence.names[self.end]
        is_named = "start" in names[0] and "end" in names[1] and self.tokens is not None
        if is_named or isinstance(evidence.batch.target, Mapping):
            return is_named or set(SPAN_KEYS) <= evidence.batch.target.keys()
        is_all = evidence.heads == sorted({self.output, self.end})
        # Labels (N, T) for two positions would be tags.
        is_long = self.logits(evidence.outputs).shape[2] > 2
        return is_all and is_long and bool(self.tokens) and _spans(evidence.batch) is not None

    def fitted(self, evidence: Evidence) -> Self:
        pairs = Pairs.find(evidence) if self.tokens else None
        return replace(self, pairs=pairs if pairs and _holds_answers(pairs, evidence) else None)

    def logits(self, output: Any) -> Tensor:
        """(N, 2, T)."""
        outputs = float_outputs(output)
        if self.output == self.end:
            return outputs[self.output].mT
        return torch.stack([outputs[self.output], outputs[self.end]], 1)

    def rows(self, output: Any, batch: Batch) -> Tensor:
        logits = self.logits(output)
        return logits.where(self.real_or_all(logits.mT, batch)[:, None], _MASKED).flatten(0, 1)

    def labels(self, logits: Tensor, batch: Batch) -> Tensor | None:
        if (spans := _spans(batch)) is None:
            return None
        # An answer that was cut off is unknown.
        outside = ((spans < 0) | (spans >= logits.shape[2])).any(1, keepdim=True)
        return spans.masked_fill(outside, IGNORED)

    def tally(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        """(N, 2, 4): F1, exact match, whether the sample counts, and whether it has no answer.
        That is first with an answer enforced, and then without."""
        found = self._best(logits := self.logits(output), batch)
        if (labels := self.labels(logits, batch)) is None:
            wanted = self._best(self.logits(reference), batch)
        else:
            wanted = labels.cpu()[:, None].expand(-1, 2, -1)
        places = torch.arange(logits.shape[2]).expand(len(logits), -1)
        texts = (self.tokens.of(batch) if self.tokens else places).tolist()
        rows = [
            [_compare(text, *spans, self.pairs is not None) for spans in zip(new, old, strict=True)]
            for text, new, old in zip(texts, found.tolist(), wanted.tolist(), strict=True)
        ]
        return torch.tensor(rows, dtype=torch.float64)

    def score(self, tallies: Sequence[Tensor], labelled: bool) -> Measurement:
        enforced, free = torch.cat(list(tallies)).unbind(1)
        allows_none = free[:, 3].mean() >= _UNANSWERABLE_SHARE
        f1, exact, counts, is_empty = (free if allows_none else enforced).T
        if not (counts := counts if allows_none else counts * (1 - is_empty)).any():
            raise InputError("No sample has an answer within its tokens.")
        mean = Jackknife.of_percent(f1 * counts, counts)
        name = "span F1" if labelled else "span F1 against the original's answers"
        # Spans that overlap by luck have some F1, but are seldom exact.
        matches = float(exact @ counts / counts.sum())
        near = is_near_chance(matches, 0, float(mean.standard_error) / 100)
        return Measurement.of(name, mean, others={"exact match": 100 * matches}, near_chance=near)

    def _best(self, logits: Tensor, batch: Batch) -> Tensor:
        """(N, 2, 2): the start and end of the best span, and of the best that may be empty."""
        allowed = self.pairs.texts(batch)[1] if self.pairs else self.real_or_all(logits.mT, batch)
        logits = logits.cpu().nan_to_num(_MASKED)
        start, end = logits.masked_fill(~allowed.cpu()[:, None], -math.inf).unbind(1)
        ends = F.pad(end, (0, _LONGEST_ANSWER - 1), value=-math.inf).unfold(1, _LONGEST_ANSWER, 1)
        score, place = (start[..., None] + ends).flatten(1).max(1)
        first = place // _LONGEST_ANSWER
        span = torch.stack([first, first + place % _LONGEST_ANSWER], 1)
        is_empty = (logits[..., 0].sum(1) > score) & (self.pairs is not None)
        return torch.stack([span, span * ~is_empty[:, None]], 1)


def _spans(batch: Batch) -> Tensor | None:
    """The labels (N, 2): under their two keys, as two vectors, or as one tensor."""
    target = batch.target
    if isinstance(target, Mapping):
        target = [target.get(key) for key in SPAN_KEYS]
    tensors = [x for x in tensors_in(target) if not x.is_floating_point() and x.ndim]
    if not tensors or any(len(x) != len(batch) for x in tensors):
        return None
    spans = torch.cat([x.reshape(len(batch), -1).long() for x in tensors], 1)
    return spans if spans.shape[1] == 2 else None


def _holds_answers(pairs: Pairs, evidence: Evidence) -> bool:
    """Whether labelled answers lie in the second text. Some data has the passage first."""
    for batch in evidence.sample:
        if (spans := _spans(batch)) is not None:
            first, starts = pairs.texts(batch)[0], spans[:, :1]
            is_inside = (starts > 0) & (starts < first.shape[1])
            if (first.gather(1, starts * is_inside) & is_inside).any():
                return False
    return True


def _compare(
    text: list[int], found: list[int], wanted: list[int], first_is_none: bool
) -> tuple[float, bool, bool, bool]:
    """The same words at another place are as right."""
    new, old = (
        [] if first_is_none and span == [0, 0] else text[span[0] : span[1] + 1]
        for span in (found, wanted)
    )
    common = (Counter(new) & Counter(old)).total()
    f1 = 2 * common / (len(new) + len(old)) if new or old else 1.0
    counts = 0 <= wanted[0] <= wanted[1]
    return f1, new == old, counts, counts and not old
