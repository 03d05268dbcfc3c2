"""The gated network: channels are scaled where they are mixed, and no tensor changes size.

Most operators are linear in what they mix, so a product with the gates is enough. Statistics are
weighted by the gates instead. Either way, gates of 0 and 1 give the cut network's outputs.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from graphs.channels.coupling import PINNED, Coupling, Site, spread
from graphs.ir.branches import BYPASS
from graphs.ir.kinds import MATRIX_PRODUCTS, RECURRENCES, SOFTMAXES
from graphs.ir.layers import weight_layout
from graphs.ir.program import Op, Program, Ref
from mlbase.products import columns, linear, masked_columns

Arguments = tuple[Any, ...]


def gated_sites(coupling: Coupling) -> dict[str, list[Site]]:
    """By operator name, the sites where a gate can act."""
    sites = defaultdict(list)
    for site in (*coupling.readers, *coupling.mixers):
        if site.is_prunable:
            sites[site.op.name].append(site)
    return dict(sites)


def gated(program: Program, coupling: Coupling, gates: Tensor) -> Program:
    """The program that applies `gates` (S,). Under a mask, an operator that it does not touch
    stays the same object, and a matrix does only the work that is left."""
    sites, is_mask = gated_sites(coupling), gates.dtype == torch.bool

    def with_gates(op: Op) -> Op:
        placed = [(site, spread(gates, site.sets, 1)) for site in sites.get(op.name, ())]
        placed = [(site, gate) for site, gate in placed if not (is_mask and gate.all())]
        if is_mask and (product := _Narrowed.of(op, program, coupling, gates, placed)):
            return replace(op, target=product)
        factor = 1.0
        if op.name in coupling.scales:
            width, power = coupling.scales[op.name]
            factor = float(width.at(gates.detach()) / width.value) ** power

        def call(*args: Any, **kwargs: Any) -> Any:
            args, shaped = args if factor == 1 else (args[0] * factor, *args[1:]), []
            for site, gate in placed:
                x = operand_of(site, op, args)
                shaped.append((site, gate.to(x).view(-1, *[1] * (x.ndim - 1 - site.axis))))
            return run_gated(op, args, kwargs, shaped) if shaped else op.target(*args, **kwargs)

        return replace(op, target=call) if placed or factor != 1 else op

    ops = (op if op.kind == BYPASS else with_gates(op) for op in program.ops)
    return replace(program, ops=tuple(ops))


class _Narrowed:
    """A matrix product over the kept `inputs` (d,), for the kept `outputs` (k,). A removed output
    repeats a kept one: the gates further on hide it, and zeros might turn into NaN before that."""

    def __init__(self, filter_axis: int, inputs: Tensor, outputs: Tensor) -> None:
        self._filter_axis, self._inputs, self._outputs = filter_axis, inputs, outputs
        repeated = torch.arange(len(outputs)) % int(outputs.sum())
        self._sources = torch.where(outputs, outputs.cumsum(0) - 1, repeated)
        self._whole = self._matrix = torch.empty(0)

    @classmethod
    def of(
        cls,
        op: Op,
        program: Program,
        coupling: Coupling,
        kept: Tensor,
        placed: Sequence[tuple[Site, Tensor]],
    ) -> "_Narrowed | None":
        if op.kind not in MATRIX_PRODUCTS or not (layout := weight_layout(op, program)):
            return None
        x, _, bias = program.example(op.args)
        last, width = x.ndim - 1, program.examples[op.name].shape[-1]
        inputs, outputs = (
            spread(kept.cpu(), coupling.axes.get(name, {}).get(last, torch.full([size], PINNED)), 1)
            for name, size in ((op.args[0].name, x.shape[-1]), (op.name, width))
        )
        is_plain = all((site.operand, site.axis) == (op.args[0].name, last) for site, _ in placed)
        is_plain &= op.name not in coupling.scales and (bias is None or bias.shape == (width,))
        is_narrower = outputs.any() and not (inputs.all() and outputs.all())
        return cls(layout.filter_axis, inputs, outputs) if is_plain and is_narrower else None

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if weight is not self._whole:
            rows = weight.movedim(self._filter_axis, 0)[self._outputs.to(x.device)]
            self._whole, self._matrix = weight, masked_columns(rows, self._inputs)
        bias = bias if bias is None else masked_columns(bias, self._outputs)
        y = linear(masked_columns(x, self._inputs), self._matrix, bias)
        return y if self._outputs.all() else columns(y, self._sources)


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
