"""What each residual branch is worth: the distance that its removal leaves after a refit.

Before refit, a branch that only rescales its input looks as vital as one that adds something new.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from graphs.channels.coupling import Coupling, Site
from graphs.ir.branches import Branch, without_branches
from graphs.ir.memory import cacheable
from graphs.ir.program import Program
from graphs.ir.runner import Execution, run
from mlbase.batches import Batch, float_outputs
from mlbase.data.sampling import both_ends, first_samples
from mlbase.progress import track
from mlbase.tasks.task import Task
from pruning.recovery.refitting import aims_at_sum, refit

# Each trial fits on some samples and is judged on as many others. Together, they take the sample
# about `_PASSES` times.
_PASSES, _FEWEST_SAMPLES, _MOST_SAMPLES = 4, 16, 128
# The original's are kept, and a language model's are as wide as its vocabulary.
_MOST_OUTPUTS = 2**25
_MOST_FOLLOWERS = 5


@torch.no_grad()
def measure_losses(
    program: Program,
    coupling: Coupling,
    branches: Sequence[Branch],
    sample: Sequence[Batch],
    task: Task,
    *,
    refits: bool,
) -> dict[str, float]:
    """By addition: the task's distance without that branch alone. If the cut `refits`, the layers
    next to it are refitted first."""
    if not branches:
        return {}
    count = _PASSES * sum(map(len, sample)) // (2 * len(branches))
    fitted, judged = both_ends(sample, min(max(count, _FEWEST_SAMPLES), _MOST_SAMPLES))
    outputs = sum(x.numel() for x in float_outputs(run(program, judged[0]))) / len(judged[0])
    judged = first_samples(cacheable(program, judged), math.ceil(_MOST_OUTPUTS / max(1, outputs)))
    references = [run(program, batch) for batch in judged]
    paused = [Execution.start(program, batch) for batch in judged]
    whole = torch.ones(coupling.count, dtype=torch.bool)
    readers = {x: _neighbours(program, coupling, x) if refits else () for x in branches}

    def first_change(branch: Branch) -> int:
        names = [branch.add, *branch.names, *(site.op.name for site in readers[branch])]
        return min(program.position[name] for name in names if name in program.position)

    losses = {}
    for branch in track(sorted(branches, key=first_change), "weighing branches"):
        trial = without_branches(program, [branch])
        if readers[branch]:
            near, shrinks = replace(coupling, readers=readers[branch]), task.shrinks_huge_tokens
            trial, _ = refit(program, near, whole, fitted, trial, shrinks_huge_tokens=shrinks)
        paused = [execution.advance(program, first_change(branch)) for execution in paused]
        losses[branch.add] = sum(
            len(batch) * float(task.distance(execution.finish(trial), reference, batch))
            for batch, execution, reference in zip(judged, paused, references, strict=True)
        )
    return losses


def _neighbours(program: Program, coupling: Coupling, branch: Branch) -> tuple[Site, ...]:
    """The last layer before the branch, and those after it up to the next residual addition."""
    end = program.position[branch.add]
    outside = [site for site in coupling.readers if site.op.name not in branch.names]
    before = [site for site in outside if program.position[site.op.name] < end]
    after = outside[len(before) :][:_MOST_FOLLOWERS]
    last = next((i for i, site in enumerate(after) if aims_at_sum(site, program)), len(after))
    return (*before[-1:], *after[: last + 1])
