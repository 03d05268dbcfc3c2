"""One budget for several methods, by damage per unit of price.

A method's depth is x = -log(the fraction of the cost that it leaves). Fractions multiply, so depths
add up, and so do small distances. Quick trials give each method's distance D(x) alone. The budget's
depth is then divided so that the sum of the distances is least, which is where one more unit of
price would do the same damage in each. Methods may draw on the same slack, so the mixture has to
beat the best single method in a trial of its own.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

Depths = Mapping[str, float]
"""By method."""
Trial = Callable[[Depths], tuple[float, float]]
"""Cuts to these depths. Returns the depth in all that it reached, and the distance."""

_CELLS, _ROUNDS = 60, 2
# D grows as a power of the depth: the usual one beyond a lone point, and its limits.
_USUAL_POWER, _POWERS = 2.0, (1.0, 4.0)
# A trial speaks for depths within this factor of its own, and a division for nearer ones still.
_KNOWN, _SAME = 1.5, 1.2
# A smaller share of the depth is not worth another kind of change to the network.
_LEAST_SHARE = 0.15
# Mixtures in ResNet-18 and ResNet-50 measure at least this much more than the sum of their parts.
_OVER_THE_SUM = 1.25


@dataclass
class Curve:
    """One method's (depth, distance) `points`. It goes no deeper than `deepest`, and if it has only
    a few plans, they have the depths `steps`."""

    deepest: float
    steps: Sequence[float] = ()
    points: list[tuple[float, float]] = field(default_factory=list)

    def reached(self, depth: float) -> float:
        return min((step for step in self.steps if step >= depth - 1e-9), default=depth)

    def knows(self, depth: float, factor: float) -> bool:
        depth, factor = self.reached(depth), 1.001 if self.steps else factor
        return any(1 / factor < depth / x < factor for x, _ in self.points)

    def distance(self, depth: float) -> float:
        if not 0 < depth <= self.deepest + 1e-9:
            return math.inf if depth else 0.0
        xs, logs = np.log(sorted((self._stretched(x), d + 1e-12) for x, d in self.points)).T
        x, logs = math.log(self._stretched(self.reached(depth))), np.maximum.accumulate(logs)
        power = _USUAL_POWER
        if xs[-1] - xs[0] > math.log(_SAME):
            power = float(np.clip((logs[-1] - logs[0]) / (xs[-1] - xs[0]), *_POWERS))
        return float(np.exp(np.interp(x, xs, logs) + power * (x - np.clip(x, xs[0], xs[-1]))))

    def _stretched(self, depth: float) -> float:
        """The depth within that part of the cost which the method can remove."""
        return -math.log(max(1 - math.expm1(-depth) / math.expm1(-self.deepest), 0.01))


@dataclass
class Sharing:
    """What trials have shown under one kind of budget. Later budgets reuse it. Once trials have
    used up the `seconds`, each method gets only its first, and the curves stand for the rest."""

    curves: dict[str, Curve]
    seconds: float = math.inf
    _divided: list[Depths] = field(default_factory=list)

    def divide(self, depth: float, trial: Trial) -> Depths:
        """Only the shares count, since the last method to be planned fills what is left."""
        curves = self.curves
        if len(curves) < 2 or depth >= sum(curve.deepest for curve in curves.values()):
            return {name: curve.deepest for name, curve in curves.items()}
        for known in self._divided:
            if 1 / _SAME < sum(known.values()) / depth < _SAME:
                return known

        def timed(depths: Depths) -> tuple[float, float]:
            start, found = time.monotonic(), trial(depths)
            self.seconds -= time.monotonic() - start
            return found

        def measure(name: str, depth: float) -> None:
            reached, distance = timed({name: curves[name].reached(depth)})
            curves[name].points.append((max(reached, 1e-6), np.nan_to_num(distance, nan=1e30)))

        def refine(name: str, depth: float, factor: float) -> None:
            if self.seconds > 0 and not curves[name].knows(depth, factor):
                measure(name, depth)

        for name, curve in curves.items():
            if not curve.points:
                half = min(depth, curve.deepest) / 2
                measure(name, min(curve.steps, key=lambda x: abs(x - half), default=half))
        for _ in range(_ROUNDS):
            for name, own in self._least(depth).items():
                refine(name, own, _KNOWN)
        if len(depths := self._least(depth)) > 1:
            summed = sum(curves[name].distance(own) for name, own in depths.items())
            mixed = timed(depths)[1] if self.seconds > 0 else _OVER_THE_SUM * summed
            best = min(curves, key=lambda name: curves[name].distance(depth))
            if curves[best].distance(depth) < _KNOWN * mixed:
                refine(best, depth, _SAME)
            depths = depths if mixed < curves[best].distance(depth) else {best: depth}
        self._divided.append(depths)
        return depths

    def _least(self, depth: float) -> Depths:
        """By dynamic programming over cells of the depth."""
        cell, counts = depth / _CELLS, np.arange(_CELLS + 1)
        least, choices = np.where(counts, np.inf, 0), {}
        for name, curve in self.curves.items():
            own = np.array([curve.distance(count * cell) for count in counts])
            own[1 : math.ceil(_LEAST_SHARE * _CELLS)] = np.inf
            rest = counts[:, None] - counts
            sums = np.where(rest >= 0, least[rest.clip(0)] + own, np.inf)
            least, choices[name] = sums.min(1), sums.argmin(1)
        left, depths = int(np.flatnonzero(least < np.inf)[-1]), {}
        for name in reversed(choices):
            depths[name] = cell * (count := int(choices[name][left]))
            left -= count
        return {name: depths[name] for name in choices if depths[name]}
