"""Progress bars, with the time left. They are silent outside `show_progress`.

Every long loop passes through `track`, so that is also where a `deadline` stops the work.
"""

import math
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TypeVar

from tqdm import tqdm

from mlbase.ranks import is_leader
from mlbase.threads import bound

Item = TypeVar("Item")
# The seconds that a loop runs before its bar shows, or None for no bars.
_DELAY: ContextVar[float | None] = ContextVar("progress_delay", default=None)
_USUAL_DELAY = 0.5
_DEADLINE: ContextVar[float] = ContextVar("deadline", default=math.inf)


class OutOfTime(BaseException):
    """Like `KeyboardInterrupt`, it must pass the code that catches a network's own errors."""


def deadline(moment: float) -> AbstractContextManager[None]:
    """After this `time.monotonic`, the block's loops raise `OutOfTime`. For one rank alone."""
    return bound(_DEADLINE, moment)


def check_time(needed: float = 0.0) -> None:
    """Before a step of `needed` seconds that cannot be stopped."""
    if time.monotonic() + needed > _DEADLINE.get():
        raise OutOfTime


def show_progress(delay: float | None = _USUAL_DELAY) -> AbstractContextManager[None]:
    """Draw a bar for each loop in this block that outlasts `delay` seconds. None draws no bars."""
    return bound(_DELAY, delay)


def progress_if(wanted: bool | None) -> AbstractContextManager[None]:
    """True draws every bar, and False none. None draws them where a person is watching."""
    if wanted is None:
        return show_progress(_USUAL_DELAY if _is_watched() else _DELAY.get())
    return show_progress(0 if wanted else None)


def _is_watched() -> bool:
    """In a terminal, or in a notebook, whose kernel supplies the stream."""
    return sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")


def progress_bar(label: str, total: int | None, done: float = 0, *, timed: bool = False) -> tqdm:
    """A `timed` bar counts seconds, of which `total` are allowed."""
    delay = _DELAY.get()
    return tqdm(
        desc=label,
        total=total,
        initial=done,
        disable=delay is None or not is_leader(),
        leave=False,
        delay=delay or 0,
        # A log file keeps every redraw, so it gets few of them.
        mininterval=0.2 if _is_watched() else 10,
        # A nested bar on a line of its own needs cursor codes, which would litter a log file.
        position=None if sys.stderr.isatty() else 0,
        bar_format="{desc} {percentage:3.0f}% |{bar:24}| "
        + ("{n:.0f} of at most {total} s" if timed else "{elapsed} spent, {remaining} left"),
    )


def track(items: Iterable[Item], label: str) -> Iterator[Item]:
    with progress_bar(label, len(items) if isinstance(items, Sized) else None) as bar:
        for item in items:
            check_time()
            yield item
            bar.update()
