"""Keeping a size free in a trace, although forward reads it with `len`.

Python's `len` returns a plain `int`, which would fix the batch size. So a forward that calls it is
first run at other sizes, which shows the arguments that follow a length, and how. In the trace,
`len` then gives the example's number, and those arguments get the symbol back.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import isclose
from typing import Any

from torch import SymFloat, SymInt, Tensor, nn
from torch.fx.node import map_aggregate

from graphs.ir.calls import KeyedCalls, Place
from graphs.ir.signature import Signature
from graphs.ir.tracing.agreement import output_if_it_runs
from graphs.ir.tracing.resizing import axis_groups, with_size
from mlbase.batches import Batch

# Two points fit any line, so a third has to confirm it.
_POINTS = 3


class _Numbers(KeyedCalls):
    """Records each call's numeric arguments, and what each `len` gave."""

    def __init__(self, batch: Batch, forced: Mapping[Place, bool]) -> None:
        super().__init__(forced)
        self.shapes = [tensor.shape for tensor in batch.inputs]
        self.arguments: dict[Hashable, list[Any]] = {}
        self.lengths: dict[Hashable, int] = {}

    def handle(self, key: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        _map_numbers((args, kwargs), self.arguments.setdefault(key, []).append)
        result = func(*args, **kwargs)
        if func is Tensor.__len__:
            self.lengths[key] = result
        return result

    @property
    def path(self) -> list[tuple[Hashable, int]]:
        return [(key, len(numbers)) for key, numbers in self.arguments.items()]


def runs_at_other_sizes(
    network: nn.Module, signature: Signature, example: Batch, forced: Mapping[Place, bool]
) -> list[_Numbers]:
    """The example's run, then those that make the same calls. The trace is right to fix a size
    that forward refuses to change."""
    runs: list[_Numbers] = []
    for batch in (example, *_other_sizes(example, signature)):
        ran = output_if_it_runs(network, batch, run := _Numbers(batch, forced)) is not None
        if not runs or (ran and run.path == runs[0].path):
            runs.append(run)
    return runs


def _other_sizes(example: Batch, signature: Signature) -> Iterator[Batch]:
    yield from (example.resized(len(example) + more) for more in (1, 3))
    # A graph that lost nodes would keep edges to them, and a table of positions may have no more.
    sign = 1 if example.layout.is_whole else -1
    for axes, size in axis_groups(example, signature.other_free_axes):
        others = [with_size(example, axes, max(1, size + sign * by)) for by in (1, 2)]
        # Only with both sizes changed does their product differ from a sum.
        yield from (*others, others[0].resized(len(example) + 1))


@dataclass(frozen=True)
class _Length:
    symbol: SymInt
    in_runs: list[int]


class FreeLengths:
    """Makes the calls of one trace, whose `inputs` have symbolic sizes."""

    def __init__(self, runs: Sequence[_Numbers], inputs: Sequence[Any]) -> None:
        self.runs, self.lengths = runs, list[_Length]()
        self.sizes = [
            {
                symbol.node.expr: size
                for tensor, shape in zip(inputs, run.shapes, strict=True)
                for symbol, size in zip(tensor.shape, shape, strict=True)
                if isinstance(symbol, SymInt)
            }
            for run in runs
        ]

    def call(self, key: Hashable, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is Tensor.__len__ and isinstance(symbol := args[0].shape[0], SymInt):
            in_runs = [run.lengths[key] for run in self.runs if key in run.lengths]
            if len(set(in_runs)) >= _POINTS:
                self.lengths.append(_Length(symbol, in_runs))
                return in_runs[0]
        if self.lengths and key in self.runs[0].arguments:
            wanted = zip(*(run.arguments[key] for run in self.runs), strict=True)
            args, kwargs = _map_numbers((args, kwargs), lambda n: self._freed(n, next(wanted, ())))
        return func(*args, **kwargs)

    def _freed(self, number: Any, wanted: Sequence[float]) -> Any:
        """An expression of `number` and a length that has the `wanted` value in every run."""
        given = [self._value(number, sizes) for sizes in self.sizes]
        if not wanted or None in given or all(map(isclose, given, wanted)):
            return number
        for length in reversed(self.lengths):
            for formula in _formulas(length.in_runs, given, wanted):
                if all(map(isclose, map(formula, given, length.in_runs), wanted)):
                    return formula(number, length.symbol)
        # It follows a length in some other way, so the trace holds at this size alone.
        for length in self.lengths:
            int(length.symbol)
        return number

    @staticmethod
    def _value(number: Any, sizes: dict[Any, int]) -> Any:
        """None if it depends on the data."""
        if not isinstance(number, SymInt | SymFloat):
            return number
        value = number.node.expr.subs(sizes)
        return float(value) if value.is_number else None


def _formulas(
    lengths: Sequence[int], given: Sequence[float], wanted: Sequence[float]
) -> list[Callable[[Any, Any], Any]]:
    """From a number that was computed with the first length, and another length, to the number."""
    first = lengths[0]
    other = next(index for index, length in enumerate(lengths) if length != first)
    slope = round((wanted[other] - given[other]) / (lengths[other] - first))
    formulas = [lambda x, n: x + slope * (n - first)]
    if first and isinstance(wanted[0], int):
        formulas.append(lambda x, n: x * n // first)
    elif all(lengths):
        formulas += [lambda x, n, p=p: x * (n / first) ** p for p in (1, -1, 0.5, -0.5)]
    return formulas


def _map_numbers(arguments: Any, change: Callable[[Any], Any]) -> Any:
    def visit(item: Any) -> Any:
        is_number = isinstance(item, int | float | SymInt | SymFloat) and not isinstance(item, bool)
        return change(item) if is_number else item

    return map_aggregate(arguments, visit)
