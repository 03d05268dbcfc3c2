"""Tracing a forward whose Python code looks at the data.

Much of such code only saves work, as when it skips an expert that no row chose. If trial runs take
both sides of a decision, and one side alone gives the same outputs, the trace takes that side.
Other code turns a tensor into a size, as pooling over graphs does. That size stays a symbol.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import SymInt, Tensor, nn
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.fx.node import map_aggregate

from graphs.ir.calls import KeyedCalls, Place
from graphs.ir.tracing.agreement import are_alike, output_if_it_runs
from mlbase.batches import Batch, tensors_in
from mlbase.errors import short_source

_SPARE_CALLS = 1000
_FAR = 1000
# `int` and `len` must give a plain integer. They give one of these, which no forward would write,
# and an argument near a multiple of it gets the symbol back.
_FIRST_MARK, _MARK_SPACING, _NEAR, _MOST_FACTOR = 10_000_019, 20_011, 1000, 100_000


class DataDependence(RuntimeError):
    """Forward uses its data in a way that no trace holds."""


@dataclass(frozen=True)
class Decisions:
    """The `forced` truth of a tensor at each place, and the places whose selections are traced as
    `filled`. No place is reached more than `most_calls` times. Forward `takes_len` if it
    calls `len` on any tensor."""

    forced: Mapping[Place, bool] = field(default_factory=dict)
    filled: frozenset[Place] = frozenset()
    most_calls: int = _SPARE_CALLS
    takes_len: bool = False


def probes(example: Batch) -> Iterator[Batch]:
    """Inputs of the example's shapes, on which decisions tend to fall differently."""
    yield example
    yield example.map(lambda x: x.amax().expand_as(x).clone() if x.numel() else x)
    yield example.take(torch.zeros(len(example), dtype=torch.long))


def far_probes(example: Batch) -> list[Batch]:
    """Values beyond the data's, where a side that changed nothing so far may start to matter."""
    if not any(tensor.is_floating_point() for tensor in example.inputs):
        return []

    def scaled(batch: Batch, factor: float) -> Batch:
        return batch.map(lambda x: x * factor if x.is_floating_point() else x)

    return [scaled(batch, factor) for batch in probes(example) for factor in (-_FAR, _FAR)]


def check_far_out(network: nn.Module, example: Batch, decisions: Decisions) -> None:
    """Raises if the forced sides give other outputs than forward, on the `far_probes`."""
    for batch in far_probes(example) if decisions.forced else ():
        forced, own = (output_if_it_runs(network, batch, x) for x in (_Outcomes(decisions), None))
        if own is not None and not are_alike(forced, own):
            places = ", ".join(short_source(*place[:2]) for place in decisions.forced)
            raise DataDependence(f"its forward takes a path that depends on the data (at {places})")


class _Outcomes(KeyedCalls):
    """Records at each place whether a tensor was true, or a selection had rows."""

    def __init__(self, decisions: Decisions | None = None) -> None:
        super().__init__(decisions.forced if decisions else {})
        self.most_calls = decisions.most_calls if decisions else torch.inf
        self.outcomes: dict[Place, set[bool]] = defaultdict(set)

    def decide(self, key: Any) -> bool:
        if key[3] > self.most_calls:
            raise DataDependence("forward loops for as long as its data says")
        return super().decide(key)

    def handle(self, key: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if key[2] == "__bool__":
            self.outcomes[key[:3]].add(result)
        elif _selects(key[2], args, kwargs):
            self.outcomes[key[:3]].add(tensors_in(result)[0].numel() > 0)
        return result


def _selects(function: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if function == "__getitem__":
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    picks_rows = function == "where" and len(args) + len(kwargs) == 1
    return picks_rows or function in ("nonzero", "argwhere", "masked_select")


def find_decisions(network: nn.Module, example: Batch) -> Decisions:
    seen: dict[Place, set[bool]] = defaultdict(set)
    runs, calls, takes_len = [], 0, False
    for batch in probes(example):
        if (output := output_if_it_runs(network, batch, run := _Outcomes())) is not None:
            runs.append((batch, output))
            calls, takes_len = max(calls, run.count), takes_len or run.made("__len__")
            for place, outcomes in run.outcomes.items():
                seen[place] |= outcomes
        if not seen:
            break
    most_calls, forced = calls + _SPARE_CALLS, dict[Place, bool]()
    two_sided = [place for place, outcomes in seen.items() if len(outcomes) == 2]
    for place in (place for place in two_sided if place[2] == "__bool__"):
        for side in (True, False):
            trial = Decisions(forced | {place: side}, most_calls=most_calls)
            if all(are_alike(output_if_it_runs(network, x, _Outcomes(trial)), y) for x, y in runs):
                forced[place] = side
                break
    filled = frozenset(place for place in two_sided if place[2] != "__bool__")
    return Decisions(forced, filled, most_calls, takes_len)


class DataSizes:
    """Makes the calls of one trace that meet a number from the data."""

    def __init__(self, decisions: Decisions) -> None:
        self.decisions = decisions
        self.has_assumed = False
        self._symbols: dict[int, SymInt] = {}
        self._from_int: set[Any] = set()
        self._unused: set[int] = set()

    def stand_in(self, function: str, args: Any) -> int | None:
        """What `int` or `len` gives, if the true number is known only when the network runs."""
        if function in ("__int__", "__index__") and not args[0].is_floating_point():
            number = args[0].item()
        elif function == "__len__" and args[0].ndim and statically_known_true(args[0].size(0) > 0):
            number = args[0].size(0)
        else:
            return None
        if not (isinstance(number, SymInt) and free_unbacked_symbols(number)):
            return None
        mark = _FIRST_MARK + _MARK_SPACING * len(self._symbols)
        self._symbols[mark], self.has_assumed = number, True
        if function != "__len__":
            self._unused.add(mark)
            self._from_int.update(free_unbacked_symbols(number))
        return mark

    def restored(self, key: Any, arguments: Any) -> Any:
        """With a symbol for each number that came from a stand-in."""
        if not self._symbols:
            return arguments
        if key[3] > self.decisions.most_calls:
            raise DataDependence("forward loops for as long as its data says")

        def restore(number: Any) -> Any:
            if type(number) is not int or not abs(number) > _FIRST_MARK / 2:
                return number
            for mark, symbol in self._symbols.items():
                factor = round(number / mark)
                if abs(factor) < _MOST_FACTOR and abs(number - factor * mark) < _NEAR:
                    self._unused.discard(mark)
                    return factor * symbol + (number - factor * mark)
            if abs(number) < _MOST_FACTOR * _FIRST_MARK:
                raise DataDependence("forward computes with a number from its data")
            return number

        marked: list[Any] = []
        map_aggregate(arguments, lambda item: marked.append(restore(item) is not item))
        return map_aggregate(arguments, restore) if any(marked) else arguments

    def note(self, key: Any, result: Any) -> None:
        if key[:3] in self.decisions.filled:
            self.has_assumed = True
            for size in filter(free_unbacked_symbols, tensors_in(result)[0].shape):
                torch._check(size > 0)

    def check(self, outputs: list[Tensor]) -> None:
        """Nothing can be compared with outputs whose rows the weights choose, as a detector's."""
        if self._unused:
            raise DataDependence("forward decides by a number from its data")
        if self.has_assumed and set(free_unbacked_symbols(outputs)) - self._from_int:
            raise DataDependence("the size of an output depends on the data")
