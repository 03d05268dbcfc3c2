"""Outlier channels in what a matrix reads, which would coarsen the grid for all the others.

They move into the weights: x W^T = (x / s) (s W)^T, with s = max|x|^a / max|W|^(1 - a) for each
channel (Xiao et al., SmoothQuant, 2023). The strength a is chosen for each value, by the rounding
noise that it leaves in the products. What is still too noisy then is rounded in blocks.

A table that is tied to the output layer cannot take outliers in. Its input is centred instead,
x W^T = (x - m) W^T + m W^T for the mean m, which removes most of them, and is rounded in blocks.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from graphs.ir.kinds import MATRIX_PRODUCTS
from graphs.ir.program import Program
from mlbase.batches import Batch
from quant.network.grids import ACTIVATION_BITS
from quant.network.layers import Layer
from quant.network.placement import with_centring, with_smoothing
from quant.rounding.ranges import counted_values

_STRENGTHS = (0.35, 0.5, 0.65, 0.8)
# Smoothing costs an operator, so it must take away this much of the noise.
_WORTHWHILE = 0.3
# Of the products' power. Below it, smoothing has nothing to win, and above the other, blocks do.
_NEGLIGIBLE_NOISE, _TOO_NOISY = 2e-4, 0.01
# Reconstruction cancels about this much of the weights' own noise.
_WEIGHT_NOISE_LEFT = 0.3
# With a channel so many times larger than the median, that one would keep 3 of the 8 bits.
_OUTLIER = 32


@dataclass(frozen=True)
class _Channels:
    """For each channel of a value, its extremes, and its mean square in rows of a typical size."""

    low: Tensor
    high: Tensor
    power: Tensor

    @classmethod
    def of(cls, value: Tensor) -> "_Channels":
        rows = value.reshape(-1, value.shape[-1])
        # A few tokens of a language model are a thousand times larger than the rest.
        sizes = rows.norm(dim=1)
        power = rows[sizes <= 3 * sizes.median()].square().mean(0)
        return cls(rows.amin(0), rows.amax(0), power)

    def noise(self, weight: Tensor, s: Tensor) -> float:
        """The power of the rounding noise in x W^T, for W (k, d), over that of the product."""
        gain, power = weight.square().sum(0), self.power / s.square()
        span = (self.high / s).max().clamp_min(0) - (self.low / s).min().clamp_max(0)
        inputs = (power.clamp_max((span / 2**ACTIVATION_BITS) ** 2 / 12) * gain * s.square()).sum()
        weights = ((weight * s).abs().amax(1) / 63).square().sum() / 12 * power.sum()
        return float((inputs + _WEIGHT_NOISE_LEFT * weights) / ((self.power * gain).sum() + 1e-30))

    def factors(self, weight: Tensor, strength: float) -> Tensor:
        x, w = self.high.maximum(-self.low), weight.abs().amax(0)
        x, w = (size.clamp_min(1e-2 * size.mean() + 1e-30) for size in (x, w))
        s = x**strength / w ** (1 - strength)
        return s / s.median()


@torch.no_grad()
def tame_outliers(
    program: Program, matrices: Sequence[Layer], sample: Sequence[Batch]
) -> tuple[Program, tuple[str, ...], set[str]]:
    """An equal program, the values that it smooths, and the layers that still have outliers."""
    readers = defaultdict(list)
    for layer in matrices:
        if len(layer.calls) == 1 and (source := layer.calls[0].args[0].name) in program.activations:
            readers[source].append(layer)
    seen = defaultdict(list)
    for name, value in counted_values(program, readers, sample):
        seen[name].append(_Channels.of(value))

    tensors, smoothed, noisy = dict[str, Tensor](), [], set[str]()
    for name, batches in seen.items():
        layers, channels = readers[name], _mean(batches)
        own = {x: program.tensors[x.weight].movedim(x.layout.filter_axis, 0) for x in layers}
        weight = torch.cat(list(own.values()))
        least = channels.noise(weight, torch.ones_like(channels.power))
        if least > _NEGLIGIBLE_NOISE and _owned_by(layers, name, program):
            candidates = (channels.factors(weight, strength) for strength in _STRENGTHS)
            noise, s = min(((channels.noise(weight, s), s) for s in candidates), key=lambda x: x[0])
            if noise < (1 - _WORTHWHILE) * least:
                tensors |= {
                    x.weight: (w * s).movedim(0, x.layout.filter_axis) for x, w in own.items()
                }
                tensors[f"{name}:factors"], least = 1 / s, noise
                smoothed.append(name)
        if least > _TOO_NOISY:
            noisy.update(layer.name for layer in layers)
    return with_smoothing(program, smoothed).with_tensors(tensors), tuple(smoothed), noisy


@torch.no_grad()
def centre_tied(
    program: Program, matrices: Sequence[Layer], sample: Sequence[Batch]
) -> tuple[Program, tuple[str, ...]]:
    """An equal program, and the operators whose input it centres."""
    tied = {
        op.args[0].name: (op, layer)
        for layer in matrices
        if layer.block and len(layer.calls) == 1 and not program.only_user(layer.weight)
        if not (op := program.op(layer.calls[0].name)).args[2]
        if op.args[0].name in program.activations
    }
    seen, tensors, centred = defaultdict(list), dict[str, Tensor](), []
    for name, value in counted_values(program, tied, sample):
        seen[name].append(value.flatten(0, -2))
    for name, parts in seen.items():
        (op, layer), sizes = tied[name], (rows := torch.cat(parts)).abs().amax(0)
        if sizes.max() > _OUTLIER * sizes.median():
            weight = program.tensors[layer.weight].movedim(layer.layout.filter_axis, 0)
            tensors |= {f"{op.name}:mean": (mean := rows.mean(0)), f"{op.name}:bias": weight @ mean}
            centred.append(op.name)
    return with_centring(program, centred).with_tensors(tensors), tuple(centred)


def _mean(batches: Sequence[_Channels]) -> _Channels:
    parts = zip(*((x.low, x.high, x.power) for x in batches), strict=True)
    return _Channels(*(torch.stack(part).mean(0) for part in parts))


def _owned_by(layers: Sequence[Layer], value: str, program: Program) -> bool:
    """Whether these are all the matrices that read the value, and their weights serve no other."""
    products = {op.name for op in program.users[value] if op.kind in MATRIX_PRODUCTS}
    alone = all(program.only_user(layer.weight) for layer in layers)
    return alone and products == {layer.calls[0].name for layer in layers}
