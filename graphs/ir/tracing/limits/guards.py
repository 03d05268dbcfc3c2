"""What a trace assumed of its inputs' sizes, as when it took one side of `if length > 128`."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from traceback import walk_stack
from typing import Any

from torch import SymInt, Tensor
from torch.utils._sympy.functions import IntTrueDiv

from graphs.ir.runner import Execution
from graphs.ir.signature import Condition
from graphs.ir.tracing.lengths import FreeLengths

Axis = tuple[int, int]

# These take the number or the sizes of their results from the example. What other operators assume
# is about memory layouts and kernels.
_SLICING = {"__getitem__", "__setitem__", "slice", "narrow", "split", "chunk", "tensor_split"}
_OPERATORS = {
    **{"Add": "+", "Mul": "*", "Max": "max", "Min": "min", "And": "and", "Or": "or"},
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "//"),
    **dict.fromkeys(("Mod", "PythonMod"), "%"),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), "/"),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), "**"),
}


@dataclass(frozen=True)
class Guard:
    """It `is_branch` if forward's own code asked, and not one of torch's operators, nor a cache
    whether it is still of use."""

    condition: Condition
    is_branch: bool


class Guards:
    """Follows one trace, whose `inputs` have symbolic sizes. The module's caches were made for
    the `stale` sizes."""

    def __init__(self, inputs: tuple[Any, ...], stale: set[int]) -> None:
        self._stale = stale
        self._sizes: dict[Axis, Any] = {
            (index, axis): size.node
            for index, tensor in enumerate(inputs)
            for axis, size in enumerate(tensor.shape)
            if isinstance(size, SymInt)
        }
        self._axes = {node.expr: axis for axis, node in self._sizes.items()}
        self._askers: dict[Any, str] = {}
        self._shapes: set[tuple[Any, ...]] = set()
        self._function = ""
        self.found: list[Guard] = []
        self.read_by_len: set[Axis] = set()

    def call(self, function: str, make: Callable[[], Any]) -> Any:
        """Guards that arise outside such a call are forward's own."""
        self._function = function.partition(".")[0] or "torch"
        try:
            result = make()
        finally:
            self._function = ""
        if isinstance(result, Tensor):
            self._shapes.add(tuple(getattr(getattr(n, "node", 0), "expr", n) for n in result.shape))
        return result

    @contextmanager
    def listening(self, lengths: FreeLengths) -> Iterator[None]:
        """Around the trace. Every guard passes through one method of its shape environment, whose
        lists leave out those that only narrow a range."""
        if not self._sizes:
            yield
            return
        environment = next(iter(self._sizes.values())).shape_env
        refine = environment._maybe_guard_rel

        def hear(expression: Any) -> None:
            # A program has no branches, though its operators may be written in Python.
            frames = walk_stack(sys._getframe())
            in_program = any(frame.f_code is Execution.advance.__code__ for frame, _ in frames)
            self._askers.setdefault(expression, self._function or "program" * in_program)
            refine(expression)

        environment._maybe_guard_rel = hear
        try:
            yield
        finally:
            del environment._maybe_guard_rel
        # torch cannot write some of forward's tests as assertions, and the exporter drops them all.
        asserts = environment.deferred_runtime_asserts.get(None, [])
        asserts[:] = [x for x in asserts if not x.expr.atoms(IntTrueDiv)]
        self._sum_up([length.symbol for length in lengths.lengths])

    def _sum_up(self, lengths: list[SymInt]) -> None:
        fixed = {x: n for x, axis in self._axes.items() if (n := self._sizes[axis].expr).is_number}
        for expression, asker in self._askers.items():
            expression = expression.subs(fixed)
            symbols = expression.free_symbols
            if symbols and symbols <= self._axes.keys() and (not asker or asker in _SLICING):
                condition = Condition(self._term(expression))
                is_branch = not asker and self._stale.isdisjoint(condition.numbers)
                self.found.append(Guard(condition, is_branch))
        symbols = set().union(*(length.node.expr.free_symbols for length in lengths))
        self.read_by_len = {axis for symbol, axis in self._axes.items() if symbol in symbols}

    @property
    def free_axes(self) -> list[Axis]:
        return [axis for axis, node in self._sizes.items() if not node.expr.is_number]

    def tied_to(self, axes: set[Axis]) -> set[Axis]:
        """With those whose size the trace found to follow theirs, as offsets follow their bags."""
        symbols = set().union(*(self._sizes[axis].expr.free_symbols for axis in axes))
        return axes | {axis for axis, x in self._sizes.items() if x.expr.free_symbols & symbols}

    def largest_value(self, shapes: list[list[int]]) -> int:
        """The most elements in one tensor, for inputs of these shapes."""
        sizes = {symbol: shapes[index][axis] for symbol, (index, axis) in self._axes.items()}

        def value(size: Any) -> int:
            """A size that depends on the data counts as 1."""
            if isinstance(size, int):
                return size
            return int(size.subs(sizes)) if size.free_symbols <= sizes.keys() else 1

        known = {size: value(size) for size in set().union(*self._shapes)}
        return max((math.prod(map(known.__getitem__, shape)) for shape in self._shapes), default=0)

    def _term(self, expression: Any) -> Any:
        if expression.is_Symbol:
            return "size", *self._axes[expression]
        if expression.is_Number:
            return int(expression) if expression.is_Integer else float(expression)
        kind, terms = type(expression).__name__, [self._term(x) for x in expression.args]
        if name := getattr(expression, "rel_op", None) or _OPERATORS.get(kind):
            return name, *terms
        match kind:
            case "ToFloat":
                return terms[0]
            case "Not":
                return "==", terms[0], 0
            case "FloorToInt" | "TruncToInt" | "floor":
                return "//", terms[0], 1
            case "CeilToInt" | "ceiling":
                return "*", -1, ("//", terms[0], -1)
            case "OpaqueUnaryFn_sqrt":
                return "**", terms[0], 0.5
        raise ValueError(f"its forward decides by a size in a way that we cannot follow: {kind}")
