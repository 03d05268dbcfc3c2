"""From a cut to its retrained copy."""

from dataclasses import replace
from pathlib import Path

from gnnprune.pipeline.calibration import Calibration
from gnnprune.results import Pruned
from graphs import task_of_parts
from pruning import retrain
from trainloop import EpochBatches, Loss, Schedule


def retrain_cut(
    pruned: Pruned,
    batches: EpochBatches,
    calibration: Calibration,
    schedule: Schedule,
    *,
    loss: Loss | None = None,
    checkpoint: Path | None = None,
) -> Pruned:
    task, cut = calibration.task, pruned.cut
    if pruned.parts:
        task = task_of_parts(task, loss, cut.why_parts)
    model = retrain(
        pruned.model,
        pruned.original,
        batches,
        pruned.signature.example,
        schedule,
        parts=pruned.parts,
        taps=cut.taps,
        loss=loss,
        seed=calibration.seed,
        checkpoint=checkpoint,
        task=task,
    )
    if pruned.instruments:
        achieved = cut.budget.remeasure(
            model, pruned.original, calibration.sample, pruned.instruments
        )
        if achieved is not None:
            cut = replace(cut, choice=replace(cut.choice, achieved=achieved))
    return replace(pruned, model=model, cut=cut, metric=None, task=task)
