"""The kinds of task, and finding the one that a model has."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import nn

from trainloop.batches import Batch, Unpack
from trainloop.devices import seeded
from trainloop.errors import InputError
from trainloop.modules import working_copy
from trainloop.tasks.kinds.classification import Classification, Tokens
from trainloop.tasks.kinds.detection import Detection
from trainloop.tasks.kinds.embedding import Embedding
from trainloop.tasks.kinds.language import LanguageModel, SequenceToSequence
from trainloop.tasks.kinds.multi_label import MultiLabel
from trainloop.tasks.kinds.outputs import Outputs
from trainloop.tasks.kinds.ranking import Ranking
from trainloop.tasks.kinds.spans import QuestionAnswering
from trainloop.tasks.task import Task
from trainloop.tasks.trial import Trial

_KINDS: tuple[type[Task], ...] = (
    *(Detection, QuestionAnswering, Ranking, SequenceToSequence, LanguageModel),
    *(MultiLabel, Classification, Tokens, Embedding, Outputs),
)
TASKS = {kind.name: kind for kind in _KINDS}
"""By name, in the order in which they are tried."""


def check_task(task: object) -> None:
    if not (task is None or isinstance(task, Task) or (isinstance(task, str) and task in TASKS)):
        raise InputError(f"The task is one of {', '.join(TASKS)}, not {task!r}.")


def find_task(
    model: nn.Module,
    sample: Sequence[Batch],
    task: str | Task | None = None,
    unpack: Unpack | None = None,
    *,
    refit: bool = False,
) -> Task:
    """The task that is named, or else the first kind that the outputs and labels make evident.
    An instance keeps what it learnt of the outputs, unless told to `refit`."""
    check_task(task)
    with seeded(0):
        trial = Trial(working_copy(model), sample)
        if isinstance(task, Task):
            padding = task.padding or trial.find_padding()
            found = replace(task, padding=padding, unpack=unpack or task.unpack)
            return found.fitted(trial) if refit else found
        found = TASKS[task].of(trial) if task else next(_evident(trial))
        found = replace(found, unpack=unpack, padding=trial.find_padding(), stated=task is not None)
        found = found.fitted(trial)
    has_labels = trial.batch.target is not None and not isinstance(found, Embedding | Outputs)
    if task and has_labels and found.needs_reference(trial.output, trial.batch):
        warnings.warn(
            f"The targets are not in a form that the task '{found.name}' reads, so it takes the "
            "data as unlabelled.",
            stacklevel=2,
        )
    return found


def _evident(trial: Trial) -> Iterator[Task]:
    for kind in (kind for kind in TASKS.values() if kind.is_possible(trial)):
        try:
            task = kind.of(trial)
        except InputError:  # The outputs rule this kind out.
            continue
        if replace(task, padding=trial.find_padding()).is_evident(trial):
            yield task
