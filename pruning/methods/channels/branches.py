"""Which residual branches can leave a user's module."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from graphs.channels.coupling import PINNED, Coupling
from graphs.ir.branches import find_branches
from mlbase.batches import Batch
from mlbase.modules import clone, feed_copy, lineage, named_tensors
from pruning.core.edits import applied, simulated
from pruning.methods.channels.edits import RemoveBranch
from pruning.methods.channels.verification import Verifier
from pruning.stubs import Absent, Stubs


def find_removals(
    verifier: Verifier, coupling: Coupling, protected: Collection[str]
) -> list[RemoveBranch]:
    """The branches whose stubs work in the user's real code. None has a `protected` layer."""
    model, program = verifier.model, verifier.program
    branches = [] if program.parts else find_branches(program)
    if not branches:
        return []
    outputs = tuple_lengths(model, verifier.example)
    inside = defaultdict(set)
    for op in program.ops:
        for name in lineage(op.layer):
            inside[name].add(op.name)

    candidates = []
    for branch in branches:
        owners = (name for name in outputs if inside[name] and inside[name] <= branch.names)
        stubs = _outermost({name: outputs[name] for name in owners})
        gone = {name for name in named_tensors(model) if stubs.keys() & lineage(name)}
        ops = [op for op in program.ops if op.name in branch.names]
        names = frozenset({op.name for op in ops} | gone)
        if stubs and not any(op.layer in protected for op in ops):
            candidates.append(RemoveBranch(branch, stubs, names, interior_sets(coupling, names)))
    return _verified(verifier, candidates)


def tuple_lengths(model: nn.Module, example: Batch) -> Stubs:
    """What a stub for each submodule would have to return."""
    return {
        name: len(output) if isinstance(output, tuple | list) else None
        for name, output in _calls(model, example)
    }


def _verified(verifier: Verifier, removals: list[RemoveBranch]) -> list[RemoveBranch]:
    """By bisection. Layers such as dropout leave no operator, and show only in a trial run."""
    if not removals:
        return []
    model = applied(verifier.model, removals)
    if verifier.mismatch(model, simulated(verifier.program, removals)) is None:
        completed = _with_idle_layers(model, verifier.example, removals)
        if not verifier.breaks_training(applied(model, completed)):
            return completed
    halves = removals[: len(removals) // 2], removals[len(removals) // 2 :]
    return [x for half in halves for x in _verified(verifier, half)] if halves[0] else []


@torch.no_grad()
def _with_idle_layers(
    stubbed: nn.Module, example: Batch, removals: list[RemoveBranch]
) -> list[RemoveBranch]:
    """A module that only passes an `Absent` on joins the branch whose stub was called last."""
    owners = {name: removal for removal in removals for name in removal.stubs}
    idle: dict[str, RemoveBranch] = {}
    busy, latest = set(), removals[0]
    for name, output in _calls(stubbed, example):
        latest = owners.get(name, latest)
        stateless = not named_tensors(stubbed.get_submodule(name))
        if not (
            isinstance(output, Absent) and stateless and idle.setdefault(name, latest) is latest
        ):
            busy.add(name)
    return [
        replace(
            x,
            stubs=_outermost(
                {**x.stubs, **{n: None for n in idle if idle[n] is x and n not in busy}}
            ),
        )
        for x in removals
    ]


@torch.no_grad()
def _calls(model: nn.Module, example: Batch) -> list[tuple[str, object]]:
    """Each submodule that returns, with its output. Tensors are left out, to spare memory."""
    model, calls = clone(model, share_tensors=True), []
    names = {part: name for name, part in model.named_modules() if name}

    def record(part: nn.Module, _: object, output: object) -> None:
        calls.append((names[part], tree_map_only(Tensor, lambda _: None, output)))

    for part in names:
        part.register_forward_hook(record)
    feed_copy(model, example)
    return calls


def _outermost(stubs: Stubs) -> Stubs:
    return {n: length for n, length in stubs.items() if not stubs.keys() & lineage(n)[:-1]}


def interior_sets(coupling: Coupling, names: Collection[str]) -> Tensor:
    """The mask (S,) of the sets that lie on these values and tensors alone."""
    elsewhere = torch.cat(
        [torch.tensor([PINNED])]
        + [
            sets
            for name, axes in coupling.axes.items()
            if name not in names
            for sets in axes.values()
        ]
    )
    return ~torch.isin(torch.arange(coupling.count), elsewhere)
