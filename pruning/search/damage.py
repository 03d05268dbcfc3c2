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
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from graphs.channels.coupling import survivors
from graphs.ir.kinds import MATRIX_PRODUCTS
from mlbase.batches import tensors_in
from mlbase.progress import track
from pruning.core.costs import is_mostly
from pruning.core.edits import simulated
from pruning.core.evaluator import Evaluator
from pruning.methods.channels.analysis import Analysis
from pruning.recovery.absorbing import absorbed
from pruning.recovery.refitting import fitted_layers
from pruning.search.scores import floored, worth_per_price

# A typical family is cut by these shares, and any other until the scores promise the same damage.
_SHARES = (0.2, 0.5)
# A family that those barely touch is also cut by these, since a deep budget will reach it.
_LEAST_SHARES = (0.12, 0.35)
_DEEPEST = 0.8
_STEEPEST = 2.0
_JUDGED_SAMPLES, _JUDGED_ANSWERS = 128, 512
# The trials cost at most about this many passes over the scored samples.
_PASSES = 2
_FEWEST_SAMPLES = 16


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
    program = analysis.program
    return (
        is_mostly(program, lambda op, _: op.kind in MATRIX_PRODUCTS)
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


def _measure(analysis: Analysis, cuts: Sequence[Tensor]) -> Iterator[float]:
    """The distance for each cut alone, given as the sets that go."""
    calibration, program = analysis.calibration, analysis.program
    output = tensors_in(program.example(program.outputs))[0]
    affordable = 2 * _PASSES * sum(map(len, analysis.scored)) // max(1, len(cuts))
    count = min(_JUDGED_SAMPLES, _JUDGED_ANSWERS // math.prod(output.shape[1:-1]), affordable)
    evaluator = Evaluator(calibration.last(max(2, count)))
    matrices = [op for op in analysis.layers if op.kind in MATRIX_PRODUCTS]
    for sets in track(cuts, "measuring damage"):
        kept = torch.ones(analysis.coupling.count, dtype=torch.bool).index_fill(0, sets, False)
        layers = fitted_layers(program, edits := analysis.edits(kept), matrices)
        yield evaluator.distance(absorbed(calibration, simulated(program, edits), layers))
