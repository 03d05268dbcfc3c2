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
from graphs.ir.padding import holds_flattened_samples
from graphs.ir.program import Op
from graphs.ir.runner import run
from mlbase.batches import Batch
from mlbase.errors import InputError, explain
from mlbase.progress import track
from mlbase.tasks.user_loss import Loss, user_loss
from pruning.core.calibration import Activation, Calibration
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
    calibration: Calibration,
    coupling: Coupling,
    sample: Sequence[Batch],
    loss: Loss | None = None,
    *,
    bfloat16: bool = False,
    chained: bool = False,
) -> ChannelStatistics:
    """One pass and a third, forward and backward, over this part of the sample. Uses torch's seed.

    The Fisher information is that of `loss` if there is one, and else of the task's distance. The
    chained and joint kinds are measured only if asked for. With `bfloat16`, matrices are
    multiplied in that, whose noise is far below the sample's.
    """
    probe = _Probe(calibration, coupling, loss, bfloat16, chained)
    first = probe.fisher(track(sample[: math.ceil(len(sample) / 3)], "measuring channels"))[0][
        _PLAIN
    ]
    examples = calibration.program.examples
    values = {
        x.op: (x, Activation(x.operand, x.axis - examples[x.operand].ndim))
        for x in coupling.readers
        if x.is_prunable
    }
    calibration.expect(value for _, value in values.values())
    totals, pairs = torch.zeros(5, coupling.count), [torch.empty(2, 0, dtype=torch.long)]
    for site, value in track(values.values(), "measuring what layers read"):
        if (key := (site.operand, site.axis)) not in probe.moments:
            probe.moments[key] = Moments(site, calibration.covariance(value), first.sum(0))
        for sets, summary, neighbours in (block.summary for block in probe.moments[key].blocks):
            totals[:, sets] += torch.cat([summary, torch.ones(1, len(sets))])
            pairs.append(neighbours)
    mean, deviation, active, redundancy = totals[:4] / totals[4].clamp_min(1)
    folds, sketch = probe.fisher(track(sample, "measuring redundancy"))
    folds[_PLAIN] = (first + 3 * folds[_PLAIN]) / 4
    fisher, residual = (shrink(folds[gate], coupling.families) for gate in (_PLAIN, _RESIDUAL))
    found = ChannelStatistics(
        fisher, residual, mean, deviation, active, redundancy, torch.cat(pairs, 1)
    )
    if not chained:
        return found
    joint = torch.zeros(len(_GATES), coupling.count)
    for sets in coupling.families:
        order = sets[residual[sets].argsort(stable=True)]
        joint[:, order] = sketch[..., order].cumsum(2).square().sum(1)
    return replace(
        found, chained_fisher=shrink(folds[_CHAINED], coupling.families), joint_fisher=joint
    )


class _Probe:
    """Runs batches with a gate of its own for each sample at each site.

    A layer is linear in what it reads, so there the gate is only imagined: its gradient is the sum
    of x g, for the input x and its gradient g. Once there are `moments`, so is the residual's.
    """

    def __init__(
        self,
        calibration: Calibration,
        coupling: Coupling,
        loss: Loss | None,
        bfloat16: bool,
        chained: bool,
    ) -> None:
        program, self.task = calibration.program, calibration.task
        self.loss, self.bfloat16, self.chained = loss, bfloat16, chained
        self.count, self.moments = coupling.count, dict[tuple[str, int], Moments]()
        self.readers = {site.op.name: site for site in coupling.readers if site.is_prunable}
        self.mixers = gated_sites(replace(coupling, readers=()))
        matrices = (
            x.args[1]
            for x in program.ops
            if x.kind in MATRIX_PRODUCTS and program.owns(x, x.args[1])
        )
        self.program = program.with_tensors(
            {x.name: program.tensors[x.name].bfloat16() for x in matrices if bfloat16}
        )

    def fisher(self, batches: Iterable[Batch]) -> tuple[Tensor, Tensor]:
        """(3, FOLDS, S): for each gate, parts from disjoint samples that sum to the mean. Then a
        sketch (3, rows, S) of the gradients, whose Gram matrix estimates the whole Fisher matrix.
        """
        total, sketch = (
            torch.zeros(len(_GATES), n, self.count)
            for n in (FOLDS, _SKETCH_ROWS if self.chained else 1)
        )
        samples, generator = 0, torch.Generator().manual_seed(0)
        for index, batch in enumerate(batches):
            gradients = self._gradients(batch)
            # A gate that a batch shares lies in its first row, so that row's fold must rotate.
            rows = index + torch.arange(len(batch))
            total.index_add_(1, rows % FOLDS, gradients.square())
            signs = torch.randn(len(batch), 1, generator=generator).sign()
            sketch.index_add_(1, (samples + rows) % sketch.shape[1], gradients * signs)
            samples += len(batch)
        if not total.isfinite().all():
            raise InputError("The network gives NaN or infinity on the calibration data.")
        return total / samples, sketch / math.sqrt(samples)

    @torch.enable_grad()
    def _gradients(self, batch: Batch) -> Tensor:
        """(3, N, S): each sample's gradients with respect to each set's gates."""
        total, leaves = torch.zeros(len(_GATES), len(batch), self.count), list[Tensor]()
        watched: dict[tuple[str, int, bool], Tensor] = {}

        def add(site: Site, gates: Sequence[int], shape: Sequence[int], terms: Tensor) -> None:
            if not (rows := terms.sum_to_size(*shape)).sum().isfinite():
                # A position that the network masks later gives 0 times NaN.
                rows = terms.nan_to_num(0, 0, 0).sum_to_size(*shape)
            rows = rows.reshape(-1, len(site.sets)).cpu()
            # Graphs of unlike sizes get equal shares of the rows, which is near enough.
            owners = torch.arange(len(rows)) * len(batch) // max(1, len(rows))
            summed = torch.zeros(len(batch), len(site.sets)).index_add_(0, owners, rows)
            total[list(gates)] += collect(summed, site.sets, self.count)

        def watch(site: Site, x: Tensor, restored: bool) -> Tensor:
            shape, moments = (
                self._gate_shape(site, x, batch),
                self.moments.get((site.operand, site.axis)),
            )
            value = x.detach()

            def hear(gradient: Tensor) -> None:
                add(site, [_PLAIN] if restored else _GATES, shape, value * gradient)
                if not (restored and moments):
                    return
                own, slope = (y.movedim(site.axis, -1) for y in (value, gradient))
                residual = moments.unpredictable(own)
                add(site, [_RESIDUAL], shape, (residual * slope).movedim(-1, site.axis))
                if self.chained:
                    passed_on = residual * moments.passed_on(slope)
                    add(site, [_CHAINED], shape, passed_on.movedim(-1, site.axis))

            if not x.requires_grad:
                leaves.append(x := x.detach().requires_grad_())
            (x := x.view_as(x)).register_hook(hear)
            return x

        def gate(site: Site, x: Tensor) -> Tensor:
            shape = self._gate_shape(site, x, batch)
            leaves.append(
                x.new_ones(shape if x.detach().sum().isfinite() else x.shape, requires_grad=True)
            )
            (own := leaves[-1].view_as(leaves[-1])).register_hook(partial(add, site, _GATES, shape))
            return own

        def call(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if site := self.readers.get(op.name):
                # Refit cannot change an output layer whose weight is the embedding table.
                restored = all(x.kind != "embedding" for x in self.program.users[op.args[1].name])
                if (key := (site.operand, site.axis, restored)) not in watched:
                    watched[key] = watch(site, args[0], restored)
                args = (watched[key], *args[1:])
            placed = [(x, gate(x, operand_of(x, op, args))) for x in self.mixers.get(op.name, ())]
            if self.bfloat16 and op.kind in MATRIX_PRODUCTS:
                op = replace(op, target=partial(_in_bfloat16, op.target))
            return run_gated(op, args, kwargs, placed) if placed else op.target(*args, **kwargs)

        output = run(self.program, batch, call)
        if not leaves:
            return total
        if self.loss:
            projection = len(batch) * user_loss(
                self.loss, output, batch.to(leaves[0].device).target
            )
        else:
            projection = self.task.projection(output, batch)
        if not projection.isfinite():
            raise InputError("The network gives NaN or infinity on the calibration data.")
        if projection.requires_grad:
            try:
                torch.autograd.grad(projection, leaves, allow_unused=True)
            except RuntimeError as error:
                raise InputError(
                    f"The network has no gradient: {explain(error)}. The scorers 'gnn-weights' and "
                    "'l2' need none."
                ) from error
        return total

    def _gate_shape(self, site: Site, x: Tensor, batch: Batch) -> list[int]:
        # Where samples have no axis of their own they share a gate. Their random directions
        # are independent, so the square of the summed gradient has the same expectation.
        shape = [size if index == site.axis else 1 for index, size in enumerate(x.shape)]
        if site.operand in self.program.activations:
            by_rows = batch.layout.is_whole or holds_flattened_samples(self.program, site.operand)
            axes = (1, 0) if batch.sample_axes[0] == 1 else (0,)
            own = (a for a in axes if a < site.axis and x.shape[a] == len(batch))
            if (axis := next(own, 0 if site.axis and by_rows else None)) is not None:
                shape[axis] = x.shape[axis]
        return shape


def _in_bfloat16(product: Callable[..., Tensor], *operands: Tensor | None) -> Tensor:
    return product(*(x if x is None else x.bfloat16() for x in operands)).float()
