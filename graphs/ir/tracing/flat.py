"""What capture and ONNX export share: a flat view of a module, and torch's complaints tamed."""

import builtins
import logging
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr
from io import StringIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_map, tree_map_only

import trainloop
from trainloop import Batch, tensors_in

_LIBRARY_FOLDERS = (
    Path(torch.__file__).parent,
    Path(__file__).parents[2],
    Path(trainloop.__file__).parent,
)


class FlatNetwork(nn.Module):
    """Takes a batch's tensors as plain arguments, and returns the outputs as a flat tuple.

    `around` makes a context for each call of the network.
    """

    PREFIX = "network."

    def __init__(
        self, network: nn.Module, example: Batch, around: Callable[[], Any] = nullcontext
    ) -> None:
        super().__init__()
        self.network = network
        self.training = network.training
        structures: list[TreeSpec] = []

        # A closure, because export objects to attributes that change while it traces.
        def call(tensors: tuple[Tensor, ...]) -> tuple[Any, ...]:
            supply = iter(tensors)
            inputs = (example.args, example.kwargs)
            args, kwargs = tree_map_only(Tensor, lambda _: next(supply), inputs)
            with around(), _symbolic_len():
                output = network(*args, **kwargs)
            leaves, structure = tree_flatten(tree_map(_exportable, output))
            structures.append(structure)
            return tuple(leaves)

        self._call = call
        self.output_structure = lambda: structures[-1]

    def forward(self, *tensors: Tensor) -> tuple[Any, ...]:
        return self._call(tensors)


def _exportable(leaf: Any) -> Any:
    """Of an object that export does not know, such as a dataclass or a cache, only the tensors."""
    plain = leaf is None or isinstance(leaf, Tensor | int | float | str | torch.SymInt)
    return leaf if plain else tensors_in(leaf)


@contextmanager
def _symbolic_len() -> Iterator[None]:
    """Python's `len` insists on an `int`, which would fix the batch size in the trace."""
    real = builtins.len

    def length(item: Any) -> Any:
        return item.shape[0] if isinstance(item, Tensor) and item.ndim else real(item)

    builtins.len = length
    try:
        yield
    finally:
        builtins.len = real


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
