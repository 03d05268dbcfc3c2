"""What a model is for. Scoring, refit, retraining, sensitivities and reports all ask this."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from mlbase.batches import Batch, Batches, Unpack, float_outputs
from mlbase.errors import InputError
from mlbase.modules import feed_copy, in_mode
from mlbase.progress import track
from mlbase.ranks import gathered
from mlbase.tasks.evidence import Evidence, Padding
from mlbase.tasks.measurement import Measurement

Network = Callable[[Batch], Any]
"""From a batch to the output."""


@dataclass(frozen=True)
class Task(ABC):
    """`unpack` reads the user's batches, and `padding` marks the positions that do not count.
    `stated` says that the user chose this kind.

    In the methods, `output` is the changed network's for `batch`, and `reference` the original's.
    """

    name: ClassVar[str]
    hidden_weight: ClassVar[float] = 1.0
    """In retraining, what the relative error of hidden states weighs beside `distance`."""
    shrinks_huge_tokens: ClassVar[bool] = False
    """Whether refit weighs a token far larger than the others as if it were not."""
    trims_padding: ClassVar[bool] = True
    """Whether every input as long as the padding's mask is a sequence with that padding."""

    unpack: Unpack | None = None
    padding: Padding | None = None
    stated: bool = False

    @classmethod
    @abstractmethod
    def of(cls, evidence: Evidence) -> "Task":
        """This kind of task for the model. Raises `InputError` if the outputs rule it out."""

    @classmethod
    def is_possible(cls, evidence: Evidence) -> bool:
        """False if it cannot be evident, for a kind whose `of` takes further runs of the model."""
        return True

    @abstractmethod
    def is_evident(self, evidence: Evidence) -> bool:
        """Whether the outputs and labels show that this is the task, without being told.
        Raises `AmbiguousTask` if they show that it is one of several."""

    def fitted(self, evidence: Evidence) -> Self:
        """With what `distance` has to know of the model's outputs, such as their scales."""
        return self

    @abstractmethod
    def distance(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        """The batch's mean distance from the original."""

    @abstractmethod
    def projection(self, output: Any, batch: Batch) -> Tensor:
        """The outputs along a random direction whose covariance is the Hessian of `distance`,
        summed over the samples. The square of its gradient estimates the Fisher information."""

    @abstractmethod
    def observe(self, output: Any, reference: Any, batch: Batch) -> Any:
        """What `summarise` needs of one batch, on the CPU."""

    @abstractmethod
    def summarise(self, observations: Sequence[Any]) -> Measurement:
        """With its `jackknife`, whose draws are the same for any network on these batches."""

    def generated(
        self, network: Network, original: Network, batches: Sequence[Batch]
    ) -> dict[str, float]:
        """Further measures by name, which take many runs of the networks on a few `batches`."""
        return {}

    def groups(self, batch: Batch) -> list[Hashable] | None:
        """A key for each sample, if those that share one can only be measured together."""
        return None

    def label_loss(self, output: Any, batch: Batch) -> Tensor | None:
        """The batch's mean loss given its labels, or None if it has none for this task."""
        return None

    def needs_reference(self, output: Any, batch: Batch) -> bool:
        """Whether quality is measured against the original. If not, `observe` may get None."""
        return True

    def hits(self, output: Any, reference: Any, batch: Batch) -> Tensor | None:
        """Whether each answer is right, or None if the output holds no answers to choose among.
        A lone (N, C) output may be the class scores of a network that came without labels."""
        new, old = float_outputs(output), float_outputs(reference)
        if len(new) > 1 or new[0].ndim != 2 or new[0].shape[1] < 2:
            return None
        return new[0].argmax(1) == old[0].argmax(1)

    def unlabelled(self, batch: Batch) -> Batch:
        return replace(batch, target=None)

    def self_labelled(self, output: Any, batch: Batch) -> Batch:
        """With the output's own answers as its labels, if the task can put them in that form."""
        return batch

    def batches(self, data: Iterable[Any]) -> Batches:
        return Batches(data, self.unpack)

    def real_positions(self, value: Tensor, batch: Batch) -> Tensor | None:
        """For a `value` (N, T, ...) with a row for each token, the mask (N, T) without padding."""
        real = self.padding.real(batch) if self.padding and value.ndim > 2 else None
        return real.to(value.device) if real is not None and real.shape == value.shape[:2] else None

    def counted(self, value: Tensor, batch: Batch) -> Tensor:
        """The value, or only its real tokens (M, ...) if it has padding."""
        real = self.real_positions(value, batch)
        return value if real is None else value[real]

    def mean_distance(
        self, outputs: Iterable[Any], references: Iterable[Any], batches: Sequence[Batch]
    ) -> float:
        triples = zip(outputs, references, batches, strict=True)
        summed = sum(
            len(batch) * float(self.distance(new, old, batch)) for new, old, batch in triples
        )
        return summed / sum(map(len, batches))

    @torch.no_grad()
    def measure(
        self,
        model: nn.Module,
        batches: Iterable[Batch],
        original: nn.Module | None = None,
        label: str = "testing",
    ) -> Measurement:
        """The model's quality. Under `torchrun`, each rank passes its own share of the samples."""
        observations, distances = [], []
        with in_mode(model, training=False):
            for batch in track(batches, label):
                output, reference = feed_copy(model, batch), None
                if self.needs_reference(output, batch):
                    if original is None:
                        raise InputError(
                            f"Without labels, the task '{self.name}' needs the original network."
                        )
                    with in_mode(original, training=False):
                        reference = feed_copy(original, batch)
                    distances.append((len(batch), float(self.distance(output, reference, batch))))
                observations.append(self.observe(output, reference, batch))
        if not (observations := gathered(observations)):
            raise InputError("The data gave no batches to measure quality on.")
        found = self.summarise(observations)
        if math.isnan(found.loss) and (distances := gathered(distances)):
            summed = sum(samples * distance for samples, distance in distances)
            return replace(found, loss=summed / sum(samples for samples, _ in distances))
        return found


def one_way(labelled: Iterable[bool]) -> bool:
    """Whether the batches have labels."""
    if len(found := set(labelled)) > 1:
        raise InputError("Some batches have labels and some have none, so no one measure fits.")
    return found.pop()


class AmbiguousTask(InputError):
    """Its `choices` say when each task is the right one."""

    @classmethod
    def among(cls, cause: str, **choices: str) -> "AmbiguousTask":
        listed = "; ".join(f"task='{name}' {when}" for name, when in choices.items())
        return cls(f"{cause} State what the model is for, in a command by --task: {listed}.")
