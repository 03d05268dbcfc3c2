"""What the calibration sample shows about each channel set."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graphs.coupling import PINNED, Coupling, Site, collect
from graphs.gating import gated_sites, operand_of, run_gated
from graphs.program import Op, Program
from graphs.runner import run
from graphs.tracing import explain
from trainloop import (
    DISTILLATION_TEMPERATURE,
    Batch,
    InputError,
    Loss,
    class_logits,
    float_outputs,
    track,
    user_loss,
)

NEIGHBOURS = 4
_ROWS_PER_BATCH = 1024
# Correlations are found within blocks of this many sets, which bounds their memory.
_BLOCK = 1024


@dataclass(frozen=True)
class ChannelStatistics:
    """Each tensor is (S,), but for `neighbours` (2, E): pairs of strongly correlated sets.

    Activations are taken where layers read them. `fisher` is the expected square of the
    distillation loss's gradient with respect to a gate on the set, which is proportional to the
    loss that removing the set causes, to second order. `redundancy` is the strongest absolute
    correlation with another set.
    """

    fisher: Tensor
    mean: Tensor
    deviation: Tensor
    active: Tensor
    redundancy: Tensor
    neighbours: Tensor


def measure_channels(
    program: Program, coupling: Coupling, sample: Sequence[Batch], loss: Loss | None = None
) -> ChannelStatistics:
    """One forward and one backward pass over the sample. Uses torch's seed.

    The Fisher information is that of `loss` if there is one. Otherwise it needs no labels.
    """
    moments = {site.op: _Moments(site) for site in coupling.readers if site.is_prunable}
    fisher = torch.zeros(coupling.count)
    for batch in track(sample, "measuring channels"):
        fisher += _gate_gradients(program, coupling, moments, batch, loss).square().sum(0)
    if not fisher.isfinite().all():
        raise InputError("The network gives NaN or infinity on the calibration data.")

    totals = torch.zeros(5, coupling.count)
    pairs = [torch.empty(2, 0, dtype=torch.long)]
    for reader in moments.values():
        for block in reader.blocks:
            values, neighbours = block.summarise()
            totals[:, block.sets] += torch.cat([values, torch.ones(1, len(block.sets))])
            pairs.append(neighbours)
    mean, deviation, active, redundancy = totals[:4] / totals[4].clamp_min(1)
    fisher /= sum(len(batch) for batch in sample)
    return ChannelStatistics(fisher, mean, deviation, active, redundancy, torch.cat(pairs, 1))


class _Block:
    """Running first and second moments of some sets' activations."""

    def __init__(self, sets: Tensor) -> None:
        self.sets = sets
        self.rows = 0
        self.sums = torch.zeros(len(sets))
        self.active = torch.zeros(len(sets))
        self.products = torch.zeros(len(sets), len(sets))

    def add(self, values: Tensor) -> None:
        self.rows += len(values)
        self.sums += values.sum(0).cpu()
        self.active += (values > 0).sum(0).cpu()
        self.products += (values.T @ values).cpu()

    def summarise(self) -> tuple[Tensor, Tensor]:
        """Mean, deviation, active fraction and redundancy (4, n), and correlated pairs (2, E)."""
        mean = self.sums / self.rows
        covariance = self.products / self.rows - mean.outer(mean)
        deviation = covariance.diagonal().clamp_min(0).sqrt()
        correlation = (covariance / deviation.outer(deviation).clamp_min(1e-12)).abs().clamp_max(1)
        strength, index = correlation.fill_diagonal_(0).topk(min(NEIGHBOURS, len(self.sets)))
        pairs = torch.stack([self.sets[index], self.sets[:, None].expand_as(index)])
        values = torch.stack([mean, deviation, self.active / self.rows, strength[:, 0]])
        return values, pairs[:, strength > 0]


class _Moments:
    """The activations that one layer reads."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.sets = site.sets[site.sets != PINNED].unique()
        self.blocks = [_Block(sets) for sets in self.sets.split(_BLOCK)]
        local = torch.searchsorted(self.sets, site.sets)
        self.local_sets = torch.where(site.sets == PINNED, PINNED, local)
        self.copies = collect(torch.ones(len(local)), self.local_sets, len(self.sets))

    def add(self, activations: Tensor) -> None:
        rows = activations.movedim(self.site.axis, -1).reshape(-1, len(self.site.sets))
        rows = rows[torch.randperm(len(rows))[:_ROWS_PER_BATCH]]
        values = collect(rows, self.local_sets, len(self.sets)) / self.copies.to(rows.device)
        for block, part in zip(self.blocks, values.split(_BLOCK, 1), strict=True):
            block.add(part)


@torch.enable_grad()
def _gate_gradients(
    program: Program,
    coupling: Coupling,
    moments: dict[Op, _Moments],
    batch: Batch,
    loss: Loss | None,
) -> Tensor:
    """Each sample's gradient (N, S) with respect to a gate on each set. Also feeds `moments`."""
    sites = gated_sites(coupling)
    gates: list[tuple[Site, Tensor]] = []

    def attach_gates(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.name not in sites:
            return op.target(*args, **kwargs)
        if op in moments:
            moments[op].add(args[0].detach())
        for site in sites[op.name]:
            x = operand_of(site, op, args)
            # Where samples have no axis of their own they share a gate. Their random directions
            # are independent, so the square of the summed gradient has the same expectation.
            per_sample = site.operand in program.activations and len(x) == len(batch)
            own_axes = (0, site.axis) if per_sample else (site.axis,)
            shape = [size if index in own_axes else 1 for index, size in enumerate(x.shape)]
            gates.append((site, x.new_ones(shape, requires_grad=True)))
        return run_gated(op, args, kwargs, gates[-len(sites[op.name]) :])

    output = run(program, batch, attach_gates)
    if loss:
        projection = len(batch) * user_loss(loss, output, batch.to(gates[0][1].device).target)
    else:
        projection = _random_projection(output, batch.target)
    total = torch.zeros(len(batch), coupling.count)
    if not projection.requires_grad:
        return total
    try:
        gradients = torch.autograd.grad(projection, [g for _, g in gates], materialize_grads=True)
    except RuntimeError as error:
        raise InputError(
            f"The network has no gradient: {explain(error)}. The scorer 'l2' needs none."
        ) from error
    for (site, _), gradient in zip(gates, gradients, strict=True):
        rows = collect(gradient.reshape(-1, len(site.sets)).cpu(), site.sets, coupling.count)
        total[: len(rows)] += rows
    return total


def _random_projection(output: Any, target: Any) -> Tensor:
    """The outputs along a random direction whose covariance is the distillation loss's Hessian.

    For a classifier that is diag(p) - p p^T, with p the softened probabilities.
    """
    logits = class_logits(output, target)
    if logits is None:
        terms = [
            (x * torch.randn_like(x)).sum() / x.detach().norm().clamp_min(1e-12)
            for x in float_outputs(output)
        ]
        return torch.stack(terms).sum()
    probabilities = (logits.detach() / DISTILLATION_TEMPERATURE).softmax(1)
    noise = probabilities.sqrt() * torch.randn_like(probabilities)
    return (logits * (noise - probabilities * noise.sum(1, keepdim=True))).sum()
