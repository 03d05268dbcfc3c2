"""A way to make a network cheaper, beside removing channels."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from torch import nn

from graphs.channels.coupling import Coupling
from graphs.ir.program import Program
from mlbase.errors import InputError
from pruning.core.calibration import Calibration
from pruning.core.costs import Cost
from pruning.core.edits import Edit, Masks, priced

CHANNELS = "channels"

Plan = Any
"""What a method has chosen, as JSON holds it. An empty one changes nothing."""


class Inapplicable(InputError):
    """A method cannot apply to this network. The message is the reason alone."""


@dataclass(frozen=True, eq=False)
class Subject:
    """The network that methods are found for. The user has limited what its `protected` layers
    may lose."""

    model: nn.Module
    calibration: Calibration
    coupling: Coupling
    protected: Collection[str]

    @property
    def program(self) -> Program:
        return self.calibration.program


class Method(ABC):
    """What one method can do to one network."""

    name: ClassVar[str]
    needs_statistics: ClassVar[bool] = False
    """Whether it takes many passes over the sample before its first plan."""

    @classmethod
    @abstractmethod
    def find(cls, subject: Subject) -> Self:
        """Raises `Inapplicable`. It runs the network on a few samples at most."""

    @abstractmethod
    def plan(self, cost: Cost, limit: float) -> Plan:
        """The least harmful one that brings the `cost` within the limit, or else the cheapest."""

    @abstractmethod
    def edits(self, plan: Plan, masks: Masks, effort: float = 1.0) -> list[Edit]:
        """For a network that has lost the channels in `masks`. With less `effort`, they serve a
        trial, and with none they only have the right shapes."""

    def cheapest(self, cost: Cost) -> Plan:
        return self.plan(cost, 0)

    def steps(self, cost: Cost) -> Sequence[float]:
        """If it has only a few plans, what each leaves of the cost."""
        return ()

    def left(self, cost: Cost, plan: Plan) -> Cost:
        return priced(cost, self.edits(plan, {}) if plan else ())
