"""What a candidate cut loses, measured on a few samples, a batch at a time."""

from collections.abc import Sequence

import torch

from graphs.channels.gating import gate_hook
from graphs.ir.branches import without_branches
from graphs.ir.runner import Execution, run
from mlbase.batches import Batch
from mlbase.data.sampling import both_ends, first_samples
from mlbase.devices import seeded
from mlbase.modules import feed_copy
from mlbase.progress import track
from pruning.core.budget import Budget
from pruning.methods.channels.analysis import Analysis
from pruning.methods.channels.cutting import prune_by
from pruning.search.choice import Choice

# Tokens or patches to judge on. A language model has hundreds in a sample, a sentence a dozen.
_POSITIONS = 4096
_FEWEST_SAMPLES, _MOST_SAMPLES = 8, 128
_FITTED_PER_JUDGED = 4


@torch.no_grad()
def plain_losses(analysis: Analysis, choices: Sequence[Choice], label: str) -> list[float]:
    """The task's distance under each choice, with no refit."""
    program, losses = analysis.program, [0.0] * len(choices)
    trials = []
    for number, choice in enumerate(choices):
        branches = [analysis.removals[add].branch for add in choice.branches]
        names = (name for branch in branches for name in (*branch.names, branch.add))
        gates = None if choice.kept.all() else gate_hook(analysis.coupling, choice.kept)
        # Up to its first missing layer, a run without gates is the original's.
        start = 0 if gates else min(map(program.position.__getitem__, names), default=0)
        trials.append((start, number, without_branches(program, branches), gates))
    with seeded(analysis.seed):
        for batch in track(_samples(analysis)[1], label):
            reference, paused = run(program, batch), Execution.start(program, batch)
            for start, number, shortened, gates in sorted(trials, key=lambda trial: trial[0]):
                paused = paused.advance(program, start)
                output = paused.finish(shortened, gates)
                losses[number] += len(batch) * float(
                    analysis.task.distance(output, reference, batch)
                )
    return losses


@torch.no_grad()
def repaired_loss(analysis: Analysis, choice: Choice, budget: Budget) -> float:
    """The task's distance after a quick refit, on samples that the refit did not see."""
    fitted, judged = _samples(analysis)
    model, _ = prune_by(analysis, lambda _: choice, budget, refit=analysis.refits, sample=fitted)
    outputs, references = ((feed_copy(m, x) for x in judged) for m in (model, analysis.model))
    with seeded(analysis.seed):
        return analysis.task.mean_distance(outputs, references, judged)


def _samples(analysis: Analysis) -> tuple[list[Batch], list[Batch]]:
    """Some to fit on, and others to judge on."""
    program = analysis.program
    rows = (program.examples[x.op.name].numel() // len(x.sets) for x in analysis.coupling.writers)
    positions = max(1, max(rows) // len(program.signature.example))
    count = min(max(_POSITIONS // positions, _FEWEST_SAMPLES), _MOST_SAMPLES)
    fitted, judged = both_ends(analysis.sample, _FITTED_PER_JUDGED * count)
    return fitted, first_samples(judged, count)
