"""What a result's quality is measured on, and measuring it."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from gnnprune.pipeline.sample import Sample, first_batches
from graphs.ir.program import Part
from graphs.ir.tracing.parts import as_captured, parts_inputs
from mlbase.batches import Batch, Batches, Unpack
from mlbase.data.loaders import Anew, varies_at_random
from mlbase.data.readers import unpack_for
from mlbase.data.streams import in_memory
from mlbase.errors import InputError
from mlbase.modules import fastest_copy
from mlbase.quality.comparison import Comparison, Source
from mlbase.quality.meter import QualityMeter, Validation
from mlbase.quality.user_metrics import Accumulator, Metric, is_higher_better
from mlbase.tasks.kinds.outputs import Outputs
from mlbase.tasks.task import Task
from pruning.core.held_out import all_fingerprints
from pruning.core.set_aside import SET_ASIDE

_LARGE_DROP, _PROBED = 5.0, 64


@dataclass(frozen=True)
class QualityRequest:
    """The user's `validation=`, `metric=` and `higher_is_better=`. What they leave open stays as it
    was for the `earlier` result, so that a chain of stages is measured alike."""

    data: Iterable[Any] | None = None
    metric: Metric | None = None
    higher_is_better: bool | None = None
    earlier: Validation | None = None

    def __post_init__(self) -> None:
        metric = self.metric
        if not (metric is None or callable(metric) or isinstance(metric, Accumulator)):
            raise InputError(
                "metric= is a function of (output, target), or an object with update, compute and "
                f"reset, not {metric!r}."
            )
        if self.higher_is_better is not None and self._metric is None:
            raise InputError("higher_is_better= has a use only with metric=.")

    @property
    def _metric(self) -> Metric | None:
        return self.earlier.metric if self.metric is None and self.earlier else self.metric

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
    ) -> tuple[Sample, Validation]:
        """Samples are set aside in a first stage, and later ones leave them out: by their values,
        or by their indices if the data changes them at random. Failing both, others are set aside.
        """
        kept = self.earlier if self.data is None else None
        unpack = unpack_for(model, unpack or (task.unpack if isinstance(task, Task) else None))
        if kept and kept.reserved and not _can_leave_out(kept, data, unpack):
            kept = None
        given = None if self.data is None else in_memory(self.data, unpack)
        drawn = Sample.draw(
            model,
            without_items(data, kept) if kept else data,
            size,
            task=task,
            unpack=unpack,
            seed=seed,
            spare=0 if kept or given is not None else spare,
            reserved=kept.reserved if kept else (),
            validation=given,
        )
        if self.earlier is None:
            drawn.warn_if_few()
        if given is not None:
            chosen = Validation(Batches(given, unpack))
        elif kept:
            chosen = kept
        elif drawn.spare:
            reserved = frozenset(all_fingerprints(drawn.spare, drawn.task))
            source: Source = "held-out" if self.earlier else "set-aside"
            chosen = Validation(drawn.spare, source, reserved=reserved, items=drawn.items)
        else:
            chosen = Validation(drawn.batches, "fitted")
        higher = self._is_higher_better(model, drawn.task, chosen)
        return drawn, replace(chosen, metric=self._metric, higher_is_better=higher)

    def _is_higher_better(self, model: nn.Module, task: Task, validation: Validation) -> bool:
        if self.higher_is_better is not None or (metric := self._metric) is None:
            return self.higher_is_better is None or self.higher_is_better
        if self.earlier and metric is self.earlier.metric:
            return self.earlier.higher_is_better
        return is_higher_better(
            metric, model, task, first_batches(validation.batches, None, _PROBED)
        )


def _can_leave_out(validation: Validation, data: Iterable[Any], unpack: Unpack) -> bool:
    is_indexed = validation.items and validation.items.can_be_in(data)
    return is_indexed or not varies_at_random(data, unpack)


def without_items(data: Iterable[Any], validation: Validation) -> Iterable[Any]:
    """To fit on. Samples that are known only by their values are still in it."""
    items = validation.items
    return items.left_out_of(data) if items and items.can_be_in(data) else data


def meter_for(
    original: nn.Module,
    example: Batch,
    task: Task,
    validation: Validation,
    parts: Sequence[Part] = (),
) -> QualityMeter:
    if not (parts := compared_parts(parts, task, validation)):
        return QualityMeter(original, task, validation, example)
    original = fastest_copy(original, example)
    # Another stage may divide the network in another way, so it shares no outputs.
    inputs = Anew(lambda: parts_inputs(original, parts, validation.batches))
    of_parts = Validation(inputs, validation.source)
    return QualityMeter(as_captured(original, parts), Outputs(task.unpack), of_parts)


def compared_parts(parts: Sequence[Part], task: Task, validation: Validation) -> Sequence[Part]:
    """A network that is captured in parts may give outputs whose shapes depend on the data. If
    neither a task nor a metric can read them, it is compared at the outputs of its parts."""
    return parts if isinstance(task, Outputs) and validation.metric is None else ()


def warn_of_large_loss(quality: Comparison | None, advice: str) -> None:
    if quality and not quality.drop <= max(_LARGE_DROP, 2 * quality.in_drop_units(quality.error)):
        warnings.warn(
            f"The {quality.name} went from {quality.show(quality.before)} to "
            f"{quality.show(quality.after)}. {advice}, or let gnnprune.compress(max_drop=...) "
            "find what the network can spare.",
            stacklevel=3,
        )
