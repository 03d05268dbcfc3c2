"""Matrix products of every spelling, in einsum's terms."""

from collections import Counter
from dataclasses import dataclass

from graphs.ir.program import Op, Program, Ref

PRODUCTS = {
    *("matmul", "linalg_matmul", "mm", "bmm", "mv", "dot", "vdot", "addmm", "baddbmm"),
    *("einsum", "tensordot", "inner"),
}


@dataclass(frozen=True)
class Contraction:
    """Each operand with a label per axis, the result's labels, and a tensor added to it."""

    operands: list[tuple[Ref, list[str]]]
    result: list[str]
    addend: Ref | None = None


def contraction_of(op: Op, program: Program) -> Contraction | None:
    if op.kind == "einsum":
        return _einsum(op.args[0], op.args[1], program)
    if op.kind in ("tensordot", "inner"):
        return _tensordot(op, program)
    if op.kind == "linear":
        left, right, addend = op.args
    elif op.kind in ("addmm", "baddbmm"):
        addend, left, right = op.args[:3]
    elif op.kind in PRODUCTS:
        (left, right), addend = op.args[:2], None
    else:
        return None
    rows = "i" if program.example(left).ndim > 1 else ""
    columns = "j" if program.example(right).ndim > 1 else ""
    second = f"{columns}k" if op.kind == "linear" else f"k{columns}"
    product = _einsum(f"...{rows}k,...{second}->...{rows}{columns}", [left, right], program)
    return Contraction(product.operands, product.result, addend)


def _tensordot(op: Op, program: Program) -> Contraction:
    ranks = [x.ndim for x in program.example(op.args[:2])]
    left, right = ([f"{side}{axis}" for axis in range(ranks[side])] for side in (0, 1))
    axes = op.args[2:4] if op.kind == "tensordot" else [[-1] * (min(ranks) > 0)] * 2
    for own, other in zip(*axes, strict=True):
        right[other] = left[own]
    result = [label for label in (*left, *right) if (label in left) != (label in right)]
    return Contraction([(op.args[0], left), (op.args[1], right)], result)


def _einsum(equation: str, operands: list[Ref], program: Program) -> Contraction:
    inputs, arrow, output = equation.replace(" ", "").replace("...", "*").partition("->")
    terms = inputs.split(",")
    if not arrow:
        counts = Counter(letter for letter in inputs if letter.isalpha())
        output = "*" + "".join(sorted(letter for letter, count in counts.items() if count == 1))
    spans = [
        program.example(operand).ndim - len(term) + 1 if "*" in term else 0
        for operand, term in zip(operands, terms, strict=True)
    ]

    def labels(term: str, span: int) -> list[str]:
        # The axes behind an ellipsis broadcast, so they are numbered from the right.
        broadcast = [str(axis) for axis in range(-span, 0)]
        return [label for letter in term for label in (broadcast if letter == "*" else [letter])]

    labelled = list(zip(operands, map(labels, terms, spans), strict=True))
    return Contraction(labelled, labels(output, max(spans)))
