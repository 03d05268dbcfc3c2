"""Setting each family's scores by the damage that cutting it really does.

Scores add up what each set does alone. That misses what sets do together, as when a narrower
hidden width changes every norm's statistics. So each family is cut alone, at a few depths, and the
task's distance D is measured. With P the summed worth of the sets that went, D = a P^b between
those points gives each set its worth anew. The order within a family stays.

Refit is stood in for by predicting what a layer no longer reads from what it still does. That is
all that refit can do for a matrix. A convolution's also draws on the neighbouring pixels, so a
network of convolutions keeps its scores.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from graphs.channels.coupling import Site, spread, survivors
from graphs.channels.gating import gate_hook
from graphs.ir.kinds import MATRIX_PRODUCTS
from graphs.ir.padding import real_rows
from graphs.ir.program import Op
from graphs.ir.runner import Execution, run
from mlbase.batches import Batch, float_outputs
from mlbase.data.sampling import both_ends, first_samples
from mlbase.devices import in_float64, seeded
from mlbase.least_squares import NormalEquations
from mlbase.progress import track
from pruning.core.patches import masked_columns
from pruning.core.scores import floored, worth_per_price
from pruning.core.weights import LayerWeight
from pruning.methods.channels.analysis import Analysis

# A typical family is cut by these shares, and any other until the scores promise the same damage.
_SHARES = (0.2, 0.5)
# A family that those barely touch is also cut by these, since a deep budget will reach it.
_LEAST_SHARES = (0.12, 0.35)
_DEEPEST = 0.8
_STEEPEST = 2.0
_FITTED_ROWS = 8192
_JUDGED_SAMPLES, _JUDGED_ANSWERS = 128, 512
# The trials cost at most about this many passes over the scored samples.
_PASSES = 3
_FEWEST_SAMPLES = 16
_RIDGE = 0.02


@torch.no_grad()
def with_measured_damage(analysis: Analysis, scores: Tensor, price: Tensor) -> Tensor:
    """From scores (S,) that estimate log(loss / price) to ones that follow the measured loss."""
    if not _is_measurable(analysis):
        return scores
    worth = worth_per_price(scores) * floored(price)
    removable = ~survivors(scores, analysis.coupling)
    orders = [sets[worth[sets].argsort(stable=True)] for sets in analysis.coupling.families]
    sums = [worth[order].cumsum(0) for order in orders]
    aims = [statistics.median(float(x[int(share * len(x))]) for x in sums) for share in _SHARES]
    cuts = {}
    for family, (order, summed) in enumerate(zip(orders, sums, strict=True)):
        most = min(int(_DEEPEST * len(order)), int(removable[order].cumprod(0).sum()))
        counts = [int(torch.searchsorted(summed, aim)) for aim in aims]
        if counts[-1] < _LEAST_SHARES[0] * len(order):
            counts += [int(share * len(order)) for share in _LEAST_SHARES]
        for count in (max(1, min(most, count)) for count in counts if most):
            cuts[family, count] = order[:count]
    with seeded(analysis.seed):
        losses = dict(zip(cuts, _measure(analysis, list(cuts.values())), strict=True))
    typical = statistics.median(losses.values()) if losses else 0
    if not 0 < typical < math.inf:
        return scores

    points: dict[int, list[tuple[float, float]]] = {}
    for (family, count), loss in losses.items():
        point = math.log(sums[family][count - 1]), math.log(max(loss, 1e-4 * typical))
        points.setdefault(family, []).append(point)
    usual = statistics.median(d - p for own in points.values() for p, d in own)
    shifted = scores.cpu().double()
    for family, own in points.items():
        shifted[orders[family]] += _log_slope(own, sums[family]) - usual
    return shifted.to(scores)


def _is_measurable(analysis: Analysis) -> bool:
    program, terms = analysis.program, analysis.cost("macs").terms
    matrices = sum(t.full for t in terms if program.op(t.owner).kind in MATRIX_PRODUCTS)
    return (
        2 * matrices > analysis.cost("macs").total
        and len(analysis.coupling.families) > 1
        and sum(map(len, analysis.scored)) >= _FEWEST_SAMPLES
        and not (analysis.loss or program.fixed_batch)
    )


def _log_slope(points: Sequence[tuple[float, float]], sums: Tensor) -> Tensor:
    """log dD/dP at each of `sums`, from points (log P, log D).

    Past the deepest point it rises as one over the sets that are left. A set's worth supposes that
    all the others stay to stand in for it, and ever fewer do.
    """
    slopes = None
    for (first, low), (last, high) in pairwise(points if points[1:] else 2 * list(points)):
        power = min(max((high - low) / (last - first), 1.0), _STEEPEST) if last > first else 1.0
        level = (low + high - power * (first + last)) / 2
        own = level + math.log(power) + (power - 1) * sums.log().clamp(first, last)
        slopes = own if slopes is None else torch.where(sums.log() > first, own, slopes)
    assert slopes is not None
    left = torch.arange(len(sums), 0, -1)
    unmeasured = (sums.log() > points[-1][0] + 1e-9).sum()
    # A slope that fell would change the order within the family.
    return (slopes + (unmeasured / left).clamp_min(1).log()).cummax(0).values


@dataclass(frozen=True)
class _Inputs:
    """The `mean` (C,) and `covariance` (C, C) of what a matrix reads."""

    mean: Tensor
    covariance: Tensor

    def predictor(self, kept: Tensor) -> Tensor:
        """(kept, removed): the least-squares map between the channels, about their means."""
        rows = self.covariance[kept.to(self.covariance.device)]
        gram = in_float64(masked_columns(rows, kept))
        gram.diagonal().add_(
            _RIDGE * gram.diagonal().median() + 1e-6 * gram.diagonal().mean() + 1e-20
        )
        lower = torch.linalg.cholesky_ex(gram).L
        solved = torch.cholesky_solve(in_float64(masked_columns(rows, ~kept)), lower)
        return solved.float().to(self.mean)


def _measure(analysis: Analysis, cuts: Sequence[Tensor]) -> list[float]:
    """The distance for each cut alone, given as the sets that go."""
    if not cuts:
        return []
    program, samples = analysis.program, sum(map(len, analysis.scored))
    output = float_outputs(run(program, analysis.scored[0].resized(2)))[0]
    answers = math.prod(output.shape[1:-1])
    count = min(_JUDGED_SAMPLES, _JUDGED_ANSWERS // answers, 2 * _PASSES * samples // len(cuts))
    judged = both_ends(analysis.scored, max(2, count))[1]
    inputs = _inputs(analysis, first_samples(analysis.scored, samples - sum(map(len, judged))))
    trials = sorted((_Trial(analysis, sets, inputs) for sets in cuts), key=lambda x: x.start)
    losses = dict.fromkeys(map(id, cuts), 0.0)
    for batch in track(judged, "measuring damage"):
        reference, paused = run(program, batch), Execution.start(program, batch)
        for trial in trials:
            output = (paused := paused.advance(program, trial.start)).finish(program, trial)
            distance = float(analysis.task.distance(output, reference, batch))
            losses[id(trial.sets)] += len(batch) * distance
    return list(losses.values())


def _inputs(analysis: Analysis, sample: Sequence[Batch]) -> dict[str, _Inputs]:
    """By name, of each value that a matrix reads and could be refitted to."""
    program, found = analysis.program, dict[str, _Inputs]()
    sites = [site for site in analysis.coupling.readers if _is_repaired(analysis, site)]
    rows = max((math.prod(program.examples[x.operand].shape[:-1]) for x in sites), default=1)
    sample = first_samples(
        sample, max(2, 2 * _FITTED_ROWS * len(program.signature.example) // rows)
    )
    paused = [Execution.start(program, batch) for batch in sample]
    for site in track(sites, "measuring what layers read"):
        if site.operand in found:
            continue
        equations = NormalEquations(centred=True)
        paused = [
            execution.advance(program, program.position[site.op.name]) for execution in paused
        ]
        for batch, execution in zip(sample, paused, strict=True):
            x = execution.resolve(program, site.op.args[0])
            real = real_rows(program, batch, site.operand, -1, x)
            x = x.reshape(-1, x.shape[-1]) if real is None else x[real]
            if equations.count < _FITTED_ROWS:
                equations.add(x, x[:, :0])
        covariance = equations.mean_gram()
        found[site.operand] = _Inputs(equations.means()[0][0], covariance)
    return found


def _is_repaired(analysis: Analysis, site: Site) -> bool:
    is_matrix = site.is_prunable and site.op.kind in MATRIX_PRODUCTS
    is_matrix &= site.op.name not in analysis.program.routed
    return analysis.refits and is_matrix and LayerWeight.of(site.op, analysis.program) is not None


class _Trial:
    """The runner's override for one cut. Nothing differs before the operator at `start`."""

    def __init__(self, analysis: Analysis, sets: Tensor, inputs: Mapping[str, _Inputs]) -> None:
        coupling, self.sets, self._inputs = analysis.coupling, sets, inputs
        kept = torch.ones(coupling.count, dtype=torch.bool).index_fill(0, sets, False)
        masks = ((x, spread(kept, x.sets, True)) for x in (*coupling.readers, *coupling.mixers))
        touched = [(site, mask) for site, mask in masks if not mask.all()]
        scaled = [
            name for name, (width, _) in coupling.scales.items() if width.at(kept) != width.value
        ]
        self._touched = {*scaled, *(site.op.name for site, _ in touched)}
        self.start = min(map(analysis.program.position.__getitem__, self._touched), default=0)
        self._gates = gate_hook(coupling, kept)
        self._repaired = {x.op: mask for x, mask in touched if _is_repaired(analysis, x)}
        by_value = {op.args[0].name: mask for op, mask in self._repaired.items()}
        self._predictors = {name: inputs[name].predictor(mask) for name, mask in by_value.items()}

    def __call__(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op not in self._repaired:
            return (
                self._gates(op, args, kwargs)
                if op.name in self._touched
                else op.target(*args, **kwargs)
            )
        kept, name = self._repaired[op].to(args[0].device), op.args[0].name
        mean = self._inputs[name].mean
        predicted = masked_columns(args[0] - mean, kept) @ self._predictors[name] + mean[~kept]
        return op.target(
            args[0].index_copy(-1, (~kept).nonzero()[:, 0], predicted), *args[1:], **kwargs
        )
