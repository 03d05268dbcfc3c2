"""A network's quality beside its original's, on the same samples."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from trainloop.tasks.task import Measurement

Source = Literal["validation", "test", "set-aside", "fitted"]
_SAMPLES: dict[Source, str] = {
    "validation": "validation samples",
    "test": "test samples",
    "set-aside": "samples set aside from the data. No stage fitted them, but the original may "
    "have been trained on them",
    "fitted": "samples that were also fitted, which flatters it: the data has too few to spare. "
    "Give validation=",
}


@dataclass(frozen=True)
class Comparison:
    """The measure `name` for the original, `before`, and for the result, `after`.

    `interval` holds after - before with 95% confidence, and `error` is that difference's standard
    error. Both come from the pairs of scores. `distance` is the task's mean distance from the
    original. `loss` and `others` are as in the result's `Measurement`.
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

    @property
    def measurement(self) -> Measurement:
        return Measurement(self.name, self.after, self.loss, self.others)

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
            f"{x:+.2f}" if self.in_percent else f"{x:+.3g}"
            for x in (self.after - self.before, *self.interval)
        )
        return (
            f"{self.name[0].upper()}{self.name[1:]}: {self.show(self.before)} before, "
            f"{self.show(self.after)} after ({change}; 95% interval {low} to {high})\n"
            f"Measured on {self.samples:,} {_SAMPLES[self.measured_on]}."
        )

    def to_json(self) -> dict[str, Any]:
        """JSON has no infinity and no NaN, so such a figure is written as text."""
        return {name: _as_json(value) for name, value in asdict(self).items()}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Comparison":
        figures = {n: float(content[n]) for n in ("before", "after", "error", "distance", "loss")}
        low, high = map(float, content["interval"])
        return cls(**{**content, **figures, "interval": (low, high)})


def _as_json(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_as_json, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
