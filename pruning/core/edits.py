"""One change to a network. A result is the original, its edits, and new tensors."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any, ClassVar

from torch import Tensor, nn

from graphs.ir.program import Program
from mlbase.modules import clone
from pruning.core.costs import Cost
from pruning.core.surgery import replace_tensors

Masks = Mapping[tuple[str, int], Tensor]
"""By a value or a stored tensor and one of its axes: the indices that stay, where not all do."""


class Edit(ABC):
    """A frozen dataclass, whose `kind` names it in a saved result."""

    kind: ClassVar[str]

    @abstractmethod
    def simulate(self, program: Program) -> Program:
        """The program that gives the edited network's outputs. Operators that it does not change
        stay the same objects, so that a run can resume before the first that it does."""

    @abstractmethod
    def apply(self, model: nn.Module) -> None:
        """Make the change for real, in a copy of the user's module. That shares its tensors with
        the original, so they are replaced and never written to."""

    @abstractmethod
    def price(self, cost: Cost) -> Cost:
        """What is left of this cost."""

    @abstractmethod
    def to_json(self) -> dict[str, Any]: ...

    @property
    def masks(self) -> Masks:
        """Refit leaves out the indices that these drop."""
        return {}


def simulated(program: Program, edits: Iterable[Edit]) -> Program:
    return reduce(lambda edited, edit: edit.simulate(edited), edits, program)


def priced(cost: Cost, edits: Iterable[Edit]) -> int:
    return reduce(lambda left, edit: edit.price(left), edits, cost).total


def applied(
    model: nn.Module, edits: Iterable[Edit], tensors: Mapping[str, Tensor] = {}
) -> nn.Module:
    """A copy with the new `tensors`, and then the edits. It shares the others with `model`."""
    result = clone(model, share_tensors=True)
    replace_tensors(result, tensors)
    for edit in edits:
        edit.apply(result)
    return result
