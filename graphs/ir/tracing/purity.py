"""Whether an exported graph can be read as pure operators as it stands.

torch's own rewriting of in-place writes takes three times as long as the export. Most networks
only overwrite values that nothing reads again, and for those a change of name is enough.
"""

from typing import Any

import torch
from torch import Tensor, fx

_FAMILIAR_VIEWS = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose"),
    *("t", "expand", "slice", "select", "split", "split_with_sizes", "chunk", "unbind", "unfold"),
    *("contiguous", "to", "detach", "alias", "dropout", "feature_dropout", "batch_norm"),
}


def pure_twin(target: Any) -> Any:
    """`add` for `add_`, or None if the operator has no twin with the same arguments."""
    name, overload = target.__name__.split(".")
    twin = getattr(getattr(torch.ops.aten, name.removesuffix("_"), None), overload, None)
    if twin is None or twin._schema.is_mutable or target.namespace != "aten":
        return None
    ours, theirs = ([item.name for item in op._schema.arguments] for op in (target, twin))
    return twin if ours == theirs else None


def is_plain(graph: fx.Graph) -> bool:
    position = {node: index for index, node in enumerate(graph.nodes)}
    base: dict[Any, fx.Node] = {}
    last_read: dict[fx.Node, int] = {}
    for node in graph.nodes:
        target, source = node.target, node.args[0] if node.args else None
        if node.op == "get_attr":
            return False
        shares = False
        if isinstance(target, torch._ops.OpOverload):
            if target._schema.is_mutable:
                harmless = isinstance(source, fx.Node) and last_read[base[source]] <= position[node]
                if not (harmless and pure_twin(target) and _has_one_dtype(node)):
                    return False
            elif shares := may_share_memory(target):
                if target.__name__.split(".")[0] not in _FAMILIAR_VIEWS:
                    return False
                shares = target is not torch.ops.aten.batch_norm.default
        elif node.op == "call_function":
            # A pick from a list of views.
            shares = isinstance(source, fx.Node)
        base[node] = base[source] if shares else node
        reads = [position[user] for user in node.users]
        last_read[base[node]] = max(last_read.get(base[node], 0), *reads, 0)
    return True


def may_share_memory(target: Any) -> bool:
    declared = any(item.alias_info for item in target._schema.arguments)
    return declared or torch.Tag.maybe_aliasing_or_mutating in target.tags


def _has_one_dtype(node: fx.Node) -> bool:
    """A write keeps its target's dtype, where the pure operator would promote it."""
    values = (operand.meta.get("val") for operand in node.all_input_nodes)
    return len({x.dtype for x in values if isinstance(x, Tensor)} - {torch.bool}) <= 1
