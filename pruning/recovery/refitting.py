"""Refit: a least-squares correction of each reader towards the original network."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from graphs.channels.coupling import Coupling, Site, spread
from graphs.channels.gating import gate_hook
from graphs.ir.branches import BYPASS, following_sum
from graphs.ir.layers import batch_norm_scale
from graphs.ir.memory import PausedRuns, pausable
from graphs.ir.padding import real_rows
from graphs.ir.program import Op, Program
from graphs.ir.runner import Execution, Override
from mlbase.batches import Batch
from mlbase.progress import track
from pruning.core.held_out import is_held_out
from pruning.core.patches import input_rows, masked_columns, most_rows, random_places
from pruning.core.weights import LayerWeight
from pruning.recovery.inherited import inherited_shares
from pruning.recovery.ridge import RidgeRegression, Targets

# A language model's first token may be a thousand times larger than the others. The next norm
# evens that out, but it would rule a least-squares fit.
_HUGE_ROW = 4
# A channel is silent below this share of the mean power of its layer's channels.
_SILENT_POWER = 1e-4


@dataclass(frozen=True)
class _Aim:
    """The value whose error a reader should cancel: `scale * output + others`, per channel.

    It lies beyond any batch norm and residual addition, so that errors which arrive through the
    shortcut are cancelled too. A constant is added to the output through `sign * tensors[offset]`.
    `variance` is what the batch norm has stored of the output, or else 1.
    """

    op: Op
    scale: Tensor
    variance: Tensor
    offset: str | None
    sign: int

    def inverse(self) -> Tensor:
        """1 / scale, but near 0 for a channel that adds next to nothing to the value.

        To revive one would take it far outside its stored variance, where the least step of
        retraining in the norm's weight has a huge effect.
        """
        power = self.scale.square() * self.variance
        return self.scale * self.variance / (power + _SILENT_POWER * power.mean() + 1e-30)


@torch.no_grad()
def refit(
    program: Program,
    coupling: Coupling,
    kept: Tensor,
    sample: Sequence[Batch],
    shortened: Program | None = None,
    *,
    shrinks_huge_tokens: bool = False,
) -> tuple[Program, set[str]]:
    """The program with corrected weights for the gates `kept`, and the names of the changed ops.

    Layers are visited in order, and both networks resume from cached activations, so the time is
    linear in depth. The correction is penalised, which shrinks towards the surviving weights.
    `shortened` is the program without some residual branches, if that is the one to correct.
    """
    gates = gate_hook(coupling, kept)
    sample = pausable(program, sample)
    fitted, changed = shortened or program, set()
    shares = inherited_shares(program, fitted)
    readers = [
        site
        for site in coupling.readers
        if site.op.name in fitted.position
        and (shares.get(site.op.name, 1) or not spread(kept, site.sets, True).all())
    ]
    positions = [program.position[site.op.name] for site in readers]
    with PausedRuns(program, sample) as originals, PausedRuns(program, sample) as cuts:
        for site in track(readers, "refitting"):
            if (weight := LayerWeight.of(site.op, program)) is None:
                continue
            position = program.position[site.op.name]
            share = shares.get(site.op.name, 1)
            problem = _Problem(
                site, weight, coupling, kept, program, fitted, shrinks_huge_tokens, share
            )
            following = next((p for p in positions if p > position), len(program.ops))
            for index, batch in enumerate(sample):
                original = originals[index].advance(program, position)
                cuts[index] = pruned = cuts[index].advance(fitted, position, gates)
                if site.op.name in program.routed:
                    # The cut network sends other rows here, which have no match in the original.
                    pruned = original
                at_aim = problem.observe(batch, original, pruned, fitted, gates, len(sample))
                originals[index] = at_aim if at_aim.position <= following else original
            if correction := problem.solve(fitted):
                fitted = fitted.with_tensors(correction)
                changed.add(site.op.name)
    return fitted, changed


def aims_at_sum(site: Site, program: Program) -> bool:
    """Whether refitting this reader also cancels the errors that arrive through a shortcut."""
    return LayerWeight.of(site.op, program) is not None and (
        _find_aim(site, program).op.kind == "add"
    )


def _find_aim(site: Site, program: Program) -> _Aim:
    op, bias = site.op, site.op.args[2]
    ones = next(iter(program.tensors.values())).new_ones(
        program.examples[op.name].shape[site.axis], dtype=torch.float32
    )
    has_bias = program.owns(op, bias) and program.tensors[bias.name].shape == ones.shape
    aim = _Aim(op, ones, ones, bias.name if has_bias else None, 1)
    norm = program.only_user(op.name)
    if norm and site.axis == 1 and (scale := batch_norm_scale(norm, program)) is not None:
        mean = norm.argument("running_mean")
        through_mean = aim.offset is None and program.owns(norm, mean)
        variance = program.tensors[norm.argument("running_var").name]
        aim = _Aim(norm, scale, variance, *((mean.name, -1) if through_mean else (aim.offset, 1)))
    return replace(aim, op=following_sum(aim.op, program) or aim.op)


def _past_removed_branches(name: str, program: Program) -> str:
    """The last sum that this value now stands in for. Aiming at the original's value there makes
    a layer take over the removed branches' constant, and whatever else of them it can predict."""
    last = name
    while (op := program.only_user(name)) and op.kind in (BYPASS, "relu"):
        name, last = op.name, op.name if op.kind == BYPASS else last
    return last


def _shrunk_to(sizes: Tensor, largest: Tensor) -> Tensor:
    """Factors (n, 1) that bring rows of these `sizes` (n,) down to the `largest`."""
    return torch.where((sizes > largest) & (largest > 0), largest / sizes, 1)[:, None]


def _shrink_stray_rows(wanted: Tensor, actual: Tensor, uncut: Tensor) -> Tensor:
    """Factors (n, 1) that bring each row's error down to the size of a typical row.

    A vision transformer makes a few tokens fifty times larger than the rest, and after a cut it
    picks others. No linear map mends that, but it would rule a least-squares fit. An error that
    goes when this layer reads all of its inputs, as in `uncut`, can be mended and keeps its weight.
    """
    errors = (wanted - actual).norm(dim=1).minimum((wanted - uncut).norm(dim=1))
    return _shrunk_to(errors, wanted.norm(dim=1).median())


def _zeroes_negatives(op: Op) -> bool:
    return op.kind in ("relu", "relu6") or (op.kind == "hardtanh" and op.args[1] == 0)


class _Problem:
    """One reader's regression: its kept inputs against the error at its aim.

    That is the part which its own lost inputs cause, and a `share` of the rest.
    """

    def __init__(
        self,
        site: Site,
        weight: LayerWeight,
        coupling: Coupling,
        kept: Tensor,
        original: Program,
        fitted: Program,
        shrinks_huge_tokens: bool,
        share: float,
    ) -> None:
        self.shrinks_huge_tokens, self.share = shrinks_huge_tokens, share
        self.site, self.weight, self.original = site, weight, original
        self.coupling, self.kept, self.aim = coupling, kept, _find_aim(site, original)
        self.wanted = _past_removed_branches(self.aim.op.name, fitted)
        follower = original.only_user(self.wanted)
        self.has_slack = follower is not None and _zeroes_negatives(follower)
        self.shape = weight.shape(original)
        self.kernel = self.shape[2:]
        filters = coupling.axes[weight.name].get(weight.layout.filter_axis)
        all_filters = torch.ones(self.shape[0], dtype=torch.bool)
        self.outputs = all_filters if filters is None else spread(kept, filters, True)
        self.inputs = spread(kept, site.sets, True)
        columns = int(self.inputs.sum()) * math.prod(self.kernel)
        # The targets of a vocabulary's worth of outputs must fit in memory too.
        self.rows = most_rows(max(columns, int(self.outputs.sum()) // 2))
        self.samples_seen = 0
        self.variance = 0.0
        self.differs = False
        self.groups = [
            RidgeRegression(with_bias=self.aim.offset is not None)
            for _ in range(weight.layout.groups)
        ]

    def observe(
        self,
        batch: Batch,
        original: Execution,
        pruned: Execution,
        fitted: Program,
        gates: Override,
        batches: int,
    ) -> Execution:
        """Add some of this batch's rows. Returns the original's execution, advanced to the aim."""
        op, axis, name = self.site.op, self.site.axis, self.aim.op.name
        stop = fitted.position[name] + 1
        at_aim = original.advance(self.original, fitted.position[self.wanted] + 1)
        if (wanted := self._channels_last(at_aim.values[self.wanted])).ndim == 1:
            return at_aim
        real = real_rows(fitted, batch, op.args[0].name, axis, wanted)
        places = random_places(wanted.shape[:-1], max(1, self.rows // batches), real)
        if not len(places[0]):
            return at_aim
        x, matrix = pruned.resolve(fitted, op.args[:2])
        rows = input_rows(op, x, self.kernel, places, self.inputs)
        # The first axis may hold several rows for each sample. A lone sample has to share its own.
        by_sample = len(wanted) % len(batch) == 0 and batches * len(batch) > 1
        per_sample = len(wanted) // len(batch) if by_sample else 1
        held_out = is_held_out(self.samples_seen + places[0] // per_sample)
        self.samples_seen += len(wanted) // per_sample
        actual = wanted = masked_columns(wanted[places], self.outputs)
        # Otherwise only the lost part counts, which needs no run of the layer.
        if self.share or self.has_slack:
            actual = self._channels_last(pruned.advance(fitted, stop, gates).values[name])
            actual = masked_columns(actual[places], self.outputs)
        healthy = original.resolve(self.original, op.args[0])
        if self.kernel:
            healthy = healthy[:4].nan_to_num(0, 0, 0)
        else:
            uncut = actual + self._lost(x[places], matrix)
            wanted = uncut.lerp(wanted, self.share)
            if self.shrinks_huge_tokens:
                scales = _shrunk_to(wanted.norm(dim=1), _HUGE_ROW * wanted.norm(dim=1).median())
            else:
                scales = _shrink_stray_rows(wanted, actual, uncut)
            healthy, rows = healthy[places] * scales, rows * scales[..., None]
            wanted, actual = wanted * scales, actual * scales
        self.variance += float(healthy.var(correction=0)) / batches
        self.differs |= not torch.equal(wanted, actual)
        targets, width = self._targets(wanted, actual), wanted.shape[1] // len(self.groups)
        for index, x in enumerate(rows.flatten(1).chunk(len(self.groups), 1)):
            own = targets.take(columns=slice(index * width, (index + 1) * width))
            self.groups[index].add(x, own, held_out)
        return at_aim

    def _lost(self, x: Tensor, matrix: Tensor) -> Tensor:
        """(n, kept outputs): what the removed columns of rows x (n, C) would add at the aim."""
        matrix = masked_columns(matrix.movedim(self.weight.layout.filter_axis, 0), ~self.inputs)
        lost = masked_columns(x, ~self.inputs).nan_to_num(0, 0, 0) @ matrix.T
        return masked_columns(lost * self.aim.scale, self.outputs)

    def _channels_last(self, value: Tensor) -> Tensor:
        """A value at the aim, with the positions of the layer's own output."""
        if value.ndim > self.original.examples[self.site.op.name].ndim:
            return value.flatten(0, -2)
        return value.movedim(self.site.axis, -1)

    def _targets(self, wanted: Tensor, actual: Tensor) -> Targets:
        """The changes in the layer's own output that would cancel the error at the aim."""
        scale, inverse = self.aim.scale[self.outputs], self.aim.inverse()[self.outputs]
        exact = (wanted - actual) * inverse
        if not self.has_slack:
            return Targets(exact, exact, exact, scale)
        silent = wanted <= 0
        near = torch.where(silent, -actual * inverse, exact)
        far = torch.where(silent, -math.inf * torch.ones_like(scale).copysign(scale), exact)
        return Targets(exact, near.minimum(far), near.maximum(far), scale)

    def solve(self, fitted: Program) -> dict[str, Tensor]:
        """The corrected tensors by name, or nothing if a correction does not help."""
        if not self.differs:
            return {}
        fits = [group.solve(self.variance) for group in self.groups]
        helpful = [fit for fit in fits if fit]
        if len(helpful) < len(fits):
            return {}

        change = helpful[0].weights.new_zeros(self.shape)
        rows, columns = self.outputs.nonzero(), self.inputs[: self.shape[1]].nonzero().flatten()
        solved = torch.cat([fit.weights.T for fit in helpful])
        change[rows, columns] = solved.reshape(len(rows), len(columns), *self.kernel)
        corrected = self.weight.corrected(fitted, self.coupling, self.kept, change)
        if self.aim.offset is None:
            return corrected
        offset = fitted.tensors[self.aim.offset].clone()
        offset[self.outputs] += self.aim.sign * torch.cat([fit.bias for fit in helpful])
        return {**corrected, self.aim.offset: offset}
