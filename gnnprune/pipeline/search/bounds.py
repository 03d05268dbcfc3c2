"""How much each candidate may really lose, given what a finite validation set shows.

The bound is the bad end of the 95% interval of the paired difference. That margin of two standard
errors is what choosing the best of a few candidates can flatter it by.

An accuracy is noisy, since wrong answers become right as well. The distance D from the original is
not, and a drop d follows it: both grow with the variance that a change adds to the logits. So the
other candidates give a slope b, and the measured d is drawn towards b D, as far as that is surer.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from gnnprune.reports.search import Candidate, Search
from mlbase.quality.comparison import Comparison

# How far one candidate's true drop may lie from the line, as a share of it.
_SCATTER = 0.3
# Near chance, accuracy stops following the distance.
_DEEPEST_SHARE = 1 / 3
# In standard errors.
_CLEAR_DROP = 3


def with_bounds(tried: Sequence[Candidate]) -> tuple[Candidate, ...]:
    """A later candidate may change an earlier one's bound. The original comes first."""

    def bounded(candidate: Candidate) -> Candidate:
        others = [x.quality for x in tried[1:] if x.quality and x is not candidate]
        bound = bound_of(candidate.quality, others) if candidate.quality else math.nan
        return replace(candidate, bound=bound if math.isfinite(bound) else None)

    return (replace(tried[0], bound=0.0), *map(bounded, tried[1:]))


def bound_of(own: Comparison, others: Sequence[Comparison]) -> float:
    """It is never below the measured drop."""
    margin = own.in_drop_units(own.interval[1] - own.interval[0]) / 2
    points = [
        x for x in others if x.distance > 0 and x.error > 0 and x.drop < _DEEPEST_SHARE * x.before
    ]
    if not (points and _follows_distance(own)):
        return own.bound
    weights = [1 / (x.error**2 + (_SCATTER * x.drop) ** 2) for x in points]
    pairs = list(zip(weights, points, strict=True))
    slope = max(0, sum(w * x.distance * x.drop for w, x in pairs))
    slope /= sum(w * x.distance**2 for w, x in pairs)
    # All are measured on the same samples, so their errors are taken to add up, not to cancel.
    shared = own.distance * min(x.error / x.distance for x in points)
    scatter = _SCATTER * slope * own.distance
    trust = 1 / (1 + own.error**2 / (shared**2 + scatter**2 + 1e-30))
    drop = trust * own.drop + (1 - trust) * slope * own.distance
    error = math.hypot(trust * own.error + (1 - trust) * shared, (1 - trust) * scatter)
    return max(own.drop, drop + margin * error / own.error)


def needs_deeper_point(cuts: Sequence[Candidate], max_drop: float) -> bool:
    """Whether the margins would fill the budget, and no cut's drop stands clear of its noise.
    The error grows far more slowly than the drop, so a deeper cut would show the line's slope."""
    measured = [x.quality for x in cuts if x.quality and _follows_distance(x.quality)]
    return bool(measured) and all(
        2 * x.error > max_drop and x.drop < _CLEAR_DROP * x.error for x in measured
    )


def _follows_distance(quality: Comparison) -> bool:
    """Where the original makes no mistake, no answer can become right, and no line holds."""
    return quality.name == "accuracy" and quality.before < 100 and 0 < quality.error < math.inf


def too_few_samples(search: Search) -> str:
    """A note, if the candidate that is nearest to the budget has a margin wider than the budget."""
    measured = [(x.bound, x.quality) for x in search.tried[1:] if x.quality]
    if not measured:
        return ""
    _, near = min(measured, key=lambda x: math.inf if x[0] is None else abs(x[0] - search.max_drop))
    margin = near.in_drop_units(near.interval[1] - near.interval[0]) / 2
    if not margin > search.max_drop:
        return ""
    if not search.max_drop:
        return "No number of samples can show that nothing at all is lost. Allow a small drop."
    start = (
        f"The {near.samples:,} validation samples are too few to tell a drop of "
        f"{search.max_drop:g} from none"
    )
    if margin == math.inf:
        return f"{start}. Under metric=, each batch counts as one, so give them in more batches."
    needed = near.samples * (margin / search.max_drop) ** 2
    return (
        f"{start}: the 95% interval reaches {margin:.2g} {near.drop_unit} to either side. About "
        f"{round(needed + 5, -1):,.0f} samples would do, and more would allow a deeper cut."
    )
