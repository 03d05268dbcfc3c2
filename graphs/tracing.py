"""What capture and ONNX export share: a flat view of a module, and torch's complaints tamed."""

import logging
import re
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_map_only

from trainloop import Batch

_FRAME = re.compile(r'File "([^"<]+)", line (\d+)')
_LIBRARY_FOLDERS = (Path(torch.__file__).parent, Path(__file__).parent)


class FlatNetwork(nn.Module):
    """Takes a batch's tensors as plain arguments, and returns the outputs as a flat tuple."""

    PREFIX = "network."

    def __init__(self, network: nn.Module, example: Batch) -> None:
        super().__init__()
        self.network = network
        self.training = network.training
        structures: list[TreeSpec] = []

        # A closure, because export objects to attributes that change while it traces.
        def call(tensors: tuple[Tensor, ...]) -> tuple[Any, ...]:
            supply = iter(tensors)
            inputs = (example.args, example.kwargs)
            args, kwargs = tree_map_only(Tensor, lambda _: next(supply), inputs)
            leaves, structure = tree_flatten(network(*args, **kwargs))
            structures.append(structure)
            return tuple(leaves)

        self._call = call
        self.output_structure = lambda: structures[-1]

    def forward(self, *tensors: Tensor) -> tuple[Any, ...]:
        return self._call(tensors)


@contextmanager
def quiet_tracing() -> Iterator[None]:
    """Hide what torch says of its own internals while it traces. Failures still raise."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stderr(StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def source_line(stack_trace: str) -> str:
    """The innermost line that is not torch's or ours, as `net.py:41`."""
    frames = [
        f"{Path(path).name}:{line}"
        for path, line in _FRAME.findall(stack_trace)
        if not any(Path(path).is_relative_to(folder) for folder in _LIBRARY_FOLDERS)
    ]
    return frames[-1] if frames else ""


def explain(error: BaseException) -> str:
    """One line on why a network failed, and where in its code."""
    while error.__cause__:
        error = error.__cause__
    where = source_line("".join(traceback.format_tb(error.__traceback__)[1:]))
    reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
    return f"{reason} (at {where})" if where else reason
