"""Numbers that remember where they came from.

A trace shows `view(8, 4, 16)` alike for a literal, for `self.num_heads` and for `c // 4`. These
numbers tell them apart, so a rule knows which sizes follow a cut and which attributes to update.
"""

import operator
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Attribute:
    """An integer attribute of a submodule, or the item `index` of a tuple or list of them."""

    module: str
    name: str
    index: int | None = None


@dataclass(frozen=True)
class Dimension:
    """A size read from a tensor's shape."""

    tensor: Hashable
    axis: int


@dataclass(frozen=True, eq=False)
class Formula:
    operation: Callable[[Any, Any], Any]
    left: float
    right: float


Origin = Attribute | Dimension | Formula


@dataclass
class SizeLog:
    """Sizes that forward found equal, those that it passed on as floats, as to `math.sqrt`, and
    by value those that it passed to `int`. Both calls return plain numbers."""

    equalities: list[tuple[int, int]] = field(default_factory=list)
    floated: list["Size"] = field(default_factory=list)
    converted: dict[int, "Size"] = field(default_factory=dict)


SIZE_LOG: ContextVar[SizeLog | None] = ContextVar("size_log", default=None)


class Size(int):
    origin: Origin

    __hash__ = int.__hash__

    def __eq__(self, other: object) -> bool:
        equal = plain(self) == plain(other)
        if equal is True and isinstance(other, int) and (log := SIZE_LOG.get()):
            log.equalities.append((self, other))
        return equal

    def __ne__(self, other: object) -> bool:
        return not self == other if isinstance(other, int | float) else NotImplemented

    def __float__(self) -> float:
        if log := SIZE_LOG.get():
            log.floated.append(self)
        return int.__float__(self)

    def __int__(self) -> int:
        if log := SIZE_LOG.get():
            log.converted[plain(self)] = self
        return plain(self)

    def __neg__(self) -> int:
        return self * -1


class Scale(float):
    origin: Origin

    def __int__(self) -> int:
        whole = float.__int__(self)
        return int(traced(whole, self.origin)) if whole == self else whole


def traced(value: float, origin: Origin) -> Any:
    number = Size(value) if isinstance(value, int) else Scale(value)
    number.origin = origin
    return number


def plain(number: Any) -> Any:
    if isinstance(number, Size):
        return int.__int__(number)
    return float(number) if isinstance(number, Scale) else number


def origin_of(number: Any) -> Origin | None:
    return number.origin if isinstance(number, Size | Scale) else None


def leaves(number: Any) -> Iterator[Any]:
    """The attributes and dimensions that a number was computed from. A literal has none."""
    origin = origin_of(number)
    if isinstance(origin, Formula):
        yield from leaves(origin.left)
        yield from leaves(origin.right)
    elif origin:
        yield number


def _remembering(operation: Callable[[Any, Any], Any], reflected: bool) -> Callable[..., Any]:
    def method(self: float, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        left, right = (other, self) if reflected else (self, other)
        value = operation(plain(left), plain(right))
        return traced(value, Formula(operation, left, right))

    return method


for _kind in (Size, Scale):
    for _name in ("add", "sub", "mul", "floordiv", "truediv", "pow"):
        setattr(_kind, f"__{_name}__", _remembering(getattr(operator, _name), False))
        setattr(_kind, f"__r{_name}__", _remembering(getattr(operator, _name), True))
