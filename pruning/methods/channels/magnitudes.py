"""The weights that write and read each channel set."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from graphs.channels.coupling import Coupling, Site, collect
from graphs.ir.layers import weight_layout
from graphs.ir.program import Program


def relative_norms(program: Program, coupling: Coupling) -> tuple[Tensor, Tensor]:
    """The L2 norms (S,) of the weights that write and that read each set, over the layer's mean."""

    def relative(site: Site, written: bool) -> Tensor:
        norms = slices(program, site, written).norm(dim=1)
        return norms / norms.mean().clamp_min(1e-12)

    return (
        mean_over(coupling.writers, coupling.count, lambda site: relative(site, True)),
        mean_over(coupling.readers, coupling.count, lambda site: relative(site, False)),
    )


def slices(program: Program, site: Site, written: bool) -> Tensor:
    """(C, n): the weights that write, or that read, each of the site's C channels."""
    layout = weight_layout(site.op, program)
    weight = program.tensors.get(site.operand if written else site.op.args[1].name)
    if weight is None:
        # A weight that forward computes has no stored values, so its channels look alike.
        return torch.ones(len(site.sets), 1)
    if layout is None:
        return weight.cpu().movedim(site.axis, 0).reshape(len(site.sets), -1)
    if written == layout.transposed:
        weight = weight.unflatten(0, (layout.groups, -1)).transpose(1, 2).flatten(0, 1)
    return weight.cpu().flatten(1)


def mean_over(sites: Iterable[Site], count: int, measure: Callable[[Site], Tensor]) -> Tensor:
    """Average a per-index measure (..., C) over all the indices of each set, to (..., S)."""
    total, indices = torch.zeros(count), torch.zeros(count)
    for site in sites:
        total = total + collect(measure(site), site.sets, count)
        indices += collect(torch.ones(len(site.sets)), site.sets, count)
    return total / indices.clamp_min(1)
