"""A network's quality beside its original's, on the same samples."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import torch
from scipy.special import stdtrit

from mlbase.errors import InputError
from mlbase.tasks.measurement import Measurement

Source = Literal["validation", "test", "set-aside", "held-out", "fitted"]
_SAMPLES: dict[Source, str] = {
    "validation": "validation samples",
    "test": "test samples",
    "set-aside": "samples set aside from the data. No stage fitted them, but the original may "
    "have been trained on them",
    "held-out": "samples that this stage left out. An earlier one may have fitted other views of "
    "them, and the original may have been trained on them",
    "fitted": "samples that were also fitted, which flatters it: the data has too few to spare. "
    "Give validation=",
}


@dataclass(frozen=True)
class Comparison:
    """The measure `name` for the original, `before`, and for the result, `after`.

    `interval` holds after - before with 95% confidence, and `error` is that difference's standard
    error. Where the output has several parts, these are the figures of the one that lost most.
    `distance` is the task's mean distance from the original. `loss` and `others` are as in the
    result's `Measurement`. A classifier with labels also has a `modelled` drop and its standard
    error, which is smaller than the count's: see `mlbase.quality.label_model`.
    """

    name: str
    before: float
    after: float
    samples: int
    interval: tuple[float, float]
    error: float
    distance: float
    measured_on: Source
    higher_is_better: bool = True
    in_percent: bool = True
    loss: float = math.nan
    others: Mapping[str, float] = field(default_factory=dict)
    modelled: tuple[float, float] | None = None

    @classmethod
    def of(
        cls, before: Measurement, after: Measurement, samples: int, distance: float, source: Source
    ) -> "Comparison":
        """Both networks saw the same draws, so the interval is Student's for their difference.
        Another part may really have lost more than the one that seems to, so each end of the
        interval is the worst of the parts' ends."""
        if not (before.jackknife and after.jackknife):
            raise InputError(f"The task gives its {after.name} with no jackknife, so no interval.")
        old, change = before.jackknife.values, after.jackknife.minus(before.jackknife)
        errors = change.standard_error
        if distance == 0 and not change.values.any():
            errors = torch.zeros_like(errors)
        margins = errors * float(stdtrit(max(1, len(change.left_out) - 1), 0.975))
        # A drop is the change times its part's unit.
        units = torch.ones_like(old) if after.in_percent or len(old) == 1 else 1 / old.abs()
        drops = change.values * (units := -units if after.higher_is_better else units)
        worst = int(drops.argmax())
        ends = ((drops + x * margins * units.abs()).max() / units[worst] for x in (-1, 1))
        low, high = sorted(map(float, ends))
        return cls(
            after.name,
            float(old[worst]),
            float(after.jackknife.values[worst]),
            samples,
            (low, high),
            float(errors[worst]),
            distance,
            source,
            after.higher_is_better,
            after.in_percent,
            distance if math.isnan(after.loss) else after.loss,
            dict(after.others),
        )

    def widened(self, changes: Sequence[float]) -> "Comparison":
        """Where samples come in runs that are alike, a run is one draw. `changes` are after -
        before with each run left out, and the wider of the two intervals stands."""
        freedom = len(changes) - 1
        error = math.sqrt(freedom) * float(torch.tensor(changes).double().std(correction=0))
        margin, change = error * float(stdtrit(freedom, 0.975)), self.after - self.before
        low, high = min(self.interval[0], change - margin), max(self.interval[1], change + margin)
        return replace(self, interval=(low, high), error=max(self.error, error))

    @property
    def measurement(self) -> Measurement:
        return Measurement(self.name, self.after, self.loss, self.others)

    @property
    def bound(self) -> float:
        """The most that may really be lost, in `drop_unit`: the bad end of the `interval`."""
        low, high = self.interval
        return self.in_drop_units(-low if self.higher_is_better else high)

    @property
    def drop(self) -> float:
        """What was lost, in `drop_unit`. A gain is below zero."""
        return self.in_drop_units((self.before - self.after) * (1 if self.higher_is_better else -1))

    @property
    def drop_unit(self) -> str:
        return "points" if self.in_percent else "percent"

    def in_drop_units(self, change: float) -> float:
        """Points of a measure in percent, and percent of the original's value of any other."""
        if self.in_percent or not change:
            return change
        return 100 * change / abs(self.before) if self.before else change * math.inf

    def show(self, value: float) -> str:
        return f"{value:.2f}%" if self.in_percent else f"{value:.4g}"

    def __str__(self) -> str:
        change, low, high = (
            f"{x:+z.2f}" if self.in_percent else f"{x:+z.3g}"
            for x in (self.after - self.before, *self.interval)
        )
        others = ", ".join(f"{key} {value:.2f}%" for key, value in self.others.items())
        lines = [
            f"{titled(self.name)}: {self.show(self.before)} before, "
            f"{self.show(self.after)} after ({change}; 95% interval {low} to {high})",
            others and f"Beside it: {others}.",
            f"Measured on {self.samples:,} {_SAMPLES[self.measured_on]}.",
        ]
        return "\n".join(filter(None, lines))

    def to_json(self) -> dict[str, Any]:
        """JSON has no infinity and no NaN, so such a figure is written as text."""
        return {name: _as_json(value) for name, value in asdict(self).items()}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Comparison":
        figures = {n: float(content[n]) for n in ("before", "after", "error", "distance", "loss")}
        low, high = map(float, content["interval"])
        modelled = tuple(content.get("modelled") or ()) or None
        return cls(**{**content, **figures, "interval": (low, high), "modelled": modelled})


def titled(measure: str) -> str:
    """To start a line with. A name such as nDCG stays as it is."""
    return measure[0].upper() + measure[1:] if measure[:2].islower() else measure


def _as_json(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_as_json, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
