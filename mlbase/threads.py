"""Sharing a process with the caller's other threads."""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_TURN = threading.RLock()
_MUTED: ContextVar[bool] = ContextVar("muted", default=False)


@contextmanager
def bound(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    """The variable has this value in the block, for this thread."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def exclusive() -> Iterator[None]:
    """Our calls take turns between threads: torch has one tracer and one seed for a process."""
    with _TURN:
        yield


class _OnlyWhileMuted(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return _MUTED.get()


class _MutedWarning(Warning, metaclass=_OnlyWhileMuted):
    """In a filter, this matches every warning of a muted thread, and none of any other."""


@contextmanager
def muted(*libraries: str) -> Iterator[None]:
    """Drop this thread's warnings, and what it logs through these libraries' loggers.

    `warnings.catch_warnings` and `logging.disable` would drop those of every thread.
    """

    def is_heard(_: logging.LogRecord) -> bool:
        return not _MUTED.get()

    # A logger's filter does not see its children's records, but its handlers' filters do.
    loggers = [logging.root] * bool(libraries) + [
        logger
        for name, logger in list(logging.root.manager.loggerDict.items())
        if isinstance(logger, logging.Logger) and name.partition(".")[0] in libraries
    ]
    handlers = {handler for logger in loggers for handler in logger.handlers}
    handlers.update(filter(None, [logging.lastResort]))
    for handler in handlers:
        handler.addFilter(is_heard)
    ignore = ("ignore", None, _MutedWarning, None, 0)
    filters: list[object] = warnings.filters  # type: ignore[assignment]
    filters.insert(0, ignore)
    try:
        with bound(_MUTED, True):
            yield
    finally:
        if ignore in filters:
            filters.remove(ignore)
        for handler in handlers:
            handler.removeFilter(is_heard)
