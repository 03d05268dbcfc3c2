"""What capture and ONNX export share: a flat view of a module, and torch's complaints tamed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.export import _trace
from torch.fx import config
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.fx.traceback import annotate, preserve_node_meta
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map, tree_map_only
from torch.utils._sympy.functions import Mod, PythonMod

from graphs.ir.calls import KeyedCalls
from graphs.ir.module import ProgramModule
from graphs.ir.signature import Signature
from graphs.ir.tracing.agreement import output_in_place
from graphs.ir.tracing.decisions import DataDependence, DataSizes, Decisions, find_decisions
from graphs.ir.tracing.lengths import FreeLengths, runs_at_other_sizes
from graphs.ir.tracing.limits.guards import Guards
from graphs.ir.tracing.limits.state import find_state
from graphs.ir.tracing.recurrences import listed, skip_size_checks
from graphs.ir.tracing.resizing import with_size
from graphs.ir.tracing.rewrites import Rewrite
from mlbase.batches import Batch, tensors_in
from mlbase.devices import switched_off
from mlbase.modules import clone, integer_attributes
from mlbase.threads import exclusive, muted

TAG = "gnnprune_call"
_STORES = ("_parameters", "_buffers")
_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
# Padding to whole windows nests remainders, and torch then takes many minutes to simplify them.
_MOST_REMAINDERS = 4


class FlatNetwork(nn.Module):
    """For `torch.export`: takes a batch's tensors as plain arguments, and returns the outputs as a
    flat tuple. `example` is the signature's, on the network's device. Whatever forward caches stays
    on a stand-in. With `places`, it returns only those of the output's tensors."""

    PREFIX = "network."

    def __init__(
        self,
        network: nn.Module,
        signature: Signature,
        example: Batch,
        rewrite: Rewrite | None,
        places: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.network = stand_in = clone(network, share_tensors=True)
        stale, decisions, runs = set[int](), Decisions(), []
        # A program has no Python of its own that could cache, decide or take a length.
        if not isinstance(network, ProgramModule):
            stale = _make_caches_stale(stand_in, signature, example)
            decisions = find_decisions(network, example)
        if decisions.takes_len:
            runs = runs_at_other_sizes(network, signature, example, decisions.forced)
        skip_size_checks(stand_in)
        self.training, self.decisions = network.training, decisions
        traces: list[tuple[TreeSpec, bool, Guards]] = []
        can_narrow = signature.can_narrow

        # A closure, because export objects to attributes that change while it traces.
        def call(tensors: tuple[Tensor, ...]) -> tuple[Any, ...]:
            supply, sizes = iter(tensors), DataSizes(decisions)
            inputs = (example.args, example.kwargs)
            args, kwargs = tree_map_only(Tensor, lambda _: next(supply), inputs)
            lengths, guards = FreeLengths(runs, tensors), Guards(tensors, stale)
            try:
                traced = _TracedCalls(lengths, sizes, guards, rewrite, can_narrow)
                with guards.listening(lengths), traced:
                    output = replace(example, args=args, kwargs=kwargs).feed(stand_in)
            except GuardOnDataDependentSymNode as error:
                # For an error of this class, torch would print the whole graph so far.
                failure = DataDependence("its forward takes a path that depends on the data")
                raise failure.with_traceback(error.__traceback__) from None
            sizes.check(tensors_in(output))
            leaves, structure = tree_flatten(tree_map(_exportable, output))
            traces.append((structure, sizes.has_assumed, guards))
            return tuple(leaves if places is None else (tensors_in(output)[i] for i in places))

        self._call = call
        self.output_structure = lambda: traces[-1][0]
        self.has_assumed = lambda: traces[-1][1]
        self.guards = lambda: traces[-1][2]

    def forward(self, *tensors: Tensor) -> tuple[Any, ...]:
        return self._call(tensors)


def _make_caches_stale(stand_in: nn.Module, signature: Signature, example: Batch) -> set[int]:
    """Show it other sizes, and return those that it cached. Had it cached a grid for the example's,
    it would be traced with that grid, and with those sizes, as constants."""
    attributes = (
        x for part in stand_in.modules() for x in vars(part).items() if x[0] not in _STORES
    )
    leaves = tree_leaves([value for _, value in attributes])
    if not any(isinstance(x, Tensor) for x in leaves) or find_state(stand_in, example):
        return set()
    half, before = example, _integers(stand_in)
    for index, axis in signature.other_free_axes:
        size = example.inputs[index].shape[axis]
        half = with_size(half, [(index, axis)], max(1, size // 2))
    # Forward may refuse the size, and then its cache is none of ours to refresh.
    for batch in (half, example):
        if output_in_place(stand_in, batch.resized(len(example) + 1)) is not None:
            break
    return {number for _, number in _integers(stand_in) - before}


def _integers(module: nn.Module) -> set[tuple[Any, int]]:
    owners = integer_attributes(module).items()
    return {((path, k), n) for path, own in owners for k in own for n in tree_leaves(own[k])}


class _TracedCalls(KeyedCalls):
    """Tags each node of the trace with its call's key. If the signature `can_narrow`, it gives up
    on sizes that are too slow to follow."""

    def __init__(
        self,
        lengths: FreeLengths,
        sizes: DataSizes,
        guards: Guards,
        rewrite: Rewrite | None,
        can_narrow: bool,
    ) -> None:
        super().__init__(sizes.decisions.forced)
        self._lengths, self._sizes, self._rewrite = lengths, sizes, rewrite
        self._guards, self._can_narrow = guards, can_narrow

    def decide(self, key: Any) -> bool:
        self._sizes.has_assumed = True
        return super().decide(key)

    def handle(self, key: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self._guards.call(key[2], lambda: self._make(key, func, args, kwargs))

    def _make(self, key: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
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
    numbers = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
    plain = leaf is None or isinstance(leaf, (Tensor, str, *numbers))
    return leaf if plain else tensors_in(leaf)


@contextmanager
def quiet_tracing() -> Iterator[None]:
    """Hide what torch says of its own internals while it traces. Failures still raise."""
    with (
        exclusive(),
        muted("torch", "onnxscript", "onnx_ir"),
        patch.object(_trace, "_ignore_backend_decomps", _without_backends),
        patch.object(config, "do_not_emit_stack_traces", True, create=True),
        patch.object(FakeTensor, "tolist", listed),
    ):
        yield


@contextmanager
def _without_backends() -> Iterator[None]:
    """What export does itself, less its use of the TF32 settings: it fails on some, and leaves
    others changed."""
    backends: Any = torch.backends
    with switched_off(backends.mkldnn), switched_off(backends.cudnn), backends.nnpack.flags():
        yield
