"""What the calibration sample shows about each channel set."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from graphs.channels.coupling import Coupling, Site, collect
from graphs.channels.gating import gated_sites, operand_of, run_gated
from graphs.ir.kinds import MATRIX_PRODUCTS
from graphs.ir.padding import holds_flattened_samples, real_rows
from graphs.ir.program import Op, Program
from graphs.ir.runner import run
from mlbase.batches import Batch
from mlbase.errors import InputError, explain
from mlbase.progress import track
from mlbase.tasks.metrics import Loss, task_of_output, user_loss
from mlbase.tasks.task import Task
from pruning.methods.channels.moments import Moments
from pruning.methods.channels.shrinkage import FOLDS, shrink

# The gates of a set: on all of it, on its residual, and on its residual and what that predicts.
_PLAIN, _RESIDUAL, _CHAINED = _GATES = (0, 1, 2)
_SKETCH_ROWS = 256


@dataclass(frozen=True)
class ChannelStatistics:
    """Each tensor is (S,), but for `neighbours` (2, E): pairs of strongly correlated sets.

    Activations are taken where layers read them. `fisher` is the expected square of the loss's
    gradient with respect to a gate on the set, which is proportional to the loss that removing
    the set causes, to second order. `residual_fisher` is the same for a gate on only that part of
    the set which more important sets cannot predict, and so which refit cannot restore. Both
    are corrected for the luck of the sample, by `shrink`.
    `redundancy` is the strongest absolute correlation with another set.

    `chained_fisher` is for a set that goes after the less important ones, and so can no longer
    stand in for them. `joint_fisher` (3, S) is for one gate on a set and on all those of its family
    with less `residual_fisher`, whose effects may add up or cancel: plain, residual and chained.
    """

    fisher: Tensor
    residual_fisher: Tensor
    mean: Tensor
    deviation: Tensor
    active: Tensor
    redundancy: Tensor
    neighbours: Tensor
    chained_fisher: Tensor = field(default_factory=lambda: torch.empty(0))
    joint_fisher: Tensor = field(default_factory=lambda: torch.empty(3, 0))


def measure_channels(
    program: Program,
    coupling: Coupling,
    sample: Sequence[Batch],
    loss: Loss | None = None,
    task: Task | None = None,
    *,
    bfloat16: bool = False,
) -> ChannelStatistics:
    """One and a half passes, forward and backward, over the sample. Uses torch's seed.

    The Fisher information is that of `loss` if there is one, and else of the task's distance.
    With `bfloat16`, matrices are multiplied in that, whose noise is far below the sample's.
    """
    moments = {site.op: Moments(site) for site in coupling.readers if site.is_prunable}
    task = task or task_of_output(run(program, sample[0]), sample[0].target)
    probe = _Probe(program, coupling, moments, loss, task, bfloat16)
    first_half = sample[: math.ceil(len(sample) / 2)]
    first = probe.fisher(track(first_half, "measuring channels"), with_residuals=False)[0][_PLAIN]

    totals = torch.zeros(5, coupling.count)
    pairs = [torch.empty(2, 0, dtype=torch.long)]
    for reader in moments.values():
        for block in reader.blocks:
            sets, values, neighbours = block.summarise(first.sum(0))
            totals[:, sets] += torch.cat([values, torch.ones(1, len(sets))])
            pairs.append(neighbours)
    mean, deviation, active, redundancy = totals[:4] / totals[4].clamp_min(1)

    folds, sketch = probe.fisher(track(sample, "measuring redundancy"), with_residuals=True)
    folds[_PLAIN] = (first + 2 * folds[_PLAIN]) / 3
    fisher, residual, chained = (shrink(own, coupling.families) for own in folds)
    joint = torch.zeros(len(_GATES), coupling.count)
    for sets in coupling.families:
        order = sets[residual[sets].argsort(stable=True)]
        joint[:, order] = sketch[..., order].cumsum(2).square().sum(1)
    return ChannelStatistics(
        fisher, residual, mean, deviation, active, redundancy, torch.cat(pairs, 1), chained, joint
    )


class _Probe:
    """Runs batches with a gate of its own for each sample at each site."""

    def __init__(
        self,
        program: Program,
        coupling: Coupling,
        moments: dict[Op, Moments],
        loss: Loss | None,
        task: Task,
        bfloat16: bool,
    ) -> None:
        self.bfloat16 = bfloat16
        self.program, self.moments, self.loss, self.task = program, moments, loss, task
        self.count, self.sites = coupling.count, gated_sites(coupling)
        # Refit cannot change an output layer whose weight is the embedding table.
        self.restored = {
            op
            for op in moments
            if all(x.kind != "embedding" for x in program.users[op.args[1].name])
        }

    def fisher(self, batches: Iterable[Batch], *, with_residuals: bool) -> tuple[Tensor, Tensor]:
        """(3, FOLDS, S): for each gate, parts from disjoint samples that sum to the mean. Then a
        sketch (3, rows, S) of the gradients, whose Gram matrix estimates the whole Fisher matrix.

        Without residuals, this feeds the moments that give them.
        """
        total, sketch = (torch.zeros(len(_GATES), n, self.count) for n in (FOLDS, _SKETCH_ROWS))
        samples, generator = 0, torch.Generator().manual_seed(0)
        for index, batch in enumerate(batches):
            gradients = self._gradients(batch, with_residuals)
            # A gate that a batch shares lies in its first row, so that row's fold must rotate.
            rows = index + torch.arange(len(batch))
            total.index_add_(1, rows % FOLDS, gradients.square())
            signs = torch.randn(len(batch), 1, generator=generator).sign()
            sketch.index_add_(1, (samples + rows) % _SKETCH_ROWS, gradients * signs)
            samples += len(batch)
        if not total.isfinite().all():
            raise InputError("The network gives NaN or infinity on the calibration data.")
        return total / samples, sketch / math.sqrt(samples)

    @torch.enable_grad()
    def _gradients(self, batch: Batch, with_residuals: bool) -> Tensor:
        """(3, N, S): each sample's gradients with respect to each set's gates."""
        gates: list[tuple[Site, Tensor, tuple[int, ...]]] = []

        def attach_gates(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if self.bfloat16 and op.kind in MATRIX_PRODUCTS:
                return gated(op, replace(op, target=partial(_in_bfloat16, op.target)), args, kwargs)
            return gated(op, op, args, kwargs)

        def gated(op: Op, called: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if op.name not in self.sites:
                return called.target(*args, **kwargs)
            placed = []
            for site in self.sites[op.name]:
                x = operand_of(site, op, args)
                gate = self._gate(site, x, batch)
                placed.append((site, _for_each_row(gate, site, x)))
                gates.append((site, gate, (_PLAIN,) if op in self.restored else _GATES))
            if op in self.restored and with_residuals:
                shifts = [torch.zeros_like(gate, requires_grad=True) for _ in _GATES[1:]]
                gates.extend([(site, shifts[0], (_RESIDUAL,)), (site, shifts[1], (_CHAINED,))])
                alone, chained = (_for_each_row(shift, site, x) for shift in shifts)
                residual = self.moments[op].unpredictable(args[0].detach())
                shifted = torch.addcmul(args[0], residual, alone)
                args = (self.moments[op].passing_on(shifted, residual * chained), *args[1:])
            elif op in self.moments and not with_residuals:
                real = real_rows(
                    self.program, batch, site.operand, site.axis, args[0].movedim(site.axis, -1)
                )
                self.moments[op].add(args[0].detach(), real)
            return run_gated(called, args, kwargs, placed)

        output = run(self.program, batch, attach_gates)
        total = torch.zeros(len(_GATES), len(batch), self.count)
        if not gates:
            return total
        if self.loss:
            target = batch.to(gates[0][1].device).target
            projection = len(batch) * user_loss(self.loss, output, target)
        else:
            projection = self.task.projection(output, batch)
        if not projection.isfinite():
            raise InputError("The network gives NaN or infinity on the calibration data.")
        if not projection.requires_grad:
            return total
        try:
            leaves = [gate for _, gate, _ in gates]
            gradients = torch.autograd.grad(projection, leaves, materialize_grads=True)
        except RuntimeError as error:
            raise InputError(
                f"The network has no gradient: {explain(error)}. The scorers 'gnn-weights' and "
                "'l2' need none."
            ) from error
        for (site, _, kinds), gradient in zip(gates, gradients, strict=True):
            rows = collect(gradient.reshape(-1, len(site.sets)).cpu(), site.sets, self.count)
            total[list(kinds), : len(rows)] += rows
        return total

    def _gate(self, site: Site, x: Tensor, batch: Batch) -> Tensor:
        # Where samples have no axis of their own they share a gate. Their random directions
        # are independent, so the square of the summed gradient has the same expectation.
        shape = [size if index == site.axis else 1 for index, size in enumerate(x.shape)]
        if site.operand in self.program.activations:
            by_rows = batch.layout.is_whole or holds_flattened_samples(self.program, site.operand)
            axes = (1, 0) if batch.sample_axes[0] == 1 else (0,)
            own = (a for a in axes if a < site.axis and x.shape[a] == len(batch))
            if (axis := next(own, 0 if site.axis and by_rows else None)) is not None:
                shape[axis] = len(batch)
        return x.new_ones(shape, requires_grad=True)


def _in_bfloat16(product: Callable[..., Tensor], *operands: Tensor | None) -> Tensor:
    return product(*(x if x is None else x.bfloat16() for x in operands)).float()


def _for_each_row(gate: Tensor, site: Site, x: Tensor) -> Tensor:
    """From a gate for each sample, where `x` has several rows for each. Graphs of unlike sizes
    get equal shares of the rows, which is near enough."""
    if site.axis and len(gate) not in (1, len(x)):
        gate = gate[torch.arange(len(x)) * len(gate) // max(1, len(x))]
    if not x.detach().sum().isfinite():
        # A position that the network masks later gives 0 times NaN, which must stay out of the sum.
        gate = gate.expand_as(x)
        gate.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))
    return gate
