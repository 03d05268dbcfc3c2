"""A captured network: a list of pure operators over named values."""

import copy
import copyreg
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.utils._pytree import TreeSpec, tree_structure

from graphs.ir.calls import Call
from graphs.ir.kinds import REARRANGEMENTS, RESHAPES
from graphs.ir.signature import Signature

# torch 2.10 copies a leaf's structure through a class that it has deprecated, and warns.
copyreg.pickle(type(tree_structure(0)), lambda _: (tree_structure, (0,)))
_RANKINGS = ("topk", "sort", "argsort")
_PASSING = RESHAPES | REARRANGEMENTS


@dataclass(frozen=True)
class Ref:
    """An argument that stands for an input, a stored tensor or another operator's result."""

    name: str


@dataclass(frozen=True, eq=False)
class Op:
    """One call. `args` holds every positional argument, defaults included.

    `name` is `layer:kind:n` for the layer's n-th call of that kind. Saved files refer to it, so
    it depends on the user's code and not on how torch numbers its nodes. The real call takes
    only widths that are a `multiple` of some number.
    """

    name: str
    kind: str
    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    layer: str = ""
    source: str = ""
    call: Call | None = None
    multiple: int = 1

    def __getstate__(self) -> dict[str, Any]:
        """torch's operators cannot be pickled, so they go by name."""
        is_operator = isinstance(self.target, torch._ops.OperatorBase)
        name = f"{getattr(self.target, 'namespace', '')}.{self.target.__name__}"
        return vars(self) | {"target": name if is_operator else self.target}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state["target"], str):
            vars(self)["target"] = attrgetter(state["target"])(torch.ops)

    @cached_property
    def reads(self) -> list[str]:
        return names_in((self.args, dict(self.kwargs)))

    def argument(self, name: str, default: Any = None) -> Any:
        """An argument by its name in the operator's schema, or `default` if it has none such."""
        schema = getattr(self.target, "_schema", None)
        for index, item in enumerate(schema.arguments if schema else ()):
            if item.name == name:
                return (
                    self.kwargs.get(name, item.default_value)
                    if item.kwarg_only
                    else self.args[index]
                )
        return default

    def per_axis(self, name: str, rank: int) -> tuple[int, ...]:
        """An argument such as `stride`, which may give one value for all spatial axes."""
        values = tuple(self.argument(name))
        return values * (rank // len(values))

    def reduced_axes(self, rank: int) -> tuple[int, ...]:
        named = self.argument("dim")
        axes = [named] if isinstance(named, int) else named or range(rank)
        return tuple(sorted({axis % rank for axis in axes}))

    def with_argument(self, index: int, value: Any) -> "Op":
        return replace(self, args=(*self.args[:index], value, *self.args[index + 1 :]))

    def __str__(self) -> str:
        spelled = self.call.function if self.call and self.kind == "reshape" else self.kind
        return f"{spelled.strip('_')} in {self.source or self.layer or 'forward'}"


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor among a part's arguments. A `folded` one arrives as (N, rows, ...)."""

    folded: bool


@dataclass(frozen=True, eq=False)
class Part:
    """One call of a submodule that is captured apart from the network around it."""

    module: str
    leaves: tuple[Any, ...]
    structure: TreeSpec


@dataclass(frozen=True, eq=False)
class Program:
    """`ops` in running order, the stored `tensors`, and `examples` of every value.

    An example is a meta tensor (or a list of them, or a number) for the signature's batch.
    `attributes` are the module's integers, `measured` names the values whose shapes forward may
    have read, and `equalities` are the sizes that it compared. `padding` is from the task.
    With `fixed_batch`, it runs only at the signature's batch size.
    With `parts`, the program is that of `Parts`, for the reason `why_parts`.

    The `varying` values have a size that depends on the data, for which their examples hold a
    stand-in. `loads` gives the real work of such an operator, over that of its example. The trace
    `has_assumed` something of the data if it took one side of a decision for both.
    """

    ops: tuple[Op, ...]
    tensors: Mapping[str, Tensor]
    inputs: tuple[str, ...]
    outputs: tuple[Any, ...]
    output_structure: TreeSpec
    examples: Mapping[str, Any]
    signature: Signature
    attributes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    measured: Mapping[Hashable, str] = field(default_factory=dict)
    equalities: tuple[tuple[int, int], ...] = ()
    padding: tuple[int, int] | None = None
    fixed_batch: bool = False
    parts: tuple[Part, ...] = ()
    why_parts: str = ""
    varying: frozenset[str] = frozenset()
    loads: Mapping[str, float] = field(default_factory=dict)
    has_assumed: bool = False

    @cached_property
    def position(self) -> dict[str, int]:
        return {op.name: index for index, op in enumerate(self.ops)}

    @cached_property
    def users(self) -> dict[str, list[Op]]:
        users = defaultdict(list)
        for op in self.ops:
            for name in op.reads:
                users[name].append(op)
        return users

    @cached_property
    def output_names(self) -> set[str]:
        return set(names_in(self.outputs))

    @cached_property
    def activations(self) -> set[str]:
        """The values that depend on the input."""
        names = set(self.inputs)
        for op in self.ops:
            if names.intersection(op.reads):
                names.add(op.name)
        return names

    @cached_property
    def routed(self) -> set[str]:
        """The varying values whose rows the weights choose. A changed network has other rows."""
        learned, routed = set(self.tensors), set[str]()
        for op in self.ops if self.varying else ():
            if learned.intersection(op.reads):
                learned.add(op.name)
            chooses = op.name in learned and self.varying.isdisjoint(op.reads)
            if op.name in self.varying and (chooses or routed.intersection(op.reads)):
                routed.add(op.name)
        return routed

    @cached_property
    def unmatched(self) -> set[str]:
        """The values whose rows are `routed`, or were gathered in the order of some ranking. Row
        for row, a changed network's have no match here."""
        orders, gathered = set[str](), set[str]()
        for op in self.ops:
            if op.kind in _RANKINGS or (op.kind in _PASSING and orders.intersection(op.reads)):
                orders.add(op.name)
            gathers = op.kind == "gather" and op.args[2].name in orders
            if (gathers and op.args[0].name in self.activations) or gathered.intersection(op.reads):
                gathered.add(op.name)
        return self.routed | gathered

    @cached_property
    def last_reads(self) -> dict[str, list[str]]:
        """For each operator, the values that nothing needs after it."""
        finished = defaultdict(list)
        for name, users in self.users.items():
            if users and name not in self.output_names:
                finished[users[-1].name].append(name)
        return finished

    def following(self, values: Iterable[str | None]) -> set[str]:
        """These values, and all that depend on what they hold. A size does so only if the data
        decides it, as it does the number of an expert's tokens."""
        names = set(filter(None, values))
        for op in self.ops:
            if (op.kind != "sym_size" or op.name in self.varying) and names.intersection(op.reads):
                names.add(op.name)
        return names

    def op(self, name: str) -> Op:
        return self.ops[self.position[name]]

    def producer(self, name: str) -> Op | None:
        """None for an input or a stored tensor."""
        return self.op(name) if name in self.position else None

    def only_user(self, name: str) -> Op | None:
        users = self.users[name]
        return users[0] if len(users) == 1 and name not in self.output_names else None

    def owns(self, op: Op, argument: Any) -> bool:
        """Whether the argument is a stored tensor that can change without affecting another op."""
        stored = isinstance(argument, Ref) and argument.name in self.tensors
        return stored and self.only_user(argument.name) is op

    def example(self, argument: Any) -> Any:
        """The argument, with each reference replaced by its example."""
        return substitute(argument, lambda ref: self.examples[ref.name])

    def with_tensors(self, changed: Mapping[str, Tensor]) -> "Program":
        # A plain copy keeps the indexes, which depend on the operators alone.
        program = copy.copy(self)
        vars(program)["tensors"] = {**self.tensors, **changed}
        return program

    def with_ops(self, ops: Iterable[Op]) -> "Program":
        """A program of those of `ops`, and of the tensors, that the outputs need."""
        needed, kept = set(self.output_names), []
        for op in reversed(list(ops)):
            if op.name in needed:
                needed.update(op.reads)
                kept.append(op)
        tensors = {name: tensor for name, tensor in self.tensors.items() if name in needed}
        return replace(self, ops=tuple(reversed(kept)), tensors=tensors)


def substitute(argument: Any, change: Callable[[Ref], Any]) -> Any:
    return map_aggregate(argument, lambda item: change(item) if isinstance(item, Ref) else item)


def names_in(argument: Any) -> list[str]:
    names: list[str] = []
    substitute(argument, lambda ref: names.append(ref.name))
    return names
