"""What the candidates so far predict of the next one.

All of it goes through the distance from the original, which is far steadier than a quality: the
distance that the budget allows, the cut that leaves a distance, and what retraining leaves.
These only aim a step. Whether its candidate passes is settled by its own bound.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import expit, logit

from gnnprune.pipeline.search.bounds import estimate
from gnnprune.reports.search import Candidate, Search

# Beyond the trials, the distance grows as this power of the cost removed over the cost kept.
_POWER = 1.5
# Before any round, retraining is taken to keep this share. It falls as this power of the time.
_USUAL_SHARE, _LEAST_SHARE, _GAIN_FROM_TIME = 0.55, 0.01, 0.2
_LONGEST_STRIDE, _MILDER = 1.2, 1.1
# A quick refit leaves 1.15 times the distance of a full one in DistilBERT, and 1.5 in ResNet-50.
_QUICK_OVER_FULL = 1.25


def distance_of(candidate: Candidate) -> float:
    """Infinite where it is not known."""
    distance = candidate.quality.distance if candidate.quality else math.nan
    return math.inf if math.isnan(distance) else distance


def allowed_distance(search: Search, *, retrained: bool = False) -> float:
    """Where the bound would just meet the budget.

    At r times a candidate's distance, its drop d and margin m become d r + m sqrt(r). The less a
    candidate has to be stretched, the more it counts. A `retrained` network may make up for some
    of its distance from the labels, so those speak for their own kind.
    """
    known = [x for x in search.tried if x.bound is not None and 0 < distance_of(x) < math.inf]
    known = [x for x in known if bool(x.retrained) == retrained] or known
    logs, weights = [], []
    for x in known:
        assert x.quality
        drop, margin, _ = estimate(x.quality)
        if root := margin + math.sqrt(margin**2 + 4 * max(drop, 0) * search.max_drop):
            stretch = 2 * math.log(2 * search.max_drop / root)
            logs.append(math.log(distance_of(x)) + stretch)
            weights.append(1 / (0.3 + abs(stretch)) ** 3)
    return math.exp(np.average(logs, weights=weights)) if logs else math.inf


def kept_at(cuts: Sequence[Candidate], distance: float, *, quick: bool = False) -> float:
    """The cut that leaves this distance after a full or a `quick` refit. Trials give the curve's
    shape. It is moved to pass through the nearest cut, a fully refitted one if there is any."""
    measured = [x for x in cuts if x.distances]
    if distance <= 0:
        return 1.0

    def log_distance(cut: Candidate) -> float:
        return math.log(max(cut.distances[0], 1e-12))

    trials = [x for x in measured if x.trial] or measured[:1]
    if len(trials) == 1:
        # A lone trial shows no shape, but with the milder cuts it does.
        trials += [x for x in measured if x.kept > _MILDER * trials[0].kept]
    logs, depths = sorted(map(log_distance, trials)), sorted(-logit(x.kept) for x in trials)

    def depth_at(log: float) -> float:
        return np.interp(log, logs, depths) + (log - np.clip(log, logs[0], logs[-1])) / _POWER

    refitted = [x for x in measured if not x.trial]
    aim = math.log(distance if quick or refitted else _QUICK_OVER_FULL * distance)
    near = min(refitted or measured, key=lambda x: abs(log_distance(x) - aim))
    depth = depth_at(aim) - depth_at(log_distance(near)) - logit(near.kept)
    return float(expit(-min(depth, _LONGEST_STRIDE - logit(min(x.kept for x in measured)))))


def share_left(cuts: Sequence[Candidate], seconds: float) -> float:
    """Of the distance after refit, what so much retraining keeps, going by the latest round. A
    short and a long round together show how much more time gains."""
    rounds = [
        (x.retrained, max(x.distances[1] / x.distances[0], _LEAST_SHARE))
        for x in cuts
        if x.retrained and x.distances and x.distances[0] > 0
    ]
    if not (seconds and rounds):
        return _USUAL_SHARE if seconds else 1.0
    (short, after_short), (long, after_long) = min(rounds), max(rounds)
    gain = _GAIN_FROM_TIME
    if long > 2 * short:
        gain = min(max(math.log(after_short / after_long, long / short), 0), 2 * gain)
    latest, share = rounds[-1]
    return min(1.0, max(share * (seconds / latest) ** -gain, _LEAST_SHARE))
