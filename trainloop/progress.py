"""Progress bars, silent unless the program that owns the terminal turns them on."""

import sys
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from tqdm import tqdm

from trainloop.ranks import is_leader

Item = TypeVar("Item")
_VISIBLE: ContextVar[bool] = ContextVar("progress_visible", default=False)


@contextmanager
def show_progress() -> Iterator[None]:
    """Draw a bar, with the time left, for each long loop that runs inside this block."""
    token = _VISIBLE.set(True)
    try:
        yield
    finally:
        _VISIBLE.reset(token)


def progress_bar(label: str, total: int | None, done: int = 0) -> tqdm:
    terminal = sys.stderr.isatty()
    return tqdm(
        desc=label,
        total=total,
        initial=done,
        disable=not (_VISIBLE.get() and is_leader()),
        leave=False,
        delay=0.5,
        # A log file keeps every redraw, so it gets few of them.
        mininterval=0.2 if terminal else 10,
        # A nested bar on a line of its own needs cursor codes, which would litter a log file.
        position=None if terminal else 0,
        bar_format="{desc} {percentage:3.0f}% |{bar:24}| {elapsed} spent, {remaining} left",
    )


def track(items: Iterable[Item], label: str) -> Iterator[Item]:
    with progress_bar(label, len(items) if isinstance(items, Sized) else None) as bar:
        for item in items:
            yield item
            bar.update()
