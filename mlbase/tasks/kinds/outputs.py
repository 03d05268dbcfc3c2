"""Any other network: its outputs are compared with the labels, or the original's, as they are."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from mlbase.batches import Batch, float_outputs, squeezed, tensors_in
from mlbase.tasks.evidence import Evidence, keyed_tensors
from mlbase.tasks.kinds.squared_error import ColumnScale, SquaredError, with_floor
from mlbase.tasks.measurement import Jackknife, Measurement, is_near_chance, ratio

# Sums for each sample and column would outgrow the memory, so wide outputs have fewer draws.
_SUMS_PER_BATCH, _FEWEST_DRAWS = 4096, 4
# Labels that leave less of their variance than this are the network's own outputs.
_EXACT = 1e-8


@dataclass(frozen=True)
class Outputs(SquaredError):
    """Each column of each output counts on its own scale, and the worst decides.

    With labels, a column's measure is the root of its mean squared error. Without, it is the
    explained variance, 1 - sum (output - reference)^2 / sum (reference - mean)^2. The distance is
    the mean of the columns' unexplained shares, summed over the outputs.

    Labels are for the outputs in `heads`, each of which is an index and a name.
    """

    name: ClassVar[str] = "outputs"

    heads: tuple[tuple[int, str], ...] = ()
    scales: tuple[ColumnScale, ...] = field(default=(), repr=False, compare=False)

    @classmethod
    def of(cls, evidence: Evidence) -> "Outputs":
        return cls()

    def is_evident(self, evidence: Evidence) -> bool:
        return True

    def fitted(self, evidence: Evidence) -> Self:
        # The first run's two samples show which axes follow the batch.
        surveyed = [*evidence.survey, (evidence.batch, evidence.output)]
        runs = [self._values(output, batch) for batch, output in surveyed]
        scales = (
            map(ColumnScale.of, zip(*runs, strict=True)) if len(set(map(len, runs))) == 1 else ()
        )
        targets = len(tensors_in(evidence.batch.target))
        every = range(len(evidence.outputs))
        heads = every if targets == len(every) else evidence.final_heads or every
        return replace(
            self, heads=tuple((i, evidence.names[i]) for i in heads), scales=tuple(scales)
        )

    def standardised(self, output: Any, reference: Any, batch: Batch) -> list[Tensor]:
        pairs = zip(self._values(output, batch), self._values(reference, batch), strict=True)
        return [self._scale(index).standardised(*pair) for index, pair in enumerate(pairs)]

    def hits(self, output: Any, reference: Any, batch: Batch) -> Tensor | None:
        """A lone (N, C) output may be the class scores of a network that came without labels."""
        new, old = float_outputs(output), float_outputs(reference)
        if len(new) > 1 or new[0].ndim != 2 or new[0].shape[1] < 2:
            return None
        return new[0].argmax(1) == old[0].argmax(1)

    def needs_reference(self, output: Any, batch: Batch) -> bool:
        return not self._targets(output, batch)

    def tally(self, output: Any, reference: Any, batch: Batch) -> list[Tensor]:
        """For each output (G, K, 4): for G draws and K columns, the sum of squared errors, the
        count, and the sum and the sum of squares of what is wanted."""
        outputs = float_outputs(output)
        wanted = self._targets(output, batch) or dict(enumerate(float_outputs(reference)))
        widest = max((len(scale.mean) for scale in self.scales), default=1)
        draws, found = min(len(batch), max(_FEWEST_DRAWS, _SUMS_PER_BATCH // widest)), []
        for index, right in wanted.items():
            scale, real = self._scale(index), self.real_positions(outputs[index], batch)
            new, old = (
                scale.columns(self.counted(x, batch)).cpu().double()
                for x in (outputs[index], right)
            )
            # A label may be missing, and an output may be masked by an infinity.
            known = old.isfinite()
            terms = ((new - old).square(), torch.ones_like(old), old, old.square())
            sums = torch.stack([term.where(known, 0).sum(1) for term in terms], -1)
            rows = torch.arange(len(sums)) if real is None else real.nonzero()[:, 0].cpu()
            draw = rows * draws // max(1, len(sums) if real is None else len(real))
            found.append(sums.new_zeros(draws, *sums.shape[1:]).index_add_(0, draw, sums))
        return found

    def score(self, tallies: Sequence[list[Tensor]], labelled: bool) -> Measurement:
        parts = [_joined(x) for x in zip(*tallies, strict=True)]
        variances = [_variance(x.sum(0)) for x in parts]
        means = [x[..., 2].sum(0) / x[..., 1].sum(0) for x in parts]
        variance = torch.cat(list(map(with_floor, variances, means)))
        sums, is_constant = torch.cat(parts, 1), variance != torch.cat(variances)

        def unexplained(total: Tensor) -> Tensor:
            return ratio(total) / _variance(total).where(~is_constant, variance)

        if not labelled:
            explained = Jackknife.of(sums, lambda total: 100 * (1 - unexplained(total)))
            return Measurement.of("explained variance", explained)
        error, left = Jackknife.of(sums, lambda x: ratio(x).sqrt()), unexplained(sums.sum(0))
        is_useless = is_near_chance(1 - float(left.min()), 0, 1 / float(sums[..., 1].sum(0).max()))
        return Measurement(
            "worst target's RMSE" if len(left) > 1 else "RMSE",
            float(error.values[left.argmax()]),
            float(ratio(sums.sum(0)).mean()),
            jackknife=error,
            higher_is_better=False,
            in_percent=False,
            near_chance=is_useless or bool(left.min() < _EXACT),
        )

    def _scale(self, index: int) -> ColumnScale:
        return self.scales[index] if index < len(self.scales) else ColumnScale()

    def _values(self, output: Any, batch: Batch) -> list[Tensor]:
        return [self.counted(x, batch) for x in float_outputs(output)]

    def _targets(self, output: Any, batch: Batch) -> dict[int, Tensor]:
        """By output, its labels: those of its name, or else in order. Empty unless all have."""
        outputs, targets = float_outputs(output), tensors_in(batch.target)
        if not targets or len(targets) != len(self.heads):
            return {}
        keys = dict(keyed_tensors(batch.target))
        named = {keys.get(id(x), "").lower(): x for x in targets}
        if len(named) == len(targets) and named.keys() == {name for _, name in self.heads}:
            targets = [named[name] for _, name in self.heads]
        pairs = [(i, x, outputs[i]) for (i, _), x in zip(self.heads, targets, strict=True)]
        if any(squeezed(x.shape) != squeezed(own.shape) for _, x, own in pairs):
            return {}
        return {index: x.reshape(own.shape).to(own) for index, x, own in pairs}


def _joined(sums: Sequence[Tensor]) -> Tensor:
    """One output's draws, less any column that holds no number."""
    if len({x.shape[1] for x in sums}) > 1:
        # Its axis varies, so it holds positions and not columns.
        sums = [x.sum(1, keepdim=True) for x in sums]
    joined = torch.cat(list(sums))
    return joined[:, joined[..., 1].sum(0) > 0]


def _variance(total: Tensor) -> Tensor:
    _, count, summed, squares = total.unbind(-1)
    return (squares / count - (summed / count).square()).clamp_min(0)
