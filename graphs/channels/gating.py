"""The gated network: channels are scaled where they are mixed, and no tensor changes size.

Most operators are linear in what they mix, so a product with the gates is enough. Statistics are
weighted by the gates instead. Either way, gates of 0 and 1 give the cut network's outputs.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from graphs.channels.coupling import Coupling, Site, spread
from graphs.ir.branches import BYPASS
from graphs.ir.kinds import MATRIX_PRODUCTS, RECURRENCES, SOFTMAXES
from graphs.ir.program import Op, Ref
from graphs.ir.runner import Override

Arguments = tuple[Any, ...]
# Copying a weight takes about as long as multiplying this many rows by it.
_ROWS_PER_COPY = 64


def gated_sites(coupling: Coupling) -> dict[str, list[Site]]:
    """By operator name, the sites where a gate can act."""
    sites = defaultdict(list)
    for site in (*coupling.readers, *coupling.mixers):
        if site.is_prunable:
            sites[site.op.name].append(site)
    return dict(sites)


def gate_hook(coupling: Coupling, gates: Tensor) -> Override:
    """A hook for the runner that applies `gates` (S,)."""
    sites = gated_sites(coupling)

    def apply_gates(op: Op, args: Arguments, kwargs: dict[str, Any]) -> Any:
        if op.kind == BYPASS:
            return args[0]
        if op.name in coupling.scales:
            width, power = coupling.scales[op.name]
            args = (args[0] * float(width.at(gates.detach()) / width.value) ** power, *args[1:])
        if op.name not in sites:
            return op.target(*args, **kwargs)
        if gates.dtype == torch.bool and _only_reads_columns(op, sites[op.name], args):
            kept = spread(gates, sites[op.name][0].sets, True).nonzero()[:, 0].to(args[0].device)
            rows, removed = math.prod(args[0].shape[:-1]), args[0].shape[-1] - len(kept)
            if rows * removed > _ROWS_PER_COPY * len(kept):
                weight = args[1].index_select(-1 if op.kind == "linear" else 0, kept)
                return op.target(args[0].index_select(-1, kept), weight, *args[2:], **kwargs)
        placed = []
        for site in sites[op.name]:
            x = operand_of(site, op, args)
            per_index = spread(gates, site.sets, 1).to(x)
            placed.append((site, per_index.view(-1, *[1] * (x.ndim - 1 - site.axis))))
        return run_gated(op, args, kwargs, placed)

    return apply_gates


def _only_reads_columns(op: Op, sites: Sequence[Site], args: Arguments) -> bool:
    """Then a product that leaves the removed columns out is the same, and faster."""
    places = [(site.operand, site.axis) for site in sites]
    return op.kind in MATRIX_PRODUCTS and places == [(op.args[0].name, args[0].ndim - 1)]


def operand_of(site: Site, op: Op, args: Arguments) -> Tensor:
    return next(x for name, x in _named(op.args, args) if name == site.operand)


def run_gated(
    op: Op, args: Arguments, kwargs: dict[str, Any], gates: Sequence[tuple[Site, Tensor]]
) -> Any:
    """Run an operator with a gate, which broadcasts against its operand, at each of its sites."""
    if op.kind in _WEIGHTED:
        gate = math.prod(gate for _, gate in gates)
        return _WEIGHTED[op.kind](op, args, kwargs, torch.as_tensor(gate))
    values = iter(_leaves(args))

    def gated(argument: Any) -> Any:
        name = argument.name if isinstance(argument, Ref) else None
        value = next(values)
        for site, gate in gates:
            if site.operand == name:
                value = value * gate
        return value

    args = map_aggregate(op.args, gated)
    if op.kind in RECURRENCES:
        # cuDNN has gradients in training mode only, which without dropout computes the same.
        args = (*args[:-4], 0.0, True, *args[-2:])
    return op.target(*args, **kwargs)


def _leaves(nested: Any) -> list[Any]:
    found: list[Any] = []
    map_aggregate(nested, found.append)
    return found


def _named(references: Arguments, values: Arguments) -> Iterable[tuple[str, Tensor]]:
    pairs = zip(_leaves(references), _leaves(values), strict=True)
    return ((reference.name, value) for reference, value in pairs if isinstance(reference, Ref))


def _mean(x: Tensor, gate: Tensor, axes: tuple[int, ...], correction: float = 0) -> Tensor:
    count = gate.expand_as(x).sum(axes, keepdim=True)
    return (x * gate).sum(axes, keepdim=True) / (count - correction)


def _statistic(op: Op, args: Arguments, _: dict[str, Any], gate: Tensor) -> Any:
    x = args[0]
    axes = op.reduced_axes(x.ndim)
    results = [mean := _mean(x, gate, axes)]
    if op.kind != "mean":
        correction = op.argument("correction", op.argument("unbiased"))
        variance = _mean(
            (x - mean).square(), gate, axes, 1 if correction is None else float(correction)
        )
        dispersion = variance.sqrt() if op.kind.startswith("std") else variance
        results = [dispersion, mean] if op.kind.endswith("_mean") else [dispersion]
    results = [r if op.argument("keepdim") else r.squeeze(axes) for r in results]
    return results if len(results) > 1 else results[0]


def _excluding(op: Op, args: Arguments, kwargs: dict[str, Any], gate: Tensor) -> Any:
    """A removed channel can never be the extreme."""
    never = math.inf if "min" in op.kind else -math.inf
    return op.target((args[0] * gate).masked_fill(gate == 0, never), *args[1:], **kwargs)


def _softmax(op: Op, args: Arguments, _: dict[str, Any], gate: Tensor) -> Tensor:
    x, axis = args[:2]
    x = x - x.masked_fill(gate == 0, -math.inf).amax(axis, keepdim=True).detach()
    # A removed channel may lie far above the kept ones.
    x = x.clamp_max(30)
    total = (x.exp() * gate).sum(axis, keepdim=True)
    return x - total.log() if "log" in op.kind else x.exp() / total


def _layer_norm(op: Op, args: Arguments, _: dict[str, Any], gate: Tensor) -> Tensor:
    x, axes, eps = args[0], tuple(range(-len(args[1]), 0)), op.argument("eps")
    if op.kind == "layer_norm":
        x = x - _mean(x, gate, axes)
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    x = x * (_mean(x.square(), gate, axes) + eps).rsqrt()
    return _affine(x, args[2], args[3] if op.kind == "layer_norm" else None, 0)


def _group_norm(op: Op, args: Arguments, _: dict[str, Any], gate: Tensor) -> Tensor:
    x, groups, weight, bias, eps = args[:5]
    gate = gate.expand(*x.shape[:2], *[1] * (x.ndim - 2)).unflatten(1, (groups, -1))
    grouped, axes = x.unflatten(1, (groups, -1)), tuple(range(2, x.ndim + 1))
    grouped = grouped - _mean(grouped, gate, axes)
    grouped = grouped * (_mean(grouped.square(), gate, axes) + eps).rsqrt()
    return _affine(grouped.flatten(1, 2), weight, bias, x.ndim - 2)


def _batch_norm(op: Op, args: Arguments, _: dict[str, Any], gate: Tensor) -> Any:
    x, axes = args[0], (0, *range(2, args[0].ndim))
    x = x - _mean(x, gate, axes)
    x = x * (_mean(x.square(), gate, axes) + op.argument("eps")).rsqrt()
    x = _affine(x, args[1], args[2], x.ndim - 2)
    return x if op.kind == "batch_norm" else (x, None, None)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int) -> Tensor:
    if weight is not None:
        x = x * weight.view(*weight.shape, *[1] * trailing)
    return x if bias is None else x + bias.view(*bias.shape, *[1] * trailing)


_WEIGHTED: dict[str, Callable[[Op, Arguments, dict[str, Any], Tensor], Any]] = {
    **dict.fromkeys({"mean", "var", "std", "var_mean", "std_mean"}, _statistic),
    **dict.fromkeys({"amax", "amin", "max", "min", "logsumexp"}, _excluding),
    **dict.fromkeys(SOFTMAXES, _softmax),
    **dict.fromkeys({"layer_norm", "rms_norm"}, _layer_norm),
    **dict.fromkeys({"batch_norm", "_native_batch_norm_legit"}, _batch_norm),
    "group_norm": _group_norm,
}
