"""Which candidate to try next. It follows from those that were tried, and from the time left.

The estimates are all of the distance from the original, which is far steadier than a quality:
the distance that the budget allows, the distance after a cut, and the share that retraining leaves.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gnnprune.pipeline.search.bounds import needs_deeper_point
from gnnprune.reports.search import FLOAT, Candidate, Search

PLAIN_BITS = 8
_FIRST_CUT, _DEEPEST_CUT, _MILDEST_CUT = 0.5, 0.02, 0.95
_MOST_CUTS = 12
_MOST_PROBES, _PROBE_DISTANCE = 2, 4
_WORTHWHILE = 0.96
# Of the allowed distance: a step's aim, the most that bits may take, and the most worth a file.
_AIM, _FOR_BITS, _REACH = 0.88, 0.6, 1.5
_USUAL_POWER, _POWERS = 1.7, (1.0, 3.0)
_LONGEST_STRIDE = 1.2
_USUAL_REMAINDER, _USELESS_REMAINDER, _GAIN_FROM_TIME = 0.5, 0.9, 0.15
_EARLY_SHARE, _SLOWER = 0.35, 1.15


@dataclass(frozen=True)
class SearchStep:
    """Cut to `kept`, retrain for `seconds`, and round to `bits`. It `continues` if it retrains
    the latest candidate further. It gets a file only if its distance in float is within `reach`."""

    kept: float
    bits: float
    seconds: float = 0.0
    continues: bool = False
    reach: float | None = None


def next_step(
    search: Search,
    narrower: Sequence[float],
    *,
    can_cut: bool,
    left: float,
    longest: float,
) -> SearchStep | None:
    """None once nothing is worth trying. `longest` is the most seconds for one retraining."""
    uncut = {x.bits: x for x in search.tried if x.kept == 1}
    cuts = [x for x in search.tried if x.kept < 1]
    if PLAIN_BITS not in uncut:
        return SearchStep(1.0, PLAIN_BITS)
    if not search.max_drop:
        return None
    allowed = allowed_distance(search)
    # One cut comes before the narrower bits, since it shows how the drop follows the distance.
    if can_cut and not cuts:
        return SearchStep(_FIRST_CUT, cut_bits(search))
    for bits in narrower:
        if bits not in uncut:
            return SearchStep(1.0, bits)
        if _distance(uncut[bits]) <= (_FOR_BITS if can_cut else _AIM) * allowed:
            break
    if not can_cut or len(cuts) >= _MOST_CUTS:
        return None
    return _Cuts(search, allowed).next(left, longest)


def cut_bits(search: Search) -> float:
    """Those of the first cut: 8, unless they failed or gained nothing."""
    return min((x for x in search.tried[:2] if x.exported), key=lambda x: x.cost or 0).bits


def allowed_distance(search: Search) -> float:
    """Where the bound would just meet the budget. The candidates nearest to that count most."""
    points = [
        (math.log(distance), math.log(max(x.bound / search.max_drop, 0.1)))
        for x in search.tried[1:]
        if x.bound is not None and 0 < (distance := _distance(x)) < math.inf
    ]
    weights = [1 / (0.15 + abs(over)) ** 3 for _, over in points]
    summed = sum(w * (at - over) for w, (at, over) in zip(weights, points, strict=True))
    return math.exp(summed / sum(weights)) if points else math.inf


class _Cuts:
    """The next step among the cuts, once there is a first."""

    def __init__(self, search: Search, allowed: float) -> None:
        self.search, self.cuts = search, [x for x in search.tried if x.kept < 1]
        self.base = base = _base(search, allowed)
        self.room = _AIM * allowed - _distance(base)
        self.reach = _REACH * allowed - _distance(base) if allowed < math.inf else None
        # The mildest cut that would still beat the best so far.
        best = (search.best.cost or 0) / (_uncut_cost(search, base) or 1)
        self.mildest = min(_WORTHWHILE * best, _MILDEST_CUT)
        # What a candidate takes besides retraining.
        # Fewer bits take longer to round than the first cut's did.
        rounding = {x.bits: x.seconds for x in search.tried if x.kept == 1}
        with_files = [
            x.seconds + max(0, base.seconds - rounding[x.bits]) for x in self.cuts if x.exported
        ]
        apart = self.cuts[-1].seconds + max(search.tried[1].seconds, base.seconds)
        self.overhead = _SLOWER * (with_files[-1] if with_files else apart)

    def next(self, left: float, longest: float) -> SearchStep | None:
        if (trials := left / self.overhead) < 1:
            return None
        if trials > 4 and (probe := self._probe()):
            return probe
        retrained = [x for x in self.cuts if x.retrained]
        shares = [
            x.distances[1] / x.distances[0] for x in retrained if not x.error and x.distances[0]
        ]
        helps = not retrained or min(shares, default=1) < _USELESS_REMAINDER
        if not (longest and helps and trials > 1.5):
            return self._fresh(0)
        # Without retraining, an answer is cheap and safe. It also shows where the budget lies.
        if len(self.cuts) < 2 and trials > 6 and (quick := self._fresh(0)):
            return quick
        # An early round shows what retraining gains, and leaves most of the time to use that.
        is_last = trials < 4 * (1 + len(retrained))
        share = 1.0 if is_last else _EARLY_SHARE
        seconds = round(min(longest, share * (left - self.overhead)), 3)
        return self._further(seconds) or self._fresh(seconds)

    def _probe(self) -> SearchStep | None:
        """A cut far past the budget. It serves to narrow the margins of the others."""
        is_early = len(self.cuts) <= _MOST_PROBES and all(x.distances for x in self.cuts)
        if not is_early or any(x.is_within(self.search.max_drop) for x in self.cuts):
            return None
        if not needs_deeper_point(self.cuts, self.search.max_drop):
            return None
        distance = _PROBE_DISTANCE * max(x.distances[0] for x in self.cuts)
        kept = _kept_at(self.cuts, distance)
        return SearchStep(round(kept, 3), self.base.bits, reach=self.reach)

    def _further(self, seconds: float) -> SearchStep | None:
        """More of the latest retraining, if that may bring it within the budget."""
        latest = self.cuts[-1]
        if not latest.retrained or latest.error or latest.is_within(self.search.max_drop):
            return None
        distance = latest.distances[1] * (1 + seconds / latest.retrained) ** -_GAIN_FROM_TIME
        is_worn = sum(x.kept == latest.kept for x in self.cuts) > 2
        if is_worn or latest.kept > self.mildest or distance > self.room:
            return None
        return SearchStep(latest.kept, self.base.bits, seconds, continues=True, reach=self.reach)

    def _fresh(self, seconds: float) -> SearchStep | None:
        kept = _kept_at(self.cuts, self.room / _remainder(self.cuts, seconds))
        as_long = [x for x in self.cuts if x.error or 1.5 * x.retrained >= seconds]
        too_deep = max(
            (x.kept for x in as_long if not x.is_within(self.search.max_drop)), default=0
        )
        if kept < too_deep / _WORTHWHILE:
            # A failure says nothing of how far away the budget is.
            halfway = (too_deep + self.mildest) / 2 if self.cuts[-1].error else 0
            kept = max(too_deep / _WORTHWHILE, halfway)
        if kept > self.mildest or any(abs(x.kept / kept - 1) < 0.02 for x in as_long):
            return None
        return SearchStep(round(kept, 3), self.base.bits, seconds, reach=self.reach)


def _base(search: Search, allowed: float) -> Candidate:
    """The cheapest uncut candidate that leaves room for a cut. Its bits go with the cuts."""
    uncut = [x for x in search.tried if x.kept == 1 and x.exported]
    roomy = (x for x in uncut if x.bits == FLOAT or _distance(x) <= _FOR_BITS * allowed)
    return min(roomy, key=lambda x: x.cost or 0)


def _uncut_cost(search: Search, base: Candidate) -> float:
    """What a cut's cost is the fraction `kept` of, going by the cheapest file with these bits."""
    alike = (x for x in search.tried if x.exported and x.bits == base.bits)
    nearest = min(alike, key=lambda x: abs((x.cost or 0) - (search.best.cost or 0)))
    return (nearest.cost or 0) / nearest.kept


def _kept_at(cuts: Sequence[Candidate], distance: float) -> float:
    """The cut that has this distance after refit, which is a power of removed over kept."""
    points = {
        math.log(1 / x.kept - 1): math.log(max(x.distances[0], 1e-12)) for x in cuts if x.distances
    }
    if not points or distance <= 0:
        return _FIRST_CUT if distance > 0 else 1.0
    aim = math.log(distance)
    (odds, near), *others = sorted(points.items(), key=lambda point: abs(point[1] - aim))
    slopes = ((far - near) / (other - odds) for other, far in others if abs(other - odds) > 0.2)
    power = next(slopes, _USUAL_POWER)
    power = min(max(power, _POWERS[0]), _POWERS[1])
    odds = min(odds + (aim - near) / power, max(points) + _LONGEST_STRIDE)
    return max(1 / (1 + math.exp(odds)), _DEEPEST_CUT)


def _remainder(cuts: Sequence[Candidate], seconds: float) -> float:
    """The share of the distance after refit that so much retraining leaves."""
    known = [x for x in cuts if x.retrained and x.distances[1:] and x.distances[0]]
    if not (seconds and known):
        return _USUAL_REMAINDER if seconds else 1.0
    share = known[-1].distances[1] / known[-1].distances[0]
    return min(1.0, max(share, 0.01) * (seconds / known[-1].retrained) ** -_GAIN_FROM_TIME)


def _distance(candidate: Candidate) -> float:
    """Infinite where it is not known."""
    distance = candidate.quality.distance if candidate.quality else math.nan
    return math.inf if math.isnan(distance) else distance
