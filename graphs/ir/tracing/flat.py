"""What capture and ONNX export share: a flat view of a module, and torch's complaints tamed."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.fx.traceback import annotate, preserve_node_meta
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map, tree_map_only
from torch.utils._sympy.functions import Mod, PythonMod

from graphs.ir.calls import KeyedCalls
from graphs.ir.signature import Signature
from graphs.ir.tracing.decisions import DataDependence, DataSizes, find_decisions
from graphs.ir.tracing.lengths import FreeLengths, runs_at_other_sizes
from graphs.ir.tracing.recurrences import skip_size_checks
from graphs.ir.tracing.resizing import with_size
from graphs.ir.tracing.rewrites import Rewrite
from trainloop.batches import Batch, tensors_in
from trainloop.devices import seeded
from trainloop.modules import clone
from trainloop.threads import exclusive, muted

TAG = "gnnprune_call"
_STORES = ("_parameters", "_buffers")
_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
# Padding to whole windows nests remainders, and torch then takes many minutes to simplify them.
_MOST_REMAINDERS = 4


class FlatNetwork(nn.Module):
    """For `torch.export`: takes a batch's tensors as plain arguments, and returns the outputs as a
    flat tuple. `example` is the signature's, on the network's device. Whatever forward caches stays
    on a stand-in."""

    PREFIX = "network."

    def __init__(
        self, network: nn.Module, signature: Signature, example: Batch, rewrite: Rewrite | None
    ) -> None:
        super().__init__()
        self.network = stand_in = _with_stale_caches(network, signature, example)
        skip_size_checks(stand_in)
        self.training = network.training
        self.decisions = decisions = find_decisions(network, example)
        runs = runs_at_other_sizes(network, signature, example, decisions.forced)
        traces: list[tuple[TreeSpec, bool]] = []
        can_narrow = signature.can_narrow

        # A closure, because export objects to attributes that change while it traces.
        def call(tensors: tuple[Tensor, ...]) -> tuple[Any, ...]:
            supply, sizes = iter(tensors), DataSizes(decisions)
            inputs = (example.args, example.kwargs)
            args, kwargs = tree_map_only(Tensor, lambda _: next(supply), inputs)
            try:
                with _TracedCalls(FreeLengths(runs, tensors), sizes, rewrite, can_narrow):
                    output = replace(example, args=args, kwargs=kwargs).feed(stand_in)
            except GuardOnDataDependentSymNode as error:
                # For an error of this class, torch would print the whole graph so far.
                failure = DataDependence("its forward takes a path that depends on the data")
                raise failure.with_traceback(error.__traceback__) from None
            sizes.check(tensors_in(output))
            leaves, structure = tree_flatten(tree_map(_exportable, output))
            traces.append((structure, sizes.has_assumed))
            return tuple(leaves)

        self._call = call
        self.output_structure = lambda: traces[-1][0]
        self.has_assumed = lambda: traces[-1][1]

    def forward(self, *tensors: Tensor) -> tuple[Any, ...]:
        return self._call(tensors)


@torch.no_grad()
def _with_stale_caches(network: nn.Module, signature: Signature, example: Batch) -> nn.Module:
    """A stand-in that last saw other sizes. One that had cached a grid for the example's would be
    traced with that grid, and with those sizes, as constants."""
    stand_in = clone(network, share_tensors=True)
    attributes = (
        x for part in network.modules() for x in vars(part).items() if x[0] not in _STORES
    )
    if any(isinstance(leaf, Tensor) for leaf in tree_leaves([value for _, value in attributes])):
        half = example
        for index, axis in signature.other_free_axes:
            size = example.inputs[index].shape[axis]
            half = with_size(half, [(index, axis)], max(1, size // 2))
        for batch in (half, example):
            # Forward may refuse the size, and then its cache is none of ours to refresh.
            with suppress(Exception), seeded(0):
                batch.resized(len(example) + 1).map(torch.clone).feed(stand_in)
                break
    return stand_in


class _TracedCalls(KeyedCalls):
    """Tags each node of the trace with its call's key. If the signature `can_narrow`, it gives up
    on sizes that are too slow to follow."""

    def __init__(
        self, lengths: FreeLengths, sizes: DataSizes, rewrite: Rewrite | None, can_narrow: bool
    ) -> None:
        super().__init__(sizes.decisions.forced)
        self._lengths, self._sizes, self._rewrite = lengths, sizes, rewrite
        self._can_narrow = can_narrow

    def decide(self, key: Any) -> bool:
        self._sizes.has_assumed = True
        return super().decide(key)

    def handle(self, key: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func == _DATA:
            # Export cannot follow `.data`, and this means the same to a forward.
            func = Tensor.detach
        with preserve_node_meta(), annotate({TAG: key}):
            if (number := self._sizes.stand_in(key[2], args)) is not None:
                return number
            args, kwargs = self._sizes.restored(key, (args, kwargs))
            if not self._rewrite or (result := self._rewrite(key[2], args, kwargs)) is None:
                result = self._lengths.call(key, func, args, kwargs)
            self._sizes.note(key, result)
            if self._can_narrow and _remainders(result) > _MOST_REMAINDERS:
                raise ValueError("its sizes follow the input's by too long a formula")
            return result


def _remainders(result: Any) -> int:
    """The most in the formula of any one of a tensor's sizes."""
    sizes: Any = result.shape if isinstance(result, Tensor) else ()
    formulas = (size.node.expr for size in sizes if isinstance(size, torch.SymInt))
    return max((formula.count(Mod) + formula.count(PythonMod) for formula in formulas), default=0)


def _exportable(leaf: Any) -> Any:
    """Of an object that export does not know, such as a dataclass or a cache, only the tensors."""
    plain = leaf is None or isinstance(leaf, Tensor | int | float | str | torch.SymInt)
    return leaf if plain else tensors_in(leaf)


@contextmanager
def quiet_tracing() -> Iterator[None]:
    """Hide what torch says of its own internals while it traces. Failures still raise."""
    with exclusive(), muted("torch", "onnxscript", "onnx_ir"):
        yield
