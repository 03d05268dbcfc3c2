"""What a model is for. Scoring, refit, retraining, sensitivities and reports all ask this."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from trainloop.batches import Batch, Batches, Unpack, float_outputs
from trainloop.errors import InputError
from trainloop.modules import feed_copy, in_mode
from trainloop.progress import track
from trainloop.ranks import gathered
from trainloop.tasks.trial import Padding, Trial


@dataclass(frozen=True)
class Measurement:
    """A task's measure of quality, in percent unless it is a perplexity. `loss` is the mean loss
    given labels, or without them the mean distance. `others` are further measures by name."""

    name: str
    value: float
    loss: float
    others: Mapping[str, float] = field(default_factory=dict)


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
    higher_is_better: ClassVar[bool] = True
    in_percent: ClassVar[bool] = True
    answer_score: ClassVar[float] = 0.0
    """What one right answer adds to `sample_scores`, if the measure counts answers."""

    unpack: Unpack | None = None
    padding: Padding | None = None
    stated: bool = False

    @classmethod
    @abstractmethod
    def of(cls, trial: Trial) -> "Task":
        """This kind of task for the model. Raises `InputError` if the outputs rule it out."""

    @abstractmethod
    def is_evident(self, trial: Trial) -> bool:
        """Whether the outputs and labels show that this is the task, without being told."""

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
    def summarise(self, observations: Sequence[Any]) -> Measurement: ...

    @abstractmethod
    def sample_scores(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        """(N, 2): each sample's summed score, and its weight, such as its number of positions.
        The measure is a function of the mean score: the one sum over the other."""

    def slope(self, value: float, mean_score: float) -> float:
        """How far the measure moves with the mean score, where they have these values."""
        return 1.0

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
        observations = []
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
                observations.append(self.observe(output, reference, batch))
        if not (observations := gathered(observations)):
            raise InputError("The data gave no batches to measure quality on.")
        return self.summarise(observations)
