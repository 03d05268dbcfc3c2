"""Residual branches, and the program that runs without some of them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch import Tensor

from graphs.ir.layers import weight_layout
from graphs.ir.program import Op, Program, Ref

BYPASS = "bypass"


@dataclass(frozen=True)
class Branch:
    """The addition `add` joins the value `end` to `shortcut`. `names` are the operators and the
    stored tensors that serve only to make `end`."""

    add: str
    end: str
    shortcut: str
    names: frozenset[str]


def is_residual(op: Op, program: Program) -> bool:
    """Whether it is a residual addition: the plain sum of two float activations of one shape."""
    if op.kind != "add" or op.kwargs.get("alpha", 1) != 1 or len(set(op.reads)) != 2:
        return False
    operands = program.example(op.args[:2])
    floats = all(isinstance(x, Tensor) and x.is_floating_point() for x in operands)
    alike = floats and operands[0].shape == operands[1].shape
    return alike and program.activations.issuperset(op.reads)


def following_sum(op: Op, program: Program) -> Op | None:
    """The residual addition that alone reads this result. Its rows may be regrouped on the way,
    as when a layer works on (N T, C), so the sum's value may need the result's shape."""
    add, shape = program.only_user(op.name), program.examples[op.name].shape
    if add and add.kind == "reshape" and len(shape) == 2:
        keeps_rows = program.examples[add.name].shape[-1:] == shape[-1:]
        add = program.only_user(add.name) if keeps_rows else None
    return add if add and is_residual(add, program) else None


def find_branches(program: Program) -> list[Branch]:
    """Of an addition's two sides, the branch is the one with more layers. None holds another."""

    def layers(names: frozenset[str]) -> int:
        ops = filter(None, map(program.producer, names))
        return sum(weight_layout(op, program) is not None for op in ops)

    def sources(names: frozenset[str]) -> set[str]:
        ops = filter(None, map(program.producer, names))
        return {name for op in ops for name in op.reads} & program.activations - names

    found: list[Branch] = []
    for op in program.ops:
        if not is_residual(op, program):
            continue
        sides = {name: _serving_only(name, op, program) for name in op.reads}
        shortcut, end = sorted(sides, key=lambda name: layers(sides[name]))
        # Two paths that never met before, such as two inputs' encoders, are no residual pair.
        forks = sources(sides[end]) & {shortcut, *sources(sides[shortcut])}
        nested = any(branch.add in sides[end] for branch in found)
        if layers(sides[end]) > layers(sides[shortcut]) and forks and not nested:
            found.append(Branch(op.name, end, shortcut, sides[end]))
    return found


def _serving_only(value: str, user: Op, program: Program) -> frozenset[str]:
    """What is left unused if `user` no longer reads `value`."""
    unused: set[str] = set()
    pending = [value] if program.only_user(value) is user else []
    while pending:
        unused.add(name := pending.pop())
        for read in op.reads if (op := program.producer(name)) else ():
            needed = read in program.output_names or read in program.inputs
            if not needed and all(other.name in unused for other in program.users[read]):
                pending.append(read)
    return frozenset(unused)


def without_branches(program: Program, branches: Iterable[Branch]) -> Program:
    """Each addition passes its shortcut on. Every other operator keeps its position."""
    ops = {op.name: op for op in program.ops}
    for branch in branches:
        for name in branch.names & ops.keys():
            ops[name] = Op(f"{name}:removed", "removed", lambda: None, ())
        ops[branch.add] = Op(branch.add, BYPASS, lambda x: x, (Ref(branch.shortcut),))
    return replace(program, ops=tuple(ops.values()))
