"""Scores that put a query's documents in order."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from mlbase.batches import QUERY_KEYS, Batch, float_outputs
from mlbase.errors import InputError
from mlbase.tasks.evidence import Evidence
from mlbase.tasks.kinds.squared_error import ColumnScale, SquaredError
from mlbase.tasks.measurement import Jackknife, Measurement, is_near_chance
from mlbase.tasks.pairs import Pairs
from mlbase.tasks.task import AmbiguousTask

_DEPTH = 10

_Document = tuple[Hashable, float, float]
"""Its query, its score, and its relevance or else the original's score."""


@dataclass(frozen=True)
class Ranking(SquaredError):
    """A score for each pair of a query and a document, or if `listed`, scores (N, L) for each
    query's L documents. A pair's query is its id, its first text, or else its first input.

    The measure is the mean over the queries of nDCG: the sum of relevance / log2(1 + rank) over the
    first ten ranks, as a share of the best order's. Without labels, the original's first document
    is the relevant one. The distance is the share of the scores' variance that is unexplained.
    """

    name: ClassVar[str] = "ranking"

    output: int = 0
    listed: bool = False
    pairs: Pairs | None = None
    scale: ColumnScale = field(default_factory=ColumnScale, repr=False, compare=False)

    @classmethod
    def of(cls, evidence: Evidence) -> "Ranking":
        index, scores = cls._find_output(evidence, "scores of shape (N,), (N, 1) or (N, L)", 1, 2)
        width, pairs = scores[0].numel(), Pairs.find(evidence)
        # Two scores for a pair of texts are those of "irrelevant" and "relevant".
        return cls(output=index, listed=width > (2 if pairs else 1), pairs=pairs)

    def is_evident(self, evidence: Evidence) -> bool:
        has_ids = _query_ids(evidence.batch) is not None
        if evidence.outputs[self.output][0].numel() > 1 or not (has_ids or self.pairs):
            return False
        queries = [query for batch in evidence.sample for query in self.groups(batch) or ()]
        if has_ids or 2 * len(set(queries)) <= len(queries):
            return True
        if evidence.batch.target is None and not evidence.setting("problem_type"):
            raise AmbiguousTask.among(
                "The model gives one score for a pair of texts, and the data has no labels and few "
                "pairs with the same first text.",
                ranking="if it orders documents, with several for each query",
                classification="if the score's sign is the answer",
                outputs="if its value is",
            )
        return False

    def fitted(self, evidence: Evidence) -> Self:
        scale = ColumnScale.of([self._scores(output) for _, output in evidence.survey])
        return replace(self, pairs=Pairs.find(evidence), scale=scale)

    def standardised(self, output: Any, reference: Any, batch: Batch) -> list[Tensor]:
        return [self.scale.standardised(self._scores(output), self._scores(reference))]

    def needs_reference(self, output: Any, batch: Batch) -> bool:
        return _relevance(batch, len(self._scores(output))) is None

    def unlabelled(self, batch: Batch) -> Batch:
        ids = _query_ids(batch)
        return replace(batch, target=None if ids is None else {QUERY_KEYS[0]: ids})

    def groups(self, batch: Batch) -> list[Hashable] | None:
        if self.listed:
            return None
        if (ids := _query_ids(batch)) is not None:
            return list(ids.flatten().tolist() if hasattr(ids, "tolist") else ids)
        if self.pairs:
            rows = zip(self.pairs.ids.of(batch), self.pairs.texts(batch)[0], strict=True)
            return [tuple(row[first].tolist()) for row, first in rows]
        return [row.cpu().numpy().tobytes() for row in batch.inputs[0]]

    def tally(self, output: Any, reference: Any, batch: Batch) -> list[_Document]:
        scores = self._scores(output)
        wanted = _relevance(batch, len(scores)) if reference is None else self._scores(reference)
        if (queries := self.groups(batch)) is None:
            own = [object() for _ in range(len(batch))]
            queries = [query for query in own for _ in range(len(scores) // len(batch))]
        assert wanted is not None
        return list(zip(queries, scores.tolist(), wanted.tolist(), strict=True))

    def score(self, tallies: Sequence[list[_Document]], labelled: bool) -> Measurement:
        queries, found = defaultdict(list), []
        for query, score, relevance in chain(*tallies):
            # A negative relevance marks a place in a list that holds no document.
            if relevance >= 0 or not (labelled and self.listed):
                queries[query].append((score, relevance))
        for documents in queries.values():
            scores, wanted = np.array(documents, dtype=float).T
            gains = wanted.clip(min=0) if labelled else 1.0 * (wanted == wanted.max())
            if gains.min() < gains.max():
                found.append([ndcg(order, gains) for order in (scores, np.zeros_like(scores))])
        if not found:
            raise InputError(
                "No query has documents of unlike relevance, so there is no order to measure. Give "
                "validation data with several documents for each query."
            )
        values, chance = torch.tensor(found, dtype=torch.float64).T
        mean = Jackknife.of_percent(values, torch.ones_like(values))
        name = "nDCG@10" if labelled else "nDCG@10 of the original's first document"
        figures = values.mean(), chance.mean(), mean.standard_error / 100
        return Measurement.of(name, mean, near_chance=is_near_chance(*map(float, figures)))

    def _scores(self, output: Any) -> Tensor:
        scores = float_outputs(output)[self.output]
        has_two = not self.listed and scores.shape[1:] == (2,)
        return scores[:, 1] - scores[:, 0] if has_two else scores.flatten()


def ndcg(scores: np.ndarray, gains: np.ndarray) -> float:
    """For one query's documents (L,). Tied ones share their gains, so that a network which scores
    all alike gains nothing from the order of the data. A score of NaN comes last."""
    _, tie, sizes = np.unique(-scores, return_inverse=True, return_counts=True)
    shared = np.repeat(np.bincount(tie, gains) / sizes, sizes)
    discounts = 1 / np.log2(np.arange(min(len(gains), _DEPTH)) + 2)
    return float(shared[:_DEPTH] @ discounts / (np.sort(gains)[::-1][:_DEPTH] @ discounts))


def _query_ids(batch: Batch) -> Any:
    target = batch.target if isinstance(batch.target, Mapping) else {}
    return next((target[key] for key in QUERY_KEYS if key in target), None)


def _relevance(batch: Batch, documents: int) -> Tensor | None:
    target = batch.target.get("labels") if isinstance(batch.target, Mapping) else batch.target
    return target.flatten() if isinstance(target, Tensor) and target.numel() == documents else None
