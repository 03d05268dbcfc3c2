"""What quantized training reports for each epoch, in the phases `train` and `valid`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from energy.counts import Widths, count_operations, metering_batch
from energy.meters import read_meters
from graphs.ir.program import Program
from graphs.ir.runner import run
from mlbase.batches import Batch
from mlbase.tasks.kinds.class_scores import ClassScores, cross_entropy
from mlbase.tasks.task import Task

PHASES = ("train", "valid")


def quality_terms(task: Task, output: Any, reference: Any, batch: Batch) -> dict[str, Tensor]:
    """Accuracies are in percent. They and `ce_loss` need class labels."""
    terms = {"data_loss": task.distance(output, reference, batch)}
    if isinstance(task, ClassScores) and (labelled := task.labelled_rows(output, batch)):
        logits, labels = labelled
        hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
        terms["ce_loss"] = cross_entropy(logits.detach(), labels)
        terms["acc"], terms["acc5"] = (
            100 * h.any(1).sum() / max(1, len(h)) for h in (hits[:, :1], hits)
        )
    return terms


def work_meters(program: Program, batches: Sequence[Batch]) -> dict[str, float]:
    counts = count_operations(program, metering_batch(batches), Widths(codes=codes_of(program)))
    return read_meters(counts.layers)


def codes_of(program: Program) -> dict[str, Tensor]:
    stored = program.tensors.items()
    return {name.removesuffix(":codes"): x for name, x in stored if name.endswith(":codes")}


@torch.no_grad()
def validate(
    task: Task, program: Program, reference: Program, batches: Sequence[Batch]
) -> dict[str, float]:
    means: Any = Counter()
    for batch in batches:
        share = len(batch) / sum(map(len, batches))
        terms = quality_terms(task, run(program, batch), run(reference, batch), batch)
        means.update({name: share * float(value) for name, value in terms.items()})
    return {**means, **work_meters(program, batches)}


def best_epoch(history: Sequence[Mapping[str, float]]) -> int:
    """From 1: the one with the highest validation accuracy, and then the lowest loss."""
    ranks = [(epoch.get("valid/acc", 0), -epoch["valid/data_loss"]) for epoch in history]
    return 1 + ranks.index(max(ranks))
