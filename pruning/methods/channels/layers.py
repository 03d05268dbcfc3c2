"""Removing a whole layer of a stack, with any norms that lie between its residual branches."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from torch import Tensor, nn

from graphs.channels.coupling import Coupling
from graphs.ir.branches import Branch, without_branches
from graphs.ir.layers import weight_layout
from graphs.ir.program import Program
from mlbase.batches import tensors_in
from mlbase.modules import named_tensors
from pruning.methods.channels.branches import interior_sets, tuple_lengths
from pruning.methods.channels.edits import RemoveBranch
from pruning.methods.channels.verification import Verifier


class _Passage(nn.Module):
    """Hands its first input on. It keeps the layer's plain attributes, which a stack may read."""

    def __init__(self, layer: nn.Module, returns: int | None) -> None:
        super().__init__()
        vars(self).update({name: x for name, x in vars(layer).items() if not name.startswith("_")})
        self._returns = returns

    def forward(self, *args: object, **kwargs: object) -> Tensor | tuple[Tensor | None, ...]:
        states = tensors_in((args, kwargs))[0]
        return states if self._returns is None else (states, *[None] * (self._returns - 1))


@dataclass(frozen=True, eq=False)
class RemoveLayer(RemoveBranch):
    """Its branch's `add` is the layer's last operator, and its `shortcut` the layer's input.

    No saved file describes the result. The caller has to close the gap in the stack.
    """

    kind = "remove-layer"

    def apply(self, model: nn.Module) -> None:
        for name, returns in self.stubs.items():
            model.set_submodule(name, _Passage(model.get_submodule(name), returns))


def find_layer_removals(
    verifier: Verifier, coupling: Coupling, layers: Iterable[str], protected: Collection[str]
) -> dict[str, RemoveLayer]:
    """By name, those of the modules `layers` whose input could stand in for their output."""
    lengths, found = tuple_lengths(verifier.model, verifier.example), {}
    for layer in layers:
        holds_protected = any(f"{name}.".startswith(f"{layer}.") for name in protected)
        if not holds_protected and (branch := _as_branch(verifier.program, layer)):
            tensors = (n for n in named_tensors(verifier.model) if n.startswith(f"{layer}."))
            names = branch.names.union(tensors, [branch.add])
            stubs = {layer: lengths[layer]}
            found[layer] = RemoveLayer(branch, stubs, names, interior_sets(coupling, names))
    return found


def _as_branch(program: Program, layer: str) -> Branch | None:
    def states_shape(name: str) -> tuple[int, ...] | None:
        value = program.examples.get(name)
        if not isinstance(value, Tensor) or name not in program.activations:
            return None
        return tuple(value.shape) if value.is_floating_point() else None

    ops = {op.name: op for op in program.ops if f"{op.layer}.".startswith(f"{layer}.")}
    last = next(filter(states_shape, reversed(ops)), None)
    if last is None or weight_layout(ops[last], program):
        return None
    outside = (name for op in ops.values() for name in op.reads if name not in ops)
    entry = next((name for name in outside if states_shape(name) == states_shape(last)), None)
    if entry is None:
        return None
    # Sizes that were first read here may serve later layers too. Weights may not.
    bypassed = without_branches(program, [Branch(last, last, entry, frozenset())])
    needed = bypassed.with_ops(bypassed.ops).position.keys() & ops.keys()
    if any(weight_layout(ops[name], program) for name in needed):
        return None
    return Branch(last, last, entry, frozenset(ops.keys() - needed))
