"""What a model is for. Scoring, refit, retraining, sensitivities and reports all ask this."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from mlbase.batches import Batch, Batches, Unpack
from mlbase.errors import InputError
from mlbase.modules import feed_copy, in_mode
from mlbase.progress import track
from mlbase.ranks import gathered
from mlbase.tasks.evidence import Evidence, Padding
from mlbase.tasks.measurement import Measurement, mean_over_samples

Network = Callable[[Batch], Any]
"""From a batch to the output."""


@dataclass(frozen=True)
class Task(ABC):
    """`unpack` reads the user's batches, and `padding` marks the positions that do not count.
    `stated` says that the user chose this kind.

    In the methods, `output` is the changed network's for `batch`, and `reference` the original's.
    """

    name: ClassVar[str]
    hidden_weight: ClassVar[float] = 5.0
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

    def answer_distance(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        """The part of the `distance` that bears on the measure. It compares unlike changes."""
        return self.distance(output, reference, batch)

    @abstractmethod
    def projection(self, output: Any, batch: Batch) -> Tensor:
        """The outputs along a random direction whose covariance is the Hessian of `distance`,
        summed over the samples. The square of its gradient estimates the Fisher information."""

    @abstractmethod
    def tally(self, output: Any, reference: Any, batch: Batch) -> Any:
        """What `score` needs of one batch, on the CPU. With labels, `reference` is None."""

    @abstractmethod
    def score(self, tallies: Sequence[Any], labelled: bool) -> Measurement:
        """With its `jackknife`, whose draws are the same for any network on these batches."""

    def observe(self, output: Any, reference: Any, batch: Batch) -> tuple[bool, Any]:
        """Whether the batch has labels, and its `tally`."""
        labelled = not self.needs_reference(output, batch)
        return labelled, self.tally(output, None if labelled else reference, batch)

    def summarise(self, observations: Sequence[tuple[bool, Any]]) -> Measurement:
        labelled, tallies = zip(*observations, strict=True)
        if len(set(labelled)) > 1:
            raise InputError("Some batches have labels and some have none, so no one measure fits.")
        found = self.score(tallies, labelled[0])
        return found if labelled[0] else replace(found, loss=math.nan, near_chance=False)

    def generate(self, network: Network, batch: Batch, guess: Tensor | None = None) -> Any:
        """An answer that takes many runs of the network, or None if the task has none. Another
        network's, as a `guess`, may save runs."""
        return None

    def error_rates(self, found: Sequence[Tensor], wanted: Sequence[Tensor]) -> dict[str, float]:
        """Measures by name, of what `generate` gave for some batches against the original's."""
        return {}

    def distance_at(self, drop: float) -> float:
        """About the `distance` at which the measure drops by so much, or 0 if only trials tell."""
        return 0.0

    def answers_per_sample(self, batch: Batch) -> int:
        return 1

    def groups(self, batch: Batch) -> list[Hashable] | None:
        """A key for each sample, if those that share one can only be measured together."""
        return None

    def label_loss(self, output: Any, batch: Batch) -> Tensor | None:
        """The batch's mean loss given its labels, or None if it has none for this task."""
        return None

    def needs_reference(self, output: Any, batch: Batch) -> bool:
        """Whether quality is measured against the original. If not, it is by the labels."""
        return True

    def hits(self, output: Any, reference: Any, batch: Batch) -> Tensor | None:
        """Whether each answer is right, or None if the output holds no answers to choose among."""
        return None

    def class_answers(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor] | None:
        """Logits (M, C) and labels (M,), if the measure is the accuracy of M independent draws."""
        return None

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

    def real_or_all(self, value: Tensor, batch: Batch) -> Tensor:
        real = self.real_positions(value, batch)
        return value.new_ones(value.shape[:2], dtype=torch.bool) if real is None else real

    def counted(self, value: Tensor, batch: Batch) -> Tensor:
        """The value, or only its real tokens (M, ...) if it has padding."""
        real = self.real_positions(value, batch)
        return value if real is None else value[real]

    def mean_distance(
        self, outputs: Iterable[Any], references: Iterable[Any], batches: Sequence[Batch]
    ) -> float:
        triples = zip(outputs, references, batches, strict=True)
        return mean_over_samples((len(x), self.distance(new, old, x)) for new, old, x in triples)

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
            return replace(found, loss=mean_over_samples(distances))
        return found

    @classmethod
    def _find_output(cls, evidence: Evidence, form: str, *ranks: int) -> tuple[int, Tensor]:
        """The one that is named for logits or scores, or else the first that no other is made from,
        since features may come first. `form` says in words what its `ranks` are."""
        if (index := evidence.output_called("logit")) is None:
            scores = evidence.output_called("score")
            heads = evidence.final_heads if scores is None else [scores, *evidence.final_heads]
            index = next((x for x in heads if evidence.outputs[x].ndim in ranks), 0)
        if (output := evidence.outputs[index]).ndim not in ranks or not output.numel():
            raise cls._misfit(form, output)
        return index, output

    @classmethod
    def _misfit(cls, form: str, output: Tensor) -> InputError:
        return InputError(
            f"The task '{cls.name}' needs {form}. For 2 samples, the output has shape "
            f"{tuple(output.shape)}."
        )


class AmbiguousTask(InputError):
    """Its `choices` say when each task is the right one."""

    @classmethod
    def among(cls, cause: str, **choices: str) -> "AmbiguousTask":
        listed = "; ".join(f"task='{name}' {when}" for name, when in choices.items())
        return cls(f"{cause} State what the model is for, in a command by --task: {listed}.")
