"""Numbers that say what kind of layer this is, and where a channel set lies among the layers."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from graphs.channels.coupling import PINNED, Coupling, Site, collect
from graphs.ir.kinds import NORMS, REDUCTIONS
from graphs.ir.layers import weight_layout
from graphs.ir.program import Op, Program

LAYER_FEATURES = ("layer", "spatial", "depthwise", "widening", "normalised", "summed", "depth")
PLACE_FEATURES = (
    *("writers", "readers", "copies", "relative width", "shares a norm", "attended"),
    *("first depth", "last depth"),
)


def weighted_layers(program: Program, coupling: Coupling) -> list[Op]:
    named = {site.op.name for site in (*coupling.writers, *coupling.readers)}
    return [op for op in program.ops if op.name in named or weight_layout(op, program)]


def layer_features(program: Program, layers: Sequence[Op]) -> Tensor:
    """(len(layers), len(LAYER_FEATURES))."""

    def describe(index: int, op: Op) -> list[float]:
        spatial = depthwise = widening = 0.0
        if layout := weight_layout(op, program):
            shape = program.example(op.args[1]).shape
            spatial, depthwise = math.prod(shape[2:]) > 1, layout.groups > 1
            outputs, inputs = (
                program.example(value).shape[layout.channel_axis]
                for value in (program.examples[op.name], op.args[0])
            )
            widening = max(-2, min(2, math.log(outputs / inputs)))
        following, name = list[str](), op.name
        while len(following) < 3 and (user := program.only_user(name)):
            if weight_layout(user, program):
                break
            following.append(user.kind)
            name = user.name
        normalised, summed = "batch_norm" in following, "add" in following
        return [1, spatial, depthwise, widening, normalised, summed, 2 * index / len(layers) - 1]

    rows = [describe(index, op) for index, op in enumerate(layers)]
    return torch.tensor(rows, dtype=torch.float32).reshape(-1, len(LAYER_FEATURES))


def place_features(program: Program, coupling: Coupling) -> Tensor:
    """(S, len(PLACE_FEATURES)). They are alike within a family, and do not grow with a network."""

    def indices(sites: Iterable[Site]) -> Tensor:
        counts = (collect(torch.ones(len(x.sets)), x.sets, coupling.count) for x in sites)
        return sum(counts, torch.zeros(coupling.count))

    def places(sites: Iterable[Site]) -> Tensor:
        counts = (indices([site]).clamp(max=1) for site in sites)
        return sum(counts, torch.zeros(coupling.count))

    layers = weighted_layers(program, coupling)
    depths = {op.name: 2 * index / len(layers) - 1 for index, op in enumerate(layers)}
    first, last = torch.ones(coupling.count), -torch.ones(coupling.count)
    for site in (*coupling.writers, *coupling.readers):
        sets = site.sets[site.sets != PINNED]
        first[sets] = first[sets].clamp(max=depths[site.op.name])
        last[sets] = last[sets].clamp(min=depths[site.op.name])
    writers = places(coupling.writers).clamp_min(1)
    copies = indices(coupling.writers).clamp_min(1) / writers
    sizes = torch.tensor([len(sets) for sets in coupling.families])
    widths = (sizes[coupling.family_of] * copies).log()
    usual = widths[torch.stack([sets[0] for sets in coupling.families])].median()
    averaging = NORMS | REDUCTIONS
    columns = [
        writers.log().clamp(max=2),
        places(coupling.readers).clamp_min(1).log().clamp(max=2),
        copies.log().clamp(max=2.5) / 2,
        (widths - usual).clamp(-2, 2),
        places(x for x in coupling.mixers if x.op.kind in averaging).clamp(max=1),
        places(x for x in coupling.mixers if x.op.kind not in averaging).clamp(max=1),
        first,
        last,
    ]
    return torch.stack(columns, 1)
