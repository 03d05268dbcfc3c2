"""The edits of this method: removing channels, and removing a residual branch."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from graphs.channels.coupling import Coupling, spread
from graphs.channels.gating import gated
from graphs.ir.branches import Branch, without_branches
from graphs.ir.program import Program
from mlbase.modules import integer_attributes, named_tensors, set_integer_attributes
from pruning.core.costs import Cost
from pruning.core.edits import Edit, Masks, masked
from pruning.core.methods import CHANNELS
from pruning.core.surgery import replace_tensors
from pruning.stubs import Stubs, put_stubs


@dataclass(frozen=True, eq=False)
class RemoveChannels(Edit):
    """Only the sets in the mask `kept` (S,) stay."""

    coupling: Coupling
    kept: Tensor

    kind, method = "remove-channels", CHANNELS

    def simulate(self, program: Program) -> Program:
        return gated(program, self.coupling, self.kept)

    def apply(self, model: nn.Module) -> None:
        smaller = masked(named_tensors(model), self.masks)
        attributes = integer_attributes(model)
        for attribute, width in self.coupling.attributes.items():
            own, size = attributes[attribute.module], round(float(width.at(self.kept)))
            if attribute.index is None:
                own[attribute.name] = size
            else:
                own[attribute.name] = sizes = list(own[attribute.name])
                sizes[attribute.index] = size
        set_integer_attributes(model, attributes)
        replace_tensors(model, smaller)

    def price(self, cost: Cost) -> Cost:
        return replace(cost, kept=cost.kept & self.kept)

    def to_json(self) -> dict[str, Any]:
        masks = {x.layer: spread(self.kept, x.sets, True) for x in self.coupling.writers}
        removed = {layer: (~mask).nonzero().flatten().tolist() for layer, mask in masks.items()}
        return {"outputs": {layer: indices for layer, indices in removed.items() if indices}}

    @cached_property
    def masks(self) -> Masks:
        return {
            (name, axis): mask
            for name, axes in self.coupling.axes.items()
            for axis, sets in axes.items()
            if not (mask := spread(self.kept, sets, True)).all()
        }


@dataclass(frozen=True, eq=False)
class RemoveBranch(Edit):
    """`stubs` take the branch's place. With them go the operators and tensors in `names`, and the
    sets in the mask `interior` (S,)."""

    branch: Branch
    stubs: Stubs
    names: frozenset[str]
    interior: Tensor

    kind, method = "remove-branch", CHANNELS

    def simulate(self, program: Program) -> Program:
        return without_branches(program, [self.branch])

    def apply(self, model: nn.Module) -> None:
        put_stubs(model, self.stubs)

    def price(self, cost: Cost) -> Cost:
        terms = [term for term in cost.terms if term.owner not in self.names]
        return replace(cost, terms=terms, kept=cost.kept & ~self.interior)

    def to_json(self) -> dict[str, Any]:
        return {"modules": list(self.stubs)}

    @property
    def notes(self) -> dict[str, str]:
        return dict.fromkeys(self.stubs, "removed")
