"""Refit: a least-squares correction of each layer towards the original network."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor

from graphs.ir.branches import BYPASS
from graphs.ir.padding import is_token_matrix
from graphs.ir.program import Op, Program
from mlbase.devices import seeded
from mlbase.products import masked_columns
from mlbase.progress import track
from pruning.core.aims import is_rectified
from pruning.core.calibration import Activation, Calibration, huge_row_scales, shrunk_to
from pruning.core.edits import Edit, masks_of, simulated
from pruning.core.evaluator import first_difference
from pruning.core.held_out import is_held_out
from pruning.core.patches import most_rows
from pruning.core.walk import Walk
from pruning.recovery.absorbing import absorbed
from pruning.recovery.inherited import inherited_shares
from pruning.recovery.ridge import RidgeRegression, Targets
from pruning.recovery.weights import FittedLayer

# A channel is silent below this share of the mean power of its layer's channels.
_SILENT_POWER = 1e-4
# Of the value's size. An error below it is only that of the arithmetic.
_ROUNDING_ERROR = 1e-5
# A fit to n rows of d inputs leaves about d / n more error than one to all.
_ROWS_PER_INPUT, _FEWEST_ROWS = 64, 8192
QUICK_SHARE = 1 / 4


def fitted_layers(program: Program, edits: Iterable[Edit], ops: Iterable[Op]) -> list[FittedLayer]:
    masks = masks_of(edits)
    return list(filter(None, (FittedLayer.of(op, program, masks) for op in ops)))


def expect_refit(calibration: Calibration, ops: Iterable[Op]) -> None:
    """Announce what `refit` will ask for, so that an earlier pass can gather it on its way."""
    program = calibration.program
    layers, shares = fitted_layers(program, (), ops), inherited_shares(program, program)
    regressed = [layer for layer in layers if shares.get(layer.name, 1)]
    calibration.expect(x for layer in regressed for x in (layer.reads, _wanted(layer, program)))


@torch.no_grad()
def refit(
    calibration: Calibration, edits: Sequence[Edit], ops: Iterable[Op], *, quick: bool = False
) -> Program:
    """The program with the edits, and with corrected tensors for the layers `ops`.

    Matrices that read tokens first absorb their own lost inputs. Then the edited network takes the
    sample through its layers once, in order, and each is regressed on its share of the error at its
    aim. That is penalised, which shrinks towards the weights that it has. A `quick` refit takes
    only a part of the sample through, and makes no use of a ReLU's slack.
    """
    original, fitted = calibration.program, simulated(calibration.program, edits)
    shares, start = inherited_shares(original, fitted), first_difference(original, fitted)
    layers = fitted_layers(original, edits, (op for op in ops if op.name in fitted.position))
    regressed = [
        x
        for x in layers
        if shares.get(x.name, 1) and fitted.position[_wanted(x, fitted).name] >= start
    ]
    calibration.expect(x for layer in regressed for x in (layer.reads, _wanted(layer, fitted)))
    whole = (x for x in layers if x.as_in(fitted) is x)
    absorbing = (x for x in whole if x.name in shares or is_token_matrix(x.aim.op, original))
    fitted = absorbed(calibration, fitted, absorbing)
    batches = calibration.walked if regressed else ()
    walk = Walk(batches[: math.ceil(len(batches) * (QUICK_SHARE if quick else 1))])
    with seeded(calibration.seed):
        for layer in track(regressed, "refitting"):
            problem = _Problem(calibration, layer, fitted, shares.get(layer.name, 1))
            fitted = fitted.with_tensors(problem.solve(walk, relaxes=not quick))
    return fitted


def _wanted(layer: FittedLayer, edited: Program) -> Activation:
    # The targets of a vocabulary's worth of outputs must fit in memory too.
    rows = most_rows(max(1, len(layer.outputs) // 2))
    return Activation(
        _past_removed_branches(layer.aim.name, edited), layer.aim.layout.channel_axis, rows
    )


def _past_removed_branches(name: str, program: Program) -> str:
    """The last sum that this value now stands in for. Aiming at the original's value there makes
    a layer take over the removed branches' constant, and whatever else of them it can predict."""
    last = name
    while (op := program.only_user(name)) and op.kind in (BYPASS, "relu"):
        name, last = op.name, op.name if op.kind == BYPASS else last
    return last


class _Problem:
    """One layer's regression: its kept inputs against a `share` of the error at its aim."""

    def __init__(
        self, calibration: Calibration, layer: FittedLayer, edited: Program, share: float
    ) -> None:
        self.reads, layer = layer.reads, layer.as_in(edited)
        self.calibration, self.layer, self.edited, self.share = calibration, layer, edited, share
        self.wanted = _wanted(layer, edited)
        self.has_slack = is_rectified(self.wanted.name, calibration.program)
        self.kernel = layer.weight.shape(edited)[2:]
        self.scale, variance = layer.aim.scale(edited), torch.ones(())
        if norm := layer.aim.norm:
            variance = edited.tensors[norm.argument("running_var").name]
        # Near 1 / scale, but 0 for a silent channel. To revive one would take it far outside its
        # stored variance, where the least step of retraining in the norm has a huge effect.
        power = self.scale.square() * variance
        self.inverse = self.scale * variance / (power + _SILENT_POWER * power.mean() + 1e-30)

    def solve(self, walk: Walk, *, relaxes: bool) -> dict[str, Tensor]:
        """The corrected tensors by name, or nothing if a correction does not help."""
        layer, differs = self.layer, False
        groups = [
            RidgeRegression(with_bias=bool(layer.offset), relaxes=relaxes)
            for _ in range(layer.aim.layout.groups)
        ]
        for x, wanted, actual, held_out in self._observe(walk):
            differs |= bool((wanted - actual).norm() > _ROUNDING_ERROR * wanted.norm())
            targets, width = self._targets(wanted, actual), wanted.shape[1] // len(groups)
            for index, group in enumerate(groups):
                own = targets.take(columns=slice(index * width, (index + 1) * width))
                group.add(x[index], own, held_out)
        if not differs:
            return {}
        inputs = self.calibration.covariance(self.reads)
        variance = torch.cat([x.diagonal() for x in inputs.blocks]).mean() + inputs.mean.var(
            correction=0
        )
        fits = [fit for group in groups if (fit := group.solve(float(variance)))]
        if len(fits) < len(groups):
            return {}
        change, shift = torch.cat([x.weights.T for x in fits]), torch.cat([x.bias for x in fits])
        return layer.corrected(self.edited, change, shift)

    def _observe(self, walk: Walk) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """By batch: the inputs (g, n, d), the wanted and actual values (n, k), and which of the
        rows are held out (n,)."""
        layer, edited, seen = self.layer, self.edited, 0
        samples = sum(map(len, walk.sample))
        width = max(1, int(layer.inputs.sum())) * math.prod(self.kernel)
        count = min(most_rows(width), max(_FEWEST_ROWS, _ROWS_PER_INPUT * width))
        # A weight norm computes the weight before the layer, and must see the correction too.
        stop = edited.position[edited.users[layer.weight.name][0].name]
        recorded = islice(self.calibration.rows(self.wanted), len(walk.sample))
        for batch, rows, execution in zip(
            walk.sample, recorded, walk.at(edited, stop), strict=True
        ):
            # The first axis may hold several rows for each sample. A lone sample shares its own.
            by_sample = rows.shape[0] % len(batch) == 0 and samples > 1
            per_sample = rows.shape[0] // len(batch) if by_sample else 1
            rows = rows.first(math.ceil(count * len(batch) / samples))
            if not len(rows.values):
                continue
            held_out = is_held_out(seen + rows.places[0] // per_sample)
            seen += rows.shape[0] // per_sample
            x, actual = layer.aim.read(edited, execution, rows, layer.inputs, layer.outputs)
            whole = masked_columns(rows.values, layer.outputs)
            wanted = actual.lerp(whole, self.share)
            if not self.kernel:
                scales = self._row_scales(whole, actual)
                x, wanted, actual = x * scales, wanted * scales, actual * scales
            yield x, wanted, actual, held_out

    def _row_scales(self, wanted: Tensor, actual: Tensor) -> Tensor:
        """Factors (n, 1) that keep a few huge tokens from ruling the fit.

        A vision transformer makes some fifty times larger than the rest, and after a cut it picks
        others, which no linear map mends. So no error counts as larger than a typical row, or than
        the token is in both networks.
        """
        if self.calibration.task.shrinks_huge_tokens:
            return huge_row_scales(wanted)
        sizes, errors = wanted.norm(dim=1), self.share * (wanted - actual).norm(dim=1)
        return shrunk_to(errors, sizes.minimum(actual.norm(dim=1)).clamp_min(sizes.median()))

    def _targets(self, wanted: Tensor, actual: Tensor) -> Targets:
        """The changes in the layer's own output that would cancel the error at the aim."""
        scale, inverse = self.scale[self.layer.outputs], self.inverse[self.layer.outputs]
        exact = (wanted - actual) * inverse
        if not self.has_slack:
            return Targets(exact, exact, exact, scale)
        silent = wanted <= 0
        near = torch.where(silent, -actual * inverse, exact)
        far = torch.where(silent, -math.inf * torch.ones_like(scale).copysign(scale), exact)
        return Targets(exact, near.minimum(far), near.maximum(far), scale)
