"""What capture and ONNX export share: a flat view of a module, and torch's complaints tamed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.fx.traceback import annotate, preserve_node_meta
from torch.utils._pytree import TreeSpec, tree_flatten, tree_map, tree_map_only

from graphs.ir.calls import KeyedCalls
from graphs.ir.signature import Signature
from graphs.ir.tracing.lengths import FreeLengths, runs_at_other_sizes
from trainloop import Batch, exclusive, muted, tensors_in

TAG = "gnnprune_call"
_DATA = Tensor.data.__get__  # type: ignore[attr-defined]


class FlatNetwork(nn.Module):
    """For `torch.export`: takes a batch's tensors as plain arguments, and returns the outputs as a
    flat tuple. `example` is the signature's, on the network's device."""

    PREFIX = "network."

    def __init__(self, network: nn.Module, signature: Signature, example: Batch) -> None:
        super().__init__()
        self.network = network
        self.training = network.training
        structures: list[TreeSpec] = []
        runs = runs_at_other_sizes(network, signature, example)

        # A closure, because export objects to attributes that change while it traces.
        def call(tensors: tuple[Tensor, ...]) -> tuple[Any, ...]:
            supply = iter(tensors)
            inputs = (example.args, example.kwargs)
            args, kwargs = tree_map_only(Tensor, lambda _: next(supply), inputs)
            try:
                with _TracedCalls(FreeLengths(runs, tensors)):
                    output = network(*args, **kwargs)
            except GuardOnDataDependentSymNode as error:
                # For an error of this class, torch would print the whole graph so far.
                raise RuntimeError("forward depends on the data") from error
            leaves, structure = tree_flatten(tree_map(_exportable, output))
            structures.append(structure)
            return tuple(leaves)

        self._call = call
        self.output_structure = lambda: structures[-1]

    def forward(self, *tensors: Tensor) -> tuple[Any, ...]:
        return self._call(tensors)


class _TracedCalls(KeyedCalls):
    """Tags each node of the trace with its call's key."""

    def __init__(self, lengths: FreeLengths) -> None:
        super().__init__()
        self._lengths = lengths

    def handle(self, key: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func == _DATA:
            # Export cannot follow `.data`, and this means the same to a forward.
            func = Tensor.detach
        with preserve_node_meta(), annotate({TAG: key}):
            return self._lengths.call(key, func, args, kwargs)


def _exportable(leaf: Any) -> Any:
    """Of an object that export does not know, such as a dataclass or a cache, only the tensors."""
    plain = leaf is None or isinstance(leaf, Tensor | int | float | str | torch.SymInt)
    return leaf if plain else tensors_in(leaf)


@contextmanager
def quiet_tracing() -> Iterator[None]:
    """Hide what torch says of its own internals while it traces. Failures still raise."""
    with exclusive(), muted("torch", "onnxscript", "onnx_ir"):
        yield
