"""What each residual branch is worth: the distance that its removal leaves after a refit.

Before refit, a branch that only rescales its input looks as vital as one that adds something new.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from graphs.ir.branches import Branch
from graphs.ir.program import Op, Program
from mlbase.progress import track
from pruning.core.aims import Aim
from pruning.core.calibration import Calibration
from pruning.methods.channels.edits import RemoveBranch
from pruning.recovery.trials import Trials

# Each trial fits on some samples and is judged on as many others. Together, they take the scored
# samples about `_PASSES` times.
_PASSES, _FEWEST_SAMPLES, _MOST_SAMPLES = 4, 16, 128
_MOST_FOLLOWERS = 5


def measure_losses(
    calibration: Calibration, removals: Collection[RemoveBranch], layers: Sequence[Op], samples: int
) -> dict[str, float]:
    """By addition: the task's distance without that branch alone, once the `layers` that lie next
    to it are refitted. `samples` is how many the scores came from."""
    count = _PASSES * samples // max(1, 2 * len(removals))
    trials = Trials.on(calibration, min(max(count, _FEWEST_SAMPLES), _MOST_SAMPLES), layers)
    return {
        x.branch.add: replace(
            trials, layers=_neighbours(calibration.program, layers, x.branch)
        ).distance([x])
        for x in track(removals, "weighing branches")
    }


def _neighbours(program: Program, layers: Sequence[Op], branch: Branch) -> list[Op]:
    """The last layer before the branch, and those after it up to the next residual addition."""
    outside = [op for op in layers if op.name not in branch.names]
    before = [op for op in outside if program.position[op.name] < program.position[branch.add]]
    after = outside[len(before) :][:_MOST_FOLLOWERS]
    last = next((i for i, op in enumerate(after) if Aim.of(op, program).sum), len(after))
    return [*before[-1:], *after[: last + 1]]
