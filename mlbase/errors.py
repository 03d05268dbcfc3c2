"""The error that every package raises for a mistake the caller can mend, and its wording."""

import traceback
from pathlib import Path

import torch

_HOME = Path(__file__).parents[1]
_LIBRARY_FOLDERS = (Path(torch.__file__).parent, _HOME / "graphs", _HOME / "mlbase")


class InputError(ValueError):
    """A network, data set, file or setting cannot be used. The message names the cause."""


def short_source(path: str, line: int | None) -> str:
    """A line as `net.py:41`, or nothing if it is torch's, ours or generated."""
    foreign = path.startswith("<") or any(Path(path).is_relative_to(f) for f in _LIBRARY_FOLDERS)
    return "" if foreign else f"{Path(path).name}:{line}"


def explain(error: BaseException) -> str:
    """One line on why a network failed, and where in its code."""
    while error.__cause__:
        error = error.__cause__
    frames = reversed(traceback.extract_tb(error.__traceback__)[1:])
    where = next(filter(None, (short_source(f.filename, f.lineno) for f in frames)), "")
    reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
    return f"{reason} (at {where})" if where else reason
