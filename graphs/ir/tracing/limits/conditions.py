"""The sizes that a trace has to refuse, found by running it beside its module past each guard."""

from collections.abc import Callable, Iterator
from functools import cache

from graphs.ir.signature import Condition
from graphs.ir.tracing.limits.guards import Axis, Guard, Guards
from graphs.ir.tracing.resizing import axis_groups, with_size
from mlbase.batches import Batch

Agrees = Callable[[Batch], bool | None]
"""Whether the trace gives the module's outputs. None if the module refuses the batch."""

_SIZES = (*range(1, 1100), *(2**power for power in range(11, 32)))
_MOST_ELEMENTS = 2**24
_LONGEST = 2**14
_Group = tuple[Axis, ...]


def find_conditions(guards: Guards, example: Batch, agrees: Agrees) -> tuple[Condition, ...]:
    """The trace holds on `example`, and at the sizes that meet all of these."""
    search = _Search(guards, example, agrees)
    for guard in sorted(guards.found, key=lambda guard: not guard.is_branch):
        if guard.condition not in search.conditions and search.matters(guard):
            search.conditions.append(guard.condition)
    # No guard tells of a test for a size of 1, nor of one on what `len` gave.
    for group in search.groups(set(guards.free_axes)):
        search.bound(group, iter([1]))
        if guards.read_by_len.intersection(group):
            search.bound(group, search.growing(group))
    return tuple(search.conditions)


class _Search:
    """A trial changes one group of axes, as `with_size` does."""

    def __init__(self, guards: Guards, example: Batch, agrees: Agrees) -> None:
        self.guards, self.example = guards, example
        self.conditions: list[Condition] = []
        self._shapes = [list(tensor.shape) for tensor in example.inputs]
        self._agrees = cache(lambda group, size: agrees(with_size(example, group, size)))

    def groups(self, axes: set[Axis]) -> list[_Group]:
        alike = (set(group) for group, _ in axis_groups(self.example, self.guards.free_axes))
        return sorted({tuple(sorted(self.guards.tied_to(x))) for x in alike if x & axes})

    def matters(self, guard: Guard) -> bool:
        """That both sides of a branch agree at some sizes says nothing of the others."""
        condition, axes = guard.condition, guard.condition.axes
        groups = self.groups(axes)
        if guard.is_branch and len(axes) > 1:
            groups += [tuple(sorted(self.guards.tied_to(axes))), *((axis,) for axis in axes)]
        outcomes, untried = set(), False
        for group in dict.fromkeys(groups):
            near = (int(n) + step for n in condition.numbers for step in (-1, 0, 1) if n >= 2)
            sizes = sorted({*_SIZES, *near})
            beyond = [n for n in sizes if not condition.holds(self._shapes_at(group, n))]
            tried = [n for n in _picks(beyond, self._size(group)) if self._can_try(group, n)]
            outcomes |= {self._agrees(group, size) for size in tried}
            untried |= len(tried) < len(beyond)
        if False in outcomes or not outcomes:
            return bool(outcomes) or guard.is_branch or untried
        is_exception = condition.term[0] == "!="
        return guard.is_branch and True in outcomes and untried and not is_exception

    def growing(self, group: _Group) -> Iterator[int]:
        size = self._size(group)
        while (size := 4 * size) <= _LONGEST:
            yield size

    def bound(self, group: _Group, sizes: Iterator[int]) -> None:
        """Refuse the first of these sizes at which the trace is wrong, from the edge on."""
        good = self._size(group)
        for bad in sizes:
            if not self._can_try(group, bad) or (agrees := self._agrees(group, bad)) is None:
                return
            if not agrees:
                while abs(bad - good) > 1:
                    middle = (good + bad) // 2
                    is_wrong = self._can_try(group, middle) and self._agrees(group, middle) is False
                    good, bad = (good, middle) if is_wrong else (middle, bad)
                shortest = min(group, key=lambda axis: self._shapes[axis[0]][axis[1]])
                limit = ("<=" if good < bad else ">=", ("size", *shortest), good)
                self.conditions.append(Condition(limit))
                return
            good = bad

    def _size(self, group: _Group) -> int:
        return min(self._shapes[index][axis] for index, axis in group)

    def _shapes_at(self, group: _Group, size: int) -> list[list[int]]:
        shapes, change = [list(shape) for shape in self._shapes], size - self._size(group)
        for index, axis in group:
            shapes[index][axis] += change
        return shapes

    def _can_try(self, group: _Group, size: int) -> bool:
        """Unless it is refused already, or would take too much memory."""
        shapes = self._shapes_at(group, size)
        if not all(condition.holds(shapes) for condition in self.conditions):
            return False
        if size <= self._size(group):
            return True
        room = max(_MOST_ELEMENTS, 4 * self.guards.largest_value(self._shapes))
        return size <= _LONGEST and self.guards.largest_value(shapes) <= room


def _picks(sizes: list[int], own: int) -> list[int]:
    """Of the sorted `sizes`, on each side of `own` the nearest and one twice as far out."""
    below, above = [n for n in sizes if n < own], [n for n in sizes if n > own]
    half = [n for n in below if 2 * n <= below[-1]]
    double = [n for n in above if n >= 2 * above[0]]
    return [*below[-1:], *half[-1:], *above[:1], *double[:1]]
