"""What the stored tensors alone say of each channel set. Nothing here runs the network."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from graphs.channels.coupling import PINNED, Coupling, Site, collect, spread
from graphs.ir.kinds import NORMS
from graphs.ir.layers import batch_norm_scale, weight_layout
from graphs.ir.program import Op, Program
from graphs.pyg.structure import PLACE_FEATURES, place_features
from pruning.methods.channels.magnitudes import mean_over, slices
from pruning.search.scores import floored_log

_OF_FILTERS = ("filter energy", "scaled filter energy", "novelty")
_OF_READERS = ("reader energy", "reach", "reader novelty")
_RELATIVE = (*_OF_FILTERS, *_OF_READERS, "gain", "variance", "estimate")
WEIGHT_FEATURES = (
    *_RELATIVE,
    *(f"rank of {name}" for name in _RELATIVE),
    *("likeness", "bias", "filter tails", "filter sum", "inputs per filter", "reader tails"),
    *("offset", "stored mean", "has a norm", "family's novelty", *PLACE_FEATURES),
)
_LIKE_FILTERS, _STRONG_READERS = 3, 3
# Likeness is quadratic in a layer's width, and novelty cubic.
_MOST_FILTERS, _MOST_COLUMNS = 512, 768
_RIDGE = 0.03


def weight_features(program: Program, coupling: Coupling) -> tuple[Tensor, Tensor, Tensor]:
    """The features (S, len(WEIGHT_FEATURES)), the logarithm (S,) of a plain estimate of each set's
    worth, and directed links (2, E) to a set from filters like its own and from those that read it
    most. The estimate is the set's share of each reader's weights, with the norms folded in.
    """
    count, links = coupling.count, [torch.empty(2, 0, dtype=torch.long)]
    norms, shares = _norm_features(program, coupling), torch.zeros(coupling.count)

    def link(sources: Tensor, site: Site) -> None:
        links.append(torch.stack([sources, site.sets[:, None].expand_as(sources)]).flatten(1))

    def of_writer(site: Site) -> Tensor:
        filters, scale = slices(program, site, True).float(), _output_scale(program, site.op)
        energy, (novelty, likeness, alike) = filters.square().sum(1), _likeness(filters)
        link(site.sets[alike], site)
        size = energy.sqrt().clamp_min(1e-12)
        columns = [
            *(_relative(energy), _relative(energy * scale.square()), novelty, 2 * likeness - 1),
            (_bias(program, site.op) / size).clamp(-2, 2),
            *(_tails(filters), (filters.sum(1) / size).asinh()),
            torch.full_like(size, math.log(filters.shape[1] / len(filters)) / 2),
        ]
        return torch.stack(columns)

    def of_reader(site: Site) -> Tensor:
        columns = slices(program, site, False).float()
        reach = energy = columns.square().sum(1)
        layout, weight = weight_layout(site.op, program), site.op.args[1].name
        if layout and layout.groups == 1 and weight in program.tensors:
            filters = program.tensors[weight].shape[layout.filter_axis]
            each = columns.square().unflatten(1, (filters, -1)).sum(2)
            reach = each.mul_(_output_scale(program, site.op).square()).sum(1)
            if (outputs := coupling.axes.get(weight, {}).get(layout.filter_axis)) is not None:
                link(outputs[each.topk(min(_STRONG_READERS, filters)).indices], site)
        # Without a norm to fix a channel's size, its filter does.
        sizes = torch.where(norms[-1] > 0, norms[0], written[1]).exp()
        share = F.normalize(reach * spread(sizes, site.sets, 1), p=1, dim=0, eps=1e-30)
        shares.add_(collect(share, site.sets, count))
        described = _relative(energy), _relative(reach), _likeness(columns)[0], _tails(columns)
        return torch.stack(described)

    writers, readers = (
        [x for x in own if x.is_prunable] for own in (coupling.writers, coupling.readers)
    )
    written = mean_over(writers, count, of_writer).expand(8, -1)
    read = mean_over(readers, count, of_reader).expand(4, -1)
    estimate = floored_log(shares.nan_to_num(0, 0, 0))
    values = torch.cat([written[:3], read[:3], norms[:2], estimate[None]]).nan_to_num(0, 0, 0)
    ranks, novelty = torch.zeros_like(values), torch.zeros(1, count)
    for sets in coupling.families:
        own, novelty[:, sets] = values[:, sets], written[2, sets].mean()
        places = (torch.searchsorted(own.sort().values, own, side=x) for x in ("left", "right"))
        ranks[:, sets] = sum(places) / len(sets) - 1
        values[:, sets] = own - own.median(1, keepdim=True).values
    rows = torch.cat([values, ranks, written[3:], read[3:], norms[2:], novelty])
    features = torch.cat([rows.T, place_features(program, coupling)], 1)
    pairs = torch.cat(links, 1)
    pairs = pairs[:, (pairs != PINNED).all(0) & (pairs[0] != pairs[1])]
    distinct = (pairs[0] * count + pairs[1]).unique()
    pairs = torch.stack([distinct // count, distinct % count])
    return features.nan_to_num(0, 0, 0).clamp(-4, 4), estimate, pairs


def _relative(energies: Tensor) -> Tensor:
    return (energies / energies.mean().clamp_min(1e-30) + 1e-4).log()


def _tails(rows: Tensor) -> Tensor:
    """The logarithm of each row's kurtosis, over a normal distribution's."""
    squares = F.normalize(rows, dim=1).square_()
    return (squares.square_().sum(1) * rows.shape[1] / 3 + 1e-2).log()


def _likeness(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For rows (C, n): the logarithm (C,) of the share of each that the others do not span, its
    greatest cosine (C,) with another, and the indices (C, k) of the most alike."""
    some = rows[:, :: math.ceil(rows.shape[1] / _MOST_COLUMNS)]
    directions, parts = F.normalize(some.nan_to_num(0, 0, 0), dim=1), []
    for block in torch.arange(len(rows)).tensor_split(math.ceil(len(rows) / _MOST_FILTERS)):
        cosines = directions[block] @ directions[block].T
        lower = torch.linalg.cholesky_ex(cosines + _RIDGE * torch.eye(len(block))).L
        novelty = -torch.cholesky_inverse(lower).diagonal().log()
        best, alike = cosines.fill_diagonal_(0).abs().topk(min(_LIKE_FILTERS, len(block)))
        parts.append((novelty, best[:, 0], block[alike]))
    novelty, likeness, alike = (torch.cat(own) for own in zip(*parts, strict=True))
    return novelty, likeness, alike


def _bias(program: Program, op: Op) -> Tensor:
    """(C,) or (1,)."""
    bias = op.args[2] if weight_layout(op, program) else None
    return program.tensors.get(getattr(bias, "name", ""), torch.zeros(1)).cpu().flatten()


def _output_scale(program: Program, op: Op) -> Tensor:
    """(C,) or (1,): what a batch norm straight after the layer multiplies its channels by."""
    user, layout = program.only_user(op.name), weight_layout(op, program)
    is_on_channels = layout and program.examples[op.name].ndim + layout.channel_axis == 1
    scale = batch_norm_scale(user, program) if user and is_on_channels else None
    return torch.ones(1) if scale is None else scale.cpu().float()


def _norm_features(program: Program, coupling: Coupling) -> Tensor:
    """(5, S), as means over the norms that a set passes: the logarithms of gamma^2 and of the
    stored variance, each over the layer's mean; beta / |gamma|; the stored mean over its deviation;
    and whether there is such a norm."""
    total = torch.zeros(5, coupling.count)
    for sets, stored in _norms(program, coupling):
        gamma, zeros = stored["weight"], torch.zeros(len(sets))
        variance = stored.get("running_var", zeros + 1)
        columns = [
            *(_relative(gamma.square()), _relative(variance)),
            (stored.get("bias", zeros) / gamma.abs().clamp_min(1e-8)).clamp(-3, 3),
            (stored.get("running_mean", zeros) / variance.sqrt().clamp_min(1e-8)).asinh(),
            zeros + 1,
        ]
        total += collect(torch.stack(columns), sets, coupling.count)
    return total / total[-1].clamp_min(1)


def _norms(program: Program, coupling: Coupling) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
    """Each one's sets and stored vectors. A product with a vector counts, as in an RMS norm."""
    for op in program.ops:
        names = {}
        if op.kind in NORMS:
            roles = ("weight", "bias", "running_mean", "running_var")
            names = {role: getattr(op.argument(role), "name", "") for role in roles}
        elif op.kind == "mul":
            names["weight"] = next((name for name in op.reads if name in program.tensors), "")
        axes = list(coupling.axes.get(names.get("weight", ""), {}).values())
        stored = {role: program.tensors[x] for role, x in names.items() if x in program.tensors}
        if len(axes) == 1 and "weight" in stored and stored["weight"].numel() == len(axes[0]):
            yield axes[0], {role: x.cpu().float().flatten() for role, x in stored.items()}
