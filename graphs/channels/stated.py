"""What the user's code said about an operator's sizes. None means that it said nothing."""

from typing import Any

from graphs.ir.program import Op
from graphs.ir.sizes import plain

_SHAPE_FIRST = {
    *("view", "reshape", "expand", "broadcast_to", "view_as", "reshape_as", "expand_as"),
    *("zeros", "ones", "empty", "full", "rand", "randn"),
    *("new_zeros", "new_ones", "new_empty", "new_full"),
}


def stated_shape(op: Op, shape: tuple[int, ...]) -> list[Any]:
    """For each axis of the result, the number that gave its size. -1 counts as nothing."""
    nothing: list[Any] = [None] * len(shape)
    if op.call is None or op.call.shape != shape:
        return nothing
    numbers = [None if plain(number) == -1 else number for number in op.call.numbers]
    if op.call.function == "unflatten" and numbers:
        sizes = numbers[1:]
        start = plain(op.call.numbers[0]) % (len(shape) - len(sizes) + 1)
        numbers = [*nothing[:start], *sizes, *nothing]
    elif op.call.function not in _SHAPE_FIRST or len(numbers) < len(shape):
        return nothing
    numbers = numbers[: len(shape)]
    agree = all(plain(n) in (None, size) for n, size in zip(numbers, shape, strict=True))
    return numbers if agree else nothing


def stated_numbers(op: Op, values: list[int], *functions: str) -> list[Any]:
    """The run of the call's numbers that equals `values`, the last one if there are several."""
    if op.call and (not functions or op.call.function in functions):
        numbers = op.call.numbers
        for start in reversed(range(len(numbers) - len(values) + 1)):
            if [plain(number) for number in numbers[start : start + len(values)]] == values:
                return list(numbers[start : start + len(values)])
    return [None] * len(values)


def first_stated(op: Op, value: float, *functions: str) -> Any:
    """The first of the call's numbers that equals `value`."""
    if op.call is None or (functions and op.call.function not in functions):
        return None
    return next((number for number in op.call.numbers if plain(number) == value), None)
