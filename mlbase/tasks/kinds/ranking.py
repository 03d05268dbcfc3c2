"""Scores that put a query's documents in order."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from mlbase.batches import QUERY_KEYS, Batch, float_outputs
from mlbase.errors import InputError
from mlbase.tasks.evidence import Evidence
from mlbase.tasks.measurement import Jackknife, Measurement, is_near_chance
from mlbase.tasks.pairs import Pairs
from mlbase.tasks.scales import Scale
from mlbase.tasks.task import AmbiguousTask, Task, one_way

_DEPTH = 10


@dataclass(frozen=True)
class _Scored:
    """For each document: its query, its score, and its relevance or else the original's score."""

    labelled: bool
    queries: list[Hashable]
    scores: Tensor
    wanted: Tensor


@dataclass(frozen=True)
class Ranking(Task):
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
    scale: Scale = field(default_factory=Scale, repr=False, compare=False)

    @classmethod
    def of(cls, evidence: Evidence) -> "Ranking":
        index = evidence.output_called("logit", "score") or 0
        if (scores := evidence.outputs[index]).ndim not in (1, 2):
            raise InputError(
                f"The task '{cls.name}' needs scores of shape (N,), (N, 1) or (N, L). For 2 "
                f"samples, the output has shape {tuple(scores.shape)}."
            )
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
        scale = Scale.of([self._scores(output) for _, output in evidence.survey])
        return replace(self, pairs=Pairs.find(evidence), scale=scale)

    def distance(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        return self.scale.distance(self._scores(output), self._scores(reference))

    def projection(self, output: Any, batch: Batch) -> Tensor:
        return self.scale.projection(self._scores(output), len(batch))

    def needs_reference(self, output: Any, batch: Batch) -> bool:
        return _relevance(batch, len(self._scores(output))) is None

    def hits(self, output: Any, reference: Any, batch: Batch) -> None:
        return None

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

    def observe(self, output: Any, reference: Any, batch: Batch) -> _Scored:
        scores = self._scores(output).cpu().double()
        relevance = _relevance(batch, len(scores))
        wanted = self._scores(reference) if relevance is None else relevance
        if (queries := self.groups(batch)) is None:
            own = [object() for _ in range(len(batch))]
            queries = [query for query in own for _ in range(len(scores) // len(batch))]
        return _Scored(relevance is not None, queries, scores, wanted.cpu().double())

    def summarise(self, observations: Sequence[_Scored]) -> Measurement:
        labelled, rows = one_way(x.labelled for x in observations), defaultdict(list)
        for row, query in enumerate(query for x in observations for query in x.queries):
            rows[query].append(row)
        scores = torch.cat([x.scores for x in observations])
        wanted, found = torch.cat([x.wanted for x in observations]), []
        for own in rows.values():
            # A negative relevance marks a place in a list that holds no document.
            own = [row for row in own if wanted[row] >= 0] if labelled and self.listed else own
            gains = wanted[own].clamp_min(0) if labelled else wanted[own] == wanted[own].max()
            if len(gains.unique()) > 1:
                orders = (scores[own], torch.zeros(len(own)))
                found.append([ndcg(order, gains.double()) for order in orders])
        if not found:
            raise InputError(
                "No query has documents of unlike relevance, so there is no order to measure. Give "
                "validation data with several documents for each query."
            )
        values, chance = torch.tensor(found, dtype=torch.float64).T
        mean = Jackknife.of_percent(values, torch.ones_like(values))
        error = float(mean.standard_error) / 100
        return Measurement(
            "nDCG@10" if labelled else "nDCG@10 of the original's first document",
            float(mean.values),
            jackknife=mean,
            near_chance=labelled
            and is_near_chance(float(values.mean()), float(chance.mean()), error),
        )

    def _scores(self, output: Any) -> Tensor:
        scores = float_outputs(output)[self.output]
        has_two = not self.listed and scores.shape[1:] == (2,)
        return scores[:, 1] - scores[:, 0] if has_two else scores.flatten()


def ndcg(scores: Tensor, gains: Tensor) -> float:
    """For one query's documents (L,). Tied ones share their gains, so that a network which scores
    all alike gains nothing from the order of the data."""
    scores, order = scores.nan_to_num(-torch.inf).sort(descending=True)
    _, tie, sizes = scores.unique_consecutive(return_inverse=True, return_counts=True)
    shared = (tie.bincount(gains[order]) / sizes)[tie]
    discounts = 1 / torch.arange(2, min(len(gains), _DEPTH) + 2, dtype=torch.float64).log2()
    best = gains.sort(descending=True).values
    return float(shared[:_DEPTH] @ discounts / (best[:_DEPTH] @ discounts))


def _query_ids(batch: Batch) -> Any:
    target = batch.target if isinstance(batch.target, Mapping) else {}
    return next((target[key] for key in QUERY_KEYS if key in target), None)


def _relevance(batch: Batch, documents: int) -> Tensor | None:
    target = batch.target.get("labels") if isinstance(batch.target, Mapping) else batch.target
    return target.flatten() if isinstance(target, Tensor) and target.numel() == documents else None
