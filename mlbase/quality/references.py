"""The original's outputs, kept from one measurement of quality to the next."""

import time
from collections.abc import Callable, Hashable
from typing import Any, Self

from mlbase.batches import bytes_held

_MOST_BYTES = 2**29


class References:
    """For one original. If they outgrow the bound, all are dropped and computed anew each time: a
    part of them would hold that memory for as long as a result lives, and save little.

    `seconds` is the time that those which are kept took to compute.
    """

    def __init__(self) -> None:
        self._kept: dict[Hashable, Any] = {}
        self._bytes, self.seconds = 0, 0.0

    def get(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        if key in self._kept:
            return self._kept[key]
        start = time.monotonic()
        self._kept[key] = value = compute()
        self.seconds += time.monotonic() - start
        self._bytes += bytes_held(value)
        if self._bytes > _MOST_BYTES:
            self._kept, self.seconds = {}, 0.0
        return value

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        """A pickle or a copy starts empty."""
        return type(self), ()
