"""One change to a network. A result is the original, its edits, and new tensors."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, ClassVar

from torch import Tensor, nn

from graphs.ir.program import Program
from mlbase.modules import clone, named_tensors
from pruning.core.costs import Cost
from pruning.core.surgery import replace_tensors

Masks = Mapping[tuple[str, int], Tensor]
"""By a value or a stored tensor and one of its axes: the indices that stay, where not all do."""


class Edit(ABC):
    """A frozen dataclass, whose `kind` names it in a saved result, and which a `method` offers.

    One that leaves fewer pixels or tokens `thins` the network. No position of the result then
    matches one of the original, so refit goes by the network without it. If it also
    `changes_gain`, the size of the outputs is restored afterwards.
    """

    kind: ClassVar[str]
    method: ClassVar[str]
    thins: ClassVar[bool] = False
    changes_gain: ClassVar[bool] = False

    def simulate(self, program: Program) -> Program:
        """The program that gives the edited network's outputs, unless this edit `thins`. Operators
        that it does not change stay the same objects, so that a run can resume before the first
        that it does."""
        return program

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

    @property
    def replaces(self) -> frozenset[str]:
        """The operators that it stands in for. If another edit removes them, it has no use."""
        return frozenset()

    @property
    def needs(self) -> frozenset[str]:
        """The operators that no other edit may remove."""
        return frozenset()

    @property
    def notes(self) -> Mapping[str, str]:
        """By module, what became of it, for a report."""
        return {}


def simulated(program: Program, edits: Iterable[Edit]) -> Program:
    return reduce(lambda edited, edit: edit.simulate(edited), edits, program)


def priced(cost: Cost, edits: Iterable[Edit]) -> Cost:
    return reduce(lambda left, edit: edit.price(left), edits, cost)


def applied(
    model: nn.Module, edits: Sequence[Edit], tensors: Mapping[str, Tensor] = {}
) -> nn.Module:
    """A copy with the edits, and with the `tensors` of their simulation, which have their full
    widths. It shares the others with `model`."""
    result = clone(model, share_tensors=True)
    before = named_tensors(result).keys()
    replace_tensors(result, {name: tensors[name] for name in before & tensors.keys()})
    for edit in edits:
        edit.apply(result)
    if added := {name: tensors[name] for name in named_tensors(result).keys() - before}:
        replace_tensors(result, added | masked(added, masks_of(edits)))
    return result


def masks_of(edits: Iterable[Edit]) -> Masks:
    return {axis: mask for edit in edits for axis, mask in edit.masks.items()}


def masked(tensors: Mapping[str, Tensor], masks: Masks) -> dict[str, Tensor]:
    """Those of the tensors that the masks make smaller."""
    smaller: dict[str, Tensor] = {}
    for (name, axis), mask in masks.items():
        if name in tensors:
            indices = mask.nonzero().flatten().to(tensors[name].device)
            smaller[name] = smaller.get(name, tensors[name].detach()).index_select(axis, indices)
    return smaller
