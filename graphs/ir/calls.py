"""The torch calls that a forward makes, with the origins of the numbers passed to them.

One eager run, with traced attributes and shapes, records each call. Export then tags its nodes
with the same keys. Keeping the two apart lets export treat the batch size as a symbol.
"""

import math
import operator
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from graphs.ir.sizes import SIZE_LOG, Attribute, Dimension, Formula, SizeLog, plain, traced
from mlbase.batches import tensors_in
from mlbase.modules import clone, integer_attributes, named_tensors

_SHAPE_READERS = (Tensor.shape.__get__, Tensor.size)  # type: ignore[attr-defined]
_SCALING = {"mul", "mul_", "div", "div_", "true_divide", "__rmul__", "__truediv__"}

Place = tuple[str, int, str]
"""A file, a line in it, and the name of a function that it calls."""

# torch's own function, less the check that hands it to a mode, so that the calls inside it show.
_ATTENTION = FunctionType(
    F.multi_head_attention_forward.__code__,
    vars(F) | {"has_torch_function": lambda _: False},
    argdefs=F.multi_head_attention_forward.__defaults__,
)


@dataclass(frozen=True, eq=False)
class Call:
    """A function's name, the numbers among its arguments in order, and its first result's shape."""

    function: str
    numbers: tuple[Any, ...]
    shape: tuple[int, ...]

    def at_shape(self, shape: tuple[int, ...], recorded: tuple[int, ...]) -> "Call":
        """For a result whose `recorded` shape came from the data. Those sizes count as unstated."""
        if recorded != self.shape:
            return self
        unknown = {axis for axis, size in enumerate(shape) if size != recorded[axis]}
        numbers = (
            -1 if axis in unknown and plain(number) == recorded[axis] else number
            for axis, number in enumerate(self.numbers)
        )
        return Call(self.function, tuple(numbers), shape)


@dataclass(frozen=True)
class EarlierResult:
    """Names a tensor: of the results with this shape from this call, the `later`-th last."""

    call: Hashable
    shape: tuple[int, ...]
    later: int


class KeyedCalls(TorchFunctionMode):
    """Keys each call by its line outside torch, its function, and how often both were seen.

    At the `forced` places, a tensor's truth is the one given.
    """

    def __init__(self, forced: Mapping[Place, bool]) -> None:
        super().__init__()
        self._seen: Counter[Place] = Counter()
        self._forced = forced

    @property
    def count(self) -> int:
        return self._seen.total()

    def made(self, function: str) -> bool:
        return any(place[2] == function for place in self._seen)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.multi_head_attention_forward:
            # Its reshapes are the ones that use `num_heads`.
            with self:
                return _ATTENTION(*args, **(kwargs or {}))
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__", "").startswith("torch."):
            frame = frame.f_back
        place = (frame.f_code.co_filename, frame.f_lineno, getattr(func, "__name__", ""))
        self._seen[place] += 1
        key = (*place, self._seen[place])
        if place in self._forced:
            return self.decide(key)
        return self.handle(key, func, args, kwargs or {})

    def decide(self, key: Any) -> bool:
        return self._forced[key[:3]]

    def handle(self, key: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class CallRecord(KeyedCalls):
    def __init__(self, stored: dict[str, Tensor], forced: Mapping[Place, bool]) -> None:
        super().__init__(forced)
        self.calls: dict[Any, Call] = {}
        self.log = SizeLog()
        self._names = WeakIdKeyDictionary()
        for name, tensor in stored.items():
            self._names[tensor] = name

    def handle(self, key: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result, function = func(*args, **kwargs), key[2]
        if func in _SHAPE_READERS:
            shape = self._shape(args[0])
            return shape[[*args[1:], *kwargs.values()][0]] if isinstance(result, int) else shape
        if func is Tensor.numel:
            return math.prod(self._shape(args[0]))
        results = tensors_in(args[0] if function == "__setitem__" else result)
        if not results:
            return result
        like = function.endswith("_as") and len(args) == 2
        numbers = tuple(_numbers(self._shape(args[1]) if like else (args, list(kwargs.values()))))
        converted = self.log.converted
        numbers = tuple(converted.get(n, n) if type(n) is int and n > 1 else n for n in numbers)
        if function in _SCALING:
            numbers = tuple(map(self._as_power, numbers))
        self.calls[key] = Call(function, numbers, tuple(results[0].shape))
        later: Counter[tuple[int, ...]] = Counter()
        for tensor in reversed(results):
            self._names.setdefault(
                tensor, EarlierResult(key, tuple(tensor.shape), later[tensor.shape])
            )
            later[tensor.shape] += 1
        return result

    def own_keys(self, tags: Sequence[Any]) -> list[Any]:
        """The recorded key for each of a trace's. Code that asks whether it is being traced makes
        the same calls from other lines of its file."""
        strays: dict[Any, tuple[list[Any], list[Any]]] = defaultdict(lambda: ([], []))
        in_trace = dict.fromkeys(filter(None, tags))
        for key in in_trace | self.calls:
            if (key in in_trace) != (key in self.calls):
                strays[key[0], key[2]][key in self.calls].append(key)
        pairs = (
            zip(*both, strict=True) for both in strays.values() if len(both[0]) == len(both[1])
        )
        own = dict(chain.from_iterable(pairs))
        return [own.get(key, key) for key in tags]

    def _shape(self, tensor: Tensor) -> torch.Size:
        name = self._names.get(tensor)
        return torch.Size([traced(n, Dimension(name, i)) for i, n in enumerate(tensor.shape)])

    def _as_power(self, number: Any) -> Any:
        """`math.sqrt` returns a plain float, so its result is recognised by value."""
        if type(number) is float:
            for size in reversed(self.log.floated):
                for power in (0.5, -0.5, 1, -1):
                    if plain(size) > 1 and math.isclose(number, plain(size) ** power):
                        self.log.floated.clear()
                        return traced(number, Formula(operator.pow, size, power))
        return number


@torch.no_grad()
def record_calls(
    model: nn.Module, feed: Callable[[nn.Module], Any], forced: Mapping[Place, bool]
) -> CallRecord:
    """Run `feed` on a stand-in for `model` whose integer attributes are traced."""
    stand_in = clone(model, share_tensors=True)
    for path, attributes in integer_attributes(stand_in).items():
        module = stand_in.get_submodule(path)
        for name, value in attributes.items():
            if isinstance(value, int):
                vars(module)[name] = traced(value, Attribute(path, name))
            else:
                items = [traced(n, Attribute(path, name, index)) for index, n in enumerate(value)]
                vars(module)[name] = type(value)(items)
    record = CallRecord(named_tensors(stand_in), forced)
    token = SIZE_LOG.set(record.log)
    try:
        with record:
            feed(stand_in)
    finally:
        SIZE_LOG.reset(token)
    return record


def _numbers(argument: Any) -> Iterator[Any]:
    if isinstance(argument, slice):
        argument = (argument.start, argument.stop)
    if isinstance(argument, tuple | list):
        for item in argument:
            yield from _numbers(item)
    elif isinstance(argument, int | float) and not isinstance(argument, bool):
        yield argument
