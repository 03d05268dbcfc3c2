"""The kinds of task, and finding the one that a model has."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import nn

from trainloop.batches import Batch, Unpack
from trainloop.devices import seeded
from trainloop.errors import InputError
from trainloop.modules import working_copy
from trainloop.tasks.class_scores import Classification, ClassScores, LanguageModel, Tokens
from trainloop.tasks.task import Task
from trainloop.tasks.trial import Trial
from trainloop.tasks.vectors import Embedding, Outputs

TASKS: dict[str, type[Task]] = {
    kind.name: kind for kind in (Classification, LanguageModel, Tokens, Embedding, Outputs)
}
"""By name, in the order in which they are tried."""


def check_task(task: object) -> None:
    if not (task is None or isinstance(task, Task) or (isinstance(task, str) and task in TASKS)):
        raise InputError(f"The task is one of {', '.join(TASKS)}, not {task!r}.")


def find_task(
    model: nn.Module,
    sample: Sequence[Batch],
    task: str | Task | None = None,
    unpack: Unpack | None = None,
) -> Task:
    """The task that is named, or else the first kind that the outputs and labels make evident."""
    check_task(task)
    with seeded(0):
        trial = Trial(working_copy(model), sample)
        if isinstance(task, Task):
            found = replace(task, padding=task.padding or trial.find_padding())
            return replace(found, unpack=unpack or task.unpack)
        found = TASKS[task].of(trial) if task else next(_evident(trial))
    found = replace(found, unpack=unpack, padding=trial.find_padding(), stated=task is not None)
    unread = isinstance(found, ClassScores) and found.needs_reference(trial.outputs, trial.batch)
    if unread and trial.batch.target is not None:
        warnings.warn(
            f"The targets are not one integer for each answer, so the task '{found.name}' takes "
            "the data as unlabelled.",
            stacklevel=2,
        )
    return found


def _evident(trial: Trial) -> Iterator[Task]:
    for kind in TASKS.values():
        try:
            task = kind.of(trial)
        except InputError:  # The outputs rule this kind out.
            continue
        if replace(task, padding=trial.find_padding()).is_evident(trial):
            yield task
