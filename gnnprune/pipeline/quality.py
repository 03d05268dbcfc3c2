"""What a result's quality is measured on, and measuring it."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from torch import nn

from gnnprune.pipeline.calibration import Calibration
from gnnprune.results.networks import Result, is_settled
from graphs.ir.program import Part
from graphs.ir.tracing.parts import as_captured, parts_inputs
from pruning.recovery.held_out import all_fingerprints
from quant.network.parts import quantized_parts
from trainloop.batches import Batch, Batches, Unpack
from trainloop.devices import seeded
from trainloop.errors import InputError
from trainloop.modules import prefer_channels_last, working_copy
from trainloop.sampling import varies_at_random
from trainloop.tasks.comparison import Comparison
from trainloop.tasks.kinds import find_task
from trainloop.tasks.metrics import Metric
from trainloop.tasks.task import Task
from trainloop.tasks.yardstick import Validation, Yardstick

SET_ASIDE, SET_ASIDE_TO_CHOOSE = 256, 2048
_LARGE_DROP = 5.0

Measured = TypeVar("Measured", bound=Result)


@dataclass(frozen=True)
class QualityRequest:
    """The user's `validation=`, `metric=` and `higher_is_better=`. What they leave open stays as it
    was for the `earlier` result, so that a chain of stages is measured alike."""

    data: Iterable[Any] | None = None
    metric: Metric | None = None
    higher_is_better: bool | None = None
    earlier: Validation | None = None

    def __post_init__(self) -> None:
        if self.metric is not None and not callable(self.metric):
            raise InputError(f"metric= is a function of (output, target), not {self.metric!r}.")
        has_metric = self.metric or (self.earlier and self.earlier.metric)
        if self.higher_is_better is not None and not has_metric:
            raise InputError("higher_is_better= has a use only with metric=.")

    @property
    def reserved(self) -> frozenset[bytes]:
        """The fingerprints of the samples that an earlier stage set aside."""
        return self.earlier.reserved if self.earlier and self.data is None else frozenset()

    def draw(
        self,
        model: nn.Module,
        data: Iterable[Any],
        size: int,
        *,
        task: str | Task | None,
        unpack: Unpack | None,
        seed: int,
        spare: int = SET_ASIDE,
    ) -> tuple[Calibration, Validation]:
        """Samples are set aside only in a first stage. Later, any may have been fitted."""
        spare = spare if self.data is None and self.earlier is None else 0
        drawn = Calibration.draw(
            model,
            data,
            size,
            task=task,
            unpack=unpack,
            seed=seed,
            spare=spare,
            reserved=self.reserved,
        )
        if self.earlier is None:
            drawn.warn_if_few()
        if self.data is not None:
            batches, first = _opened(self.data, drawn.task)
            chosen = Validation(batches)
            drawn = replace(drawn, task=_task_shown_by(first, model, drawn.task))
        elif self.earlier:
            chosen = self.earlier
        elif drawn.spare:
            reserved = frozenset(all_fingerprints(drawn.spare, drawn.task))
            chosen = Validation(drawn.spare, "set-aside", reserved=reserved)
        else:
            chosen = Validation(drawn.sample, "fitted")
        stated = Validation((), metric=self.metric)
        if self.earlier and self.metric in (None, self.earlier.metric):
            stated = self.earlier
        higher = stated.higher_is_better if self.higher_is_better is None else self.higher_is_better
        return drawn, replace(chosen, metric=stated.metric, higher_is_better=higher)


def _opened(data: Iterable[Any], task: Task) -> tuple[Iterable[Batch], Batch]:
    """The batches, which can be read again, and the first of them."""
    try:
        batches = Batches(list(data) if isinstance(data, Iterator) else data, task.unpack)
        with seeded(0):
            if (first := next(filter(len, batches), None)) is None:
                raise InputError("It gave no batches. A generator can be read only once.")
    except InputError as error:
        raise InputError(f"validation= cannot be used. {error}") from error
    return batches, first


def _task_shown_by(batch: Batch, model: nn.Module, known: Task) -> Task:
    """Only the validation data may have the labels that make a task evident."""
    if is_settled(known) or batch.target is None:
        return known
    try:
        found = find_task(model, [batch], unpack=known.unpack)
    except InputError as error:
        raise InputError(f"The validation data does not fit the network. {error}") from error
    return replace(found, padding=known.padding) if is_settled(found) else known


def warn_if_augmented(data: Iterable[Any], task: Task, validation: Validation) -> None:
    """Before training on `data`."""
    if validation.reserved and varies_at_random(data, task.unpack):
        warnings.warn(
            "The data changes its samples at random, so training sees other views of those that "
            "were set aside, which flatters the quality. Give validation=.",
            stacklevel=3,
        )


def checked_yardstick(
    original: nn.Module,
    example: Batch,
    task: Task,
    validation: Validation,
    parts: Sequence[Part] = (),
) -> Yardstick:
    """It has measured the original, so what is wrong with the samples shows before the work. No
    stage needs the labels of its own data, so those may be of another task."""
    yardstick = yardstick_for(original, example, task, validation, parts)
    try:
        yardstick.of_original()
    except InputError as error:
        if validation.source == "validation" or validation.metric:
            raise
        bare = [replace(batch, target=None) for batch in validation.batches]
        yardstick = yardstick_for(original, example, task, replace(validation, batches=bare), parts)
        name = yardstick.of_original().name
        warnings.warn(f"{error} So the quality is {name}, with no labels.", stacklevel=3)
    return yardstick


def yardstick_for(
    original: nn.Module,
    example: Batch,
    task: Task,
    validation: Validation,
    parts: Sequence[Part] = (),
) -> Yardstick:
    """Without a metric, a network that is captured in `parts` is compared at their outputs."""
    original = quick_copy(original, example)
    if parts and not validation.metric:
        batches = _PartsInputs(original, parts, validation.batches)
        return Yardstick(as_captured(original, parts), task, replace(validation, batches=batches))
    return Yardstick(original, task, validation, example)


@dataclass(frozen=True)
class _PartsInputs:
    model: nn.Module
    parts: Sequence[Part]
    batches: Iterable[Batch]

    def __iter__(self) -> Iterator[Batch]:
        return parts_inputs(self.model, self.parts, self.batches)


def quick_copy(model: nn.Module, example: Batch) -> nn.Module:
    """In fp32 and eval mode, and in the layout that runs fastest."""
    if not quantized_parts(model):
        prefer_channels_last(model := working_copy(model), example)
    return model


def with_quality(result: Measured, yardstick: Yardstick, parts: Sequence[Part] = ()) -> Measured:
    model = quick_copy(result.model, result.signature.example)
    quality = yardstick.of_module(
        model if yardstick.validation.metric else as_captured(model, parts)
    )
    return replace(result, quality=quality)


def warn_of_large_loss(quality: Comparison | None, advice: str) -> None:
    if quality and not quality.drop <= max(_LARGE_DROP, 2 * quality.in_drop_units(quality.error)):
        warnings.warn(
            f"The {quality.name} went from {quality.show(quality.before)} to "
            f"{quality.show(quality.after)}. {advice}, or let gnnprune.compress(max_drop=...) "
            "find what the network can spare.",
            stacklevel=3,
        )
