"""Keeping the sizes in the user's code true under every cut.

A claim says that a number in forward equals a width. A literal pins that width, a size read from
another tensor ties the two counts together, and an attribute is bound to follow the width.
"""

import operator
from typing import Any

from graphs.channels.tracker import Claim, Tracker
from graphs.channels.widths import Partition, Width
from graphs.ir.sizes import Attribute, Dimension, Formula, leaves, origin_of, plain


class ClaimSolver:
    """After `solve`, `bound` holds the width that each attribute in a claim must be set to."""

    def __init__(self, tracker: Tracker, partition: Partition) -> None:
        self.tracker, self.partition = tracker, partition
        self.bound: dict[Attribute, Width] = {}
        self._place = ""

    def solve(self) -> None:
        # Plain attributes come first, since formulas are made of them.
        claims = self.tracker.claims
        for claim in sorted(claims, key=lambda c: isinstance(origin_of(c.number), Formula)):
            self._enforce(claim)
        self._place = "a comparison in forward"
        for left, right in self.tracker.program.equalities:
            if all(map(self._is_located, (left, right))):
                known, other = (right, left) if self._unbound(left) else (left, right)
                self._require(other, self.width(known))

    def width(self, number: Any) -> Width:
        """The number as a function of the sets. An attribute that is still unbound stays fixed."""
        origin, value = origin_of(number), plain(number)
        if isinstance(origin, Attribute):
            return self.bound.setdefault(origin, Width(value))
        if isinstance(origin, Dimension):
            return Width.of(self.tracker.ids_of(origin), value)
        if origin is None:
            return Width(value)
        left, right = self.width(origin.left), self.width(origin.right)
        if origin.operation in (operator.add, operator.sub):
            return origin.operation(left, right)
        if origin.operation is operator.mul:
            varying, factor = (left, right) if self.partition.varies(left) else (right, left)
            self._equate(factor, Width(factor.value))
            return varying * factor.value
        if origin.operation is not operator.pow and abs(value * right.value - left.value) < 1e-9:
            if not self.partition.varies(right):
                return left * (1 / right.value)
            self._equate(left, right * value)
        else:
            for operand in (left, right):
                self._equate(operand, Width(operand.value))
        return Width(value)

    def power_law(self, number: Any) -> tuple[Width, float]:
        """(w, p) such that the number is proportional to w^p."""
        origin = origin_of(number)
        if isinstance(origin, Formula):
            if origin.operation is operator.pow and origin_of(origin.right) is None:
                width, power = self.power_law(origin.left)
                return width, power * origin.right
            if origin.operation in (operator.mul, operator.truediv):
                width, power = self.power_law(origin.right)
                if not self.partition.varies(width):
                    return self.power_law(origin.left)
                if not self.partition.varies(self.power_law(origin.left)[0]):
                    return width, power if origin.operation is operator.mul else -power
        return self.width(number), 1.0

    def _enforce(self, claim: Claim) -> None:
        self._place = str(claim.op)
        if isinstance(claim.number, Width):
            self._equate(claim.number, claim.width)
        elif origin_of(claim.number) is None:
            reason = f"they reach {claim.op}, whose size is a literal"
            self.partition.pin(self.partition.simplify(claim.width).sets, reason)
        elif self._is_located(claim.number):
            self._require(claim.number, claim.width)

    def _require(self, number: Any, width: Width) -> None:
        """Make the number equal the width, through an unbound attribute if it has one."""
        origin = origin_of(number)
        if isinstance(origin, Attribute) and origin not in self.bound:
            self.bound[origin] = width
        elif isinstance(origin, Formula) and (inverse := self._invert(origin, width)):
            self._require(*inverse)
        else:
            self._equate(self.width(number), width)

    def _invert(self, formula: Formula, result: Width) -> tuple[Any, Width] | None:
        """The operand that has an unbound attribute, and the width that it must equal."""
        left, right, operation = formula.left, formula.right, formula.operation
        if operation in (operator.add, operator.mul) and not self._unbound(left):
            left, right = right, left
        if not self._unbound(left):
            subtracts = operation is operator.sub and self._unbound(right)
            return (right, self.width(left) - result) if subtracts else None
        known = self.width(right)
        if operation in (operator.add, operator.sub):
            return left, result - known if operation is operator.add else result + known
        if operation is operator.mul:
            scales = known.value and not self.partition.varies(known)
            return (left, result * (1 / known.value)) if scales else None
        if operation is operator.pow or result.value * known.value != plain(left):
            return None
        if not self.partition.varies(known):
            return left, result * known.value
        return None if self.partition.varies(result) else (left, known * result.value)

    def _equate(self, left: Width, right: Width) -> None:
        reason = f"{self._place} needs their number to match one that cannot change"
        self.partition.equate(left, right, reason)

    def _unbound(self, number: Any) -> bool:
        origins = map(origin_of, leaves(number))
        return any(isinstance(o, Attribute) and o not in self.bound for o in origins)

    def _is_located(self, number: Any) -> bool:
        """False if it was read from a tensor that the program lacks. Trial cuts check those."""
        measured = self.tracker.program.measured
        tensors = (o.tensor for o in map(origin_of, leaves(number)) if isinstance(o, Dimension))
        return all(tensor is None or tensor in measured for tensor in tensors)
