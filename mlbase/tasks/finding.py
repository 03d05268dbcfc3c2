"""The kinds of task, and finding the one that a model has."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import nn

from mlbase.batches import Batch, Unpack
from mlbase.devices import seeded
from mlbase.errors import InputError
from mlbase.modules import working_copy
from mlbase.tasks.evidence import Evidence
from mlbase.tasks.kinds.classification import Classification, Tokens
from mlbase.tasks.kinds.detection import Detection
from mlbase.tasks.kinds.embedding import Embedding
from mlbase.tasks.kinds.language import LanguageModel, SequenceToSequence
from mlbase.tasks.kinds.multi_label import MultiLabel
from mlbase.tasks.kinds.outputs import Outputs
from mlbase.tasks.kinds.ranking import Ranking
from mlbase.tasks.kinds.spans import QuestionAnswering
from mlbase.tasks.task import Task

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
        evidence = Evidence(working_copy(model), sample)
        if isinstance(task, Task):
            padding = task.padding or evidence.find_padding()
            found = replace(task, padding=padding, unpack=unpack or task.unpack)
            return found.fitted(evidence) if refit else found
        found = TASKS[task].of(evidence) if task else next(_evident(evidence))
        found = replace(
            found, unpack=unpack, padding=evidence.find_padding(), stated=task is not None
        )
        found = found.fitted(evidence)
    has_labels = evidence.batch.target is not None and not isinstance(found, Embedding | Outputs)
    if task and has_labels and found.needs_reference(evidence.output, evidence.batch):
        warnings.warn(
            f"The targets are not in a form that the task '{found.name}' reads, so it takes the "
            "data as unlabelled.",
            stacklevel=2,
        )
    return found


def _evident(evidence: Evidence) -> Iterator[Task]:
    for kind in (kind for kind in TASKS.values() if kind.is_possible(evidence)):
        try:
            task = kind.of(evidence)
        except InputError:  # The outputs rule this kind out.
            continue
        if replace(task, padding=evidence.find_padding()).is_evident(evidence):
            yield task
