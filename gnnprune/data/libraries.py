"""`transformers` and `datasets`, which are imported only when they are needed."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from mlbase.errors import InputError
from mlbase.threads import muted

_LIBRARIES = ("transformers", "datasets")


def hf_library(name: str) -> Any:
    if name in (missing := [library for library in _LIBRARIES if find_spec(library) is None]):
        raise InputError(
            f"Hugging Face models need gnnprune's extra hf: pip install {' '.join(missing)}"
        )
    return import_module(name)


@contextmanager
def reading_with(name: str, failure: str) -> Iterator[Any]:
    """The library, without its logs, and with its bars only in a terminal. Whatever it raises
    becomes one message, which starts with `failure`."""
    library = hf_library(name)
    bars = library.logging
    hidden = bars.is_progress_bar_enabled() and not sys.stderr.isatty()
    if hidden:
        bars.disable_progress_bar()
    try:
        with muted(name):
            yield library
    except InputError:
        raise
    except Exception as error:  # A damaged file, or the network, may raise anything.
        wrapped = type(error).__name__ == "DatasetGenerationError" and error.__cause__
        reason = " ".join(str(wrapped or error).split()) or type(error).__name__
        raise InputError(f"{failure}: {reason}") from error
    finally:
        if hidden:
            bars.enable_progress_bar()
