"""How much a candidate may really lose, given what its own outputs on the validation set show."""

import math
from typing import NamedTuple

from gnnprune.reports.search import Candidate, Search
from mlbase.quality.comparison import Comparison

# A bound fails once in twenty. The promise allows once in ten, which leaves as much again for
# choosing the best of several candidates.
_STANDARD_ERRORS = 1.645


class Estimate(NamedTuple):
    """In the units of `max_drop`. No bound is below the `floor`: a harm as rare as that may show in
    none of the samples."""

    drop: float
    margin: float
    floor: float = -math.inf


def estimate(quality: Comparison) -> Estimate:
    """A classifier's is modelled. Any other reaches to the bad end of its paired interval."""
    if quality.modelled:
        drop, error = quality.modelled
        return Estimate(drop, _STANDARD_ERRORS * error, _STANDARD_ERRORS * 100 / quality.samples)
    return Estimate(quality.drop, quality.bound - quality.drop)


def bound_of(quality: Comparison) -> float | None:
    """It is never below the counted drop. None if the samples bound nothing."""
    drop, margin, floor = estimate(quality)
    return max(drop + margin, floor, quality.drop) if math.isfinite(drop + margin) else None


def deciding(search: Search) -> Comparison | None:
    """The quality of the candidate whose bound is nearest to the budget."""

    def gap(candidate: Candidate) -> float:
        return math.inf if candidate.bound is None else abs(candidate.bound - search.max_drop)

    measured = [x for x in search.tried[1:] if x.quality]
    return min(measured, key=gap).quality if measured else None


def too_few_samples(search: Search) -> str:
    """A note, if the `deciding` margin or its floor is wider than the budget."""
    near = deciding(search)
    if not (near and (margin := max((found := estimate(near))[1:])) > search.max_drop):
        return ""
    if not search.max_drop:
        return "No number of samples can show that nothing at all is lost. Allow a small drop."
    start = (
        f"The {near.samples:,} validation samples are too few to tell a drop of "
        f"{search.max_drop:g} from none"
    )
    if margin == math.inf:
        return f"{start}. Under metric=, each batch counts as one, so give them in more batches."
    factor = max((found.margin / search.max_drop) ** 2, found.floor / search.max_drop)
    return (
        f"{start}: the margin for their luck is {margin:.2g} {near.drop_unit}. About "
        f"{round(near.samples * factor + 5, -1):,.0f} samples would do, and more would allow a "
        "deeper cut."
    )


def held_back(search: Search, *, by_time: bool) -> str:
    """What would have to change for a better result."""
    near, causes = deciding(search), ["the time limit"] * by_time
    if near and (margin := estimate(near).margin) > search.max_drop / 2:
        share = f"{margin / search.max_drop:.0%}" if margin < search.max_drop else "all"
        causes.append(f"the validation samples, whose margin takes {share} of the budget")
    return " and ".join(causes) or "the budget"
