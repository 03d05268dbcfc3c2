"""Sparing torch's ONNX exporter the work that it would repeat."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any
from unittest.mock import patch

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.onnx._internal.exporter import _fx_passes
from torch.onnx._internal.exporter._registration import ONNXRegistry

from graphs.ir.tracing.purity import is_plain, may_share_memory, pure_twin
from graphs.ir.tracing.spelling import canonical_call, is_identity

aten = torch.ops.aten
_BUILD_REGISTRY, _DECOMPOSE = ONNXRegistry.from_torchlib, _fx_passes.decompose_with_registry
_RESHAPES = (aten.reshape.default, aten.view.default)
# Copies lose their layouts here, and the exporter runs the graph again, so no view may stay.
_SYNONYMS = {aten.view.default: aten.reshape.default, aten.__and__.Tensor: aten.bitwise_and.Tensor}
_BATCH_NORM = aten._native_batch_norm_legit_no_training.default
_TAKEN = (
    *(aten.reshape.default, operator.getitem),
    *(aten._assert_scalar.default, aten._assert_tensor_metadata.default),
)


@contextmanager
def exporter_shortcuts() -> Iterator[None]:
    """The exporter builds its table of operators at every call. It also traces each graph a second
    time, to decompose it, which takes longer than the first."""

    def registry(opset_version: int) -> ONNXRegistry:
        return _registry(opset_version, len(torch._C._dispatch_get_all_op_names()))

    with (
        patch.object(ONNXRegistry, "from_torchlib", staticmethod(registry)),
        patch.object(_fx_passes, "decompose_with_registry", _decomposed),
    ):
        yield


@lru_cache(maxsize=1)
def _registry(opset_version: int, operators: int) -> ONNXRegistry:
    """It holds until a library, such as torchvision, adds to torch's `operators`."""
    registry = _BUILD_REGISTRY(opset_version)
    # Decomposing makes a view of each reshape, and only a view's translation takes a size of 0.
    for view in reversed(registry.get_decomps(aten.view.default)):
        registry.register_op(aten.reshape.default, view.onnx_function, view.is_complex)
    return registry


def _decomposed(exported: ExportedProgram, registry: ONNXRegistry) -> ExportedProgram:
    """Only respelled, if the exporter can then translate every node."""
    graph = exported.graph
    # A size from the data may be 0, and a reshape cannot infer another size beside that.
    if is_plain(graph) and not any(node.meta.get("unbacked_bindings") for node in graph.nodes):
        sizes: dict[str, fx.Node] = {}
        for node in list(graph.nodes):
            if isinstance(value := node.meta.get("val"), torch.SymInt):
                sizes.setdefault(str(value), node)
            elif isinstance(node.target, torch._ops.OpOverload):
                with graph.inserting_before(node):
                    node.target, node.args, node.kwargs = _respelled(node, sizes)
        exported.graph_module.recompile()
        if all(_translates(x.target, registry) for x in graph.nodes if x.op == "call_function"):
            return exported
    return _DECOMPOSE(exported, registry)


def _translates(target: Any, registry: ONNXRegistry) -> bool:
    """It never meets a composite view, so its translations of those are not relied on."""
    is_operator = isinstance(target, torch._ops.OpOverload)
    is_composite_view = is_operator and target._can_decompose() and may_share_memory(target)
    return target in _TAKEN or (registry.is_registered(target) and not is_composite_view)


def _respelled(node: Any, sizes: dict[str, fx.Node]) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """What decomposing would make of the commonest operators that have no translation. `sizes` has
    the earlier nodes that give a size, by its formula."""
    args = canonical_call(node)[2]
    target = pure_twin(node.target) if node.target._schema.is_mutable else node.target

    def added(target: Any, args: tuple[Any, ...], value: Any) -> fx.Node:
        new = node.graph.call_function(target, args)
        new.meta = node.meta | {"val": value}
        return new

    if is_identity(node) or (target in _RESHAPES and _shape(node) == _shape(args[0])):
        return aten.clone.default, args[:1], {}
    if target.overloadpacket is aten.to:
        return aten._to_copy.default, args[:1], {"dtype": node.meta["val"].dtype}
    if target is aten.batch_norm.default and not args[5]:
        values = tuple(x.meta["val"] for x in (node, *args[3:5]))
        return operator.getitem, (added(_BATCH_NORM, (*args[:5], *args[6:8]), values), 0), {}
    if target is aten.adaptive_avg_pool2d.default and list(args[1]) == [1, 1]:
        return aten.mean.dim, (args[0], [-1, -2], True), {}
    if target in (aten.flatten.using_ints, aten.unflatten.int):
        for axis, size in enumerate(args[0].meta["val"].shape):
            if isinstance(size, torch.SymInt) and str(size) not in sizes:
                sizes[str(size)] = added(aten.sym_size.int, (args[0], axis), size)
        shape = [int(size) if size.isdecimal() else sizes.get(size, -1) for size in _shape(node)]
        return aten.reshape.default, (args[0], shape), {}
    return _SYNONYMS.get(target, target), node.args, dict(node.kwargs)


def _shape(node: fx.Node) -> list[str]:
    """As formulas. Comparing the sizes themselves would add a guard."""
    return list(map(str, node.meta["val"].shape))
