"""Which candidate to try next. It follows from those that were tried, and from the time left.

After 8 bits, with floats if they need them, quick trials find how the distance grows as the cost
falls. One full cut then gives an answer that needs no retraining. A short round shows what
retraining mends, and most of the time goes to the one cut that this allows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from gnnprune.pipeline.search.bounds import estimate
from gnnprune.pipeline.search.curves import allowed_distance, distance_of, kept_at, share_left
from gnnprune.reports.search import FLOAT, PLAIN_BITS, Candidate, Search, share_of_harm

# Floats take a half of the harm of 8 bits, and then seven eighths.
_FINER_BITS = (8.5, 9.5)
_FIRST_CUT, _DEEPEST_CUT = 0.5, 0.02
_MOST_TRIALS, _MOST_CUTS = 4, 10
# Two costs differ if one is below this share of the other.
_WORTHWHILE = 0.95
# Of the allowed distance: a step's aim, and the most that bits may take.
_AIM, FOR_BITS = 0.88, 0.6
# Of that aim, where a miss would leave no time for another cut.
_SAFE = 0.6
# Of the time to spare, for each round of retraining before the last. Two show what time gains.
_EARLY_ROUNDS = (0.06, 0.22)
_USELESS_SHARE, _SLOWER = 0.9, 1.15


@dataclass(frozen=True)
class SearchStep:
    """Cut to `kept`, retrain for `seconds`, and round to `bits`. It `continues` if it starts from
    the latest candidate's float network. A `trial` has a quick refit, and gets no file."""

    kept: float
    bits: float
    seconds: float = 0.0
    continues: bool = False
    trial: bool = False


class Stop(Enum):
    OUT_OF_TIME = "more time could gain"
    NO_GAIN = "nothing could gain"


def next_step(
    search: Search,
    narrower: Sequence[float],
    *,
    can_cut: bool,
    left: float,
    longest: float,
    bits_first: bool = False,
    has_new_data: bool = True,
) -> SearchStep | Stop:
    """`left` is the time that the search still has, and `longest` the most for one retraining.
    That `has_new_data` unless refit has seen all of it."""
    uncut = {x.bits: x for x in search.tried if x.kept == 1}
    if PLAIN_BITS not in uncut:
        return SearchStep(1.0, PLAIN_BITS)
    plain = uncut[PLAIN_BITS].quality
    if not search.max_drop or (plain and estimate(plain).floor > search.max_drop):
        return Stop.NO_GAIN
    if finer := _finer(search):
        return finer
    # Trials come before the narrower bits, since they show the distance that the budget allows.
    trial = _Cuts(search).trial(left) if can_cut else None
    if trial and not bits_first:
        return trial
    for bits in narrower:
        if bits not in uncut:
            return SearchStep(1.0, bits)
        # More bits cost more, so none are tried after fewer gained nothing.
        costs = uncut[bits].cost or 0, uncut[PLAIN_BITS].cost or math.inf
        room = (FOR_BITS if can_cut else _AIM) * allowed_distance(search)
        if distance_of(uncut[bits]) <= room or costs[0] > _WORTHWHILE * costs[1]:
            break
    return trial or _Cuts(search).next(left, longest, has_new_data) if can_cut else Stop.NO_GAIN


def _finer(search: Search) -> SearchStep | None:
    """Where plain 8 bits gain, but lose too much, the layers that they harm most keep floats."""
    plain, latest = search.tried[1], search.tried[-1]
    gains = latest.exported and (latest.cost or 0) < _WORTHWHILE * (search.best.cost or 0)
    if not gains or latest.kept < 1 or latest.bits < PLAIN_BITS or latest.bound is None:
        return None
    most = allowed_distance(search) / (distance_of(plain) or 1)
    fitting = (x for x in _FINER_BITS if x > latest.bits and share_of_harm(x) <= most)
    bits = next(fitting, _FINER_BITS[-1])
    return SearchStep(1.0, bits) if bits > latest.bits else None


def cut_bits(search: Search) -> float:
    """Those that widths are chosen for: 8, unless they failed or gained nothing."""
    return min((x for x in search.tried[:2] if x.exported), key=lambda x: x.cost or 0).bits


class _Cuts:
    """Cuts take the bits of the `base`."""

    def __init__(self, search: Search) -> None:
        self.search, self.cuts = search, [x for x in search.tried if x.kept < 1]
        self.full = [x for x in self.cuts if not x.trial]
        self._allowed = allowed_distance(search)
        self.base = self._base()
        self.mildest = self._mildest(self.base)

    def _base(self) -> Candidate:
        """The cheapest uncut file that leaves cuts room. If only the float one does, a mild cut
        with bits may still cost less than a deep one without."""
        uncut = [x for x in self.search.tried if x.exported and x.kept == 1]
        roomy = (x for x in uncut if x.bits == FLOAT or distance_of(x) <= FOR_BITS * self._allowed)
        base = min(roomy, key=lambda x: x.cost or 0)
        if base.bits < FLOAT or not any(x.distances for x in self.cuts):
            return base

        def kept(file: Candidate) -> float:
            return kept_at(self.cuts, _AIM * self._allowed - distance_of(file))

        winning = (x for x in uncut if kept(x) <= self._mildest(x))
        return min([base, *winning], key=lambda x: kept(x) * (x.cost or 0))

    def _mildest(self, base: Candidate) -> float:
        """The mildest cut that would beat the best so far, going by the file most like it."""
        best = self.search.best.cost or 0
        alike = (x for x in self.search.tried if x.exported and x.bits == base.bits)
        near = min(alike, key=lambda x: abs((x.cost or 0) - best))
        return _WORTHWHILE * min(1, near.kept * best / (near.cost or 1))

    def trial(self, left: float) -> SearchStep | None:
        """Until one lies near the budget. None takes the time of a full cut that still fits. If
        none does, a trial is the only way to a cut, and is worth the risk of running out."""
        if not self.cuts:
            return SearchStep(_FIRST_CUT, cut_bits(self.search), trial=True)
        has_room = distance_of(self.cuts[-1]) + distance_of(self.base) <= self._allowed
        is_last_chance = left < self._overhead and not (self._rounded_trial() and has_room)
        if sum(x.trial for x in self.cuts) >= _MOST_TRIALS or (self.full and not is_last_chance):
            return None
        kept = min(self._aim(0, trial=True, last=is_last_chance), _WORTHWHILE**2)
        is_known = any(_WORTHWHILE < x.kept / kept < 1 / _WORTHWHILE for x in self.cuts)
        after = self._rounding / 2 if is_last_chance else self._overhead
        seconds = min(x.seconds for x in self.cuts[-2:])
        # A full cut goes a little deeper than its trial, and the last trial gets the file itself.
        could_win = kept * (1 if is_last_chance else _WORTHWHILE**2) <= self.mildest
        if is_known or left < seconds + after or not could_win:
            return None
        return SearchStep(round(kept, 3), cut_bits(self.search), trial=True)

    def next(self, left: float, longest: float, has_new_data: bool) -> SearchStep | Stop:
        rounds, spare = [x for x in self.full if x.retrained], left - self._overhead
        is_last = spare < 5 * self._overhead or len(rounds) >= len(_EARLY_ROUNDS)
        shares = (x.distances[1] / (x.distances[0] or 1) for x in rounds if x.distances)
        # On samples that refit has seen, it mends little, so only a short round may try that.
        is_promising = (
            min(shares, default=1) < _USELESS_SHARE if rounds else has_new_data or not is_last
        )
        retrains = longest > 0 and is_promising
        if len(self.full) >= _MOST_CUTS:
            return Stop.NO_GAIN
        if spare < 0:
            could_gain = self._fresh(0) or (retrains and (not rounds or self._fresh(longest)))
            return self._rounded_trial() or (Stop.OUT_OF_TIME if could_gain else Stop.NO_GAIN)
        # With no time to find out what retraining mends, a sure gain comes first.
        is_short = spare < 2 * self._overhead or (is_last and not rounds)
        if (is_short or not (retrains and self.full)) and (step := self._fresh(0)):
            return step
        if not retrains:
            return Stop.NO_GAIN
        share = 1.0 if is_last else _EARLY_ROUNDS[len(rounds)]
        seconds, most = (round(min(longest, x * spare), 3) for x in (share, 1))
        if step := self._further(seconds) or self._fresh(seconds):
            return step
        if not rounds:
            # What retraining mends is only a guess until it is tried.
            return SearchStep(round(_WORTHWHILE * self.mildest, 3), self.base.bits, seconds)
        if step := self._further(most) or self._fresh(most):
            return step
        return Stop.OUT_OF_TIME if self._fresh(longest) else Stop.NO_GAIN

    @property
    def _overhead(self) -> float:
        """The seconds that a cut and its file take, besides retraining."""
        if files := [x for x in self.full if x.exported and x.bits == self.base.bits]:
            return _SLOWER * max(x.seconds for x in files[-2:])
        # The first cut also pays for dividing the budget between the methods.
        latest = self.cuts[1:][-2:] or self.cuts
        return _SLOWER * (self._rounding + max(x.seconds * (1 + x.trial) for x in latest))

    @property
    def _rounding(self) -> float:
        """The seconds that the uncut network's file took."""
        return max(self.search.tried[1].seconds, self.base.seconds)

    def _room(self, seconds: float) -> float:
        allowed = allowed_distance(self.search, retrained=bool(seconds))
        return _AIM * allowed - distance_of(self.base)

    def _aim(self, seconds: float, *, trial: bool = False, last: bool = False) -> float:
        """It stays clear of cuts that failed. A failure says nothing of how far it was too deep,
        so only a trial risks the gap to one that worked. The `last` trial gets the file itself, and
        any other lies where the full cut will."""
        failed = max((x.kept for x in self.cuts if x.error), default=0)
        worked = min((x.kept for x in self.cuts if x.distances and x.kept > failed), default=1)
        least = _DEEPEST_CUT
        if failed:
            least = (failed + worked) / 2 if trial or worked == 1 else worked
        if not any(x.distances for x in self.cuts):
            return least
        distance = (_SAFE if last else 1) * self._room(seconds) / share_left(self.cuts, seconds)
        return max(least, kept_at(self.cuts, distance, quick=last))

    def _fresh(self, seconds: float) -> SearchStep | None:
        """A new cut, which is milder than any that missed with about as much retraining."""
        as_long = [x for x in self.full if 1.5 * x.retrained >= seconds and not x.error]
        missed = [x.kept for x in as_long if not x.is_within(self.search.max_drop)]
        kept = max([self._aim(seconds), *(x / _WORTHWHILE for x in missed)])
        if kept > self.mildest or any(_WORTHWHILE < kept / x.kept < 1.01 for x in as_long):
            return None
        return SearchStep(round(kept, 3), self.base.bits, seconds)

    def _further(self, seconds: float) -> SearchStep | None:
        """More of the latest retraining, once, if that may bring it within the budget."""
        *earlier, latest = self.cuts
        if not latest.retrained or latest.error or latest.is_within(self.search.max_drop):
            return None
        distance = latest.distances[0] * share_left(self.cuts, latest.retrained + seconds)
        is_repeated = any(x.retrained and x.kept == latest.kept for x in earlier)
        # The first round is short, and a long one could go deeper.
        could_beat = self._aim(seconds) < _WORTHWHILE * latest.kept
        if is_repeated or could_beat or latest.kept > self.mildest:
            return None
        step = SearchStep(latest.kept, self.base.bits, seconds, continues=True)
        return step if _AIM * distance <= self._room(seconds) else None

    def _rounded_trial(self) -> SearchStep | None:
        """With no time for a full refit, a trial that is within the budget serves as it is."""
        latest = self.cuts[-1]
        passes = latest.bound is not None and latest.bound <= self.search.max_drop
        if not (latest.trial and passes and latest.kept <= self.mildest):
            return None
        return SearchStep(latest.kept, self.base.bits, continues=True)
