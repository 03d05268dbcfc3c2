"""What a search for `max_drop` tried and chose, as data and in words."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from gnnprune.reports.text import align
from mlbase.quality.comparison import Comparison

FLOAT, PLAIN_BITS = 32, 8
COST_UNITS = {"latency": ("ms", 1), "size": ("MB", 1e6), "energy": ("µJ", 1e6)}
"""By `minimize`, the unit that a candidate's cost is shown in."""


def share_of_harm(bits: float) -> float:
    """Beside plain 8 bits. Each further bit would leave a quarter of the squared error."""
    return min(1.0, 4.0 ** (PLAIN_BITS - bits))


@dataclass(frozen=True)
class Candidate:
    """A cut that aims at the fraction `kept` of the cost, `retrained` for so many seconds, with a
    mean of `bits` for a weight. Above 8, it has 8 bits, and floats where those do most harm, so
    that it errs as so many bits would.

    `cost` is in milliseconds, bytes or picojoules. If it was `exported`, that and `quality` are its
    file's. If not, `quality` is the float cut's and `cost` is an estimate: it was a `trial` with a
    quick refit, or lost too much to be worth a file. One with an `error` has neither. `bound` is
    the most that it may lose, with the margin. `distances` are from the original, after refit and
    after any retraining, in float. `seconds` is what it took, besides retraining. If the model
    generates, times are per token, and `first_token_ms` is that of the prompt or the source.
    """

    kept: float = 1.0
    bits: float = FLOAT
    retrained: float = 0.0
    quality: Comparison | None = None
    cost: float | None = None
    exported: bool = False
    error: str | None = None
    bound: float | None = None
    distances: tuple[float, ...] = ()
    seconds: float = 0.0
    trial: bool = False
    first_token_ms: float | None = None

    @property
    def name(self) -> str:
        if self.trial:
            return f"trial at {self.kept:.0%}"
        bits = f"{self.bits:g} bits" * (self.bits < FLOAT)
        if has_floats := PLAIN_BITS < self.bits < FLOAT:
            bits = f"{PLAIN_BITS} bits, floats for {1 - share_of_harm(self.bits):.0%} of their harm"
        steps = [
            f"cut to {self.kept:.0%}" * (self.kept < 1),
            f"retrained {self.retrained:.0f} s" * bool(self.retrained),
            bits,
        ]
        if self.kept == 1 and not has_floats:
            return f"plain {bits}" if bits else "original"
        return ", ".join(filter(None, steps))

    def is_within(self, max_drop: float) -> bool:
        return self.exported and self.bound is not None and self.bound <= max_drop


@dataclass(frozen=True)
class Search:
    """The original is the first that was `tried`. `notes` are for the user. `held_back` names what
    stood in the way of a better result, and `predicted_for` the machine whose table gave the times.
    """

    max_drop: float
    minimize: str
    tried: tuple[Candidate, ...] = ()
    notes: tuple[str, ...] = ()
    seconds: float = 0.0
    held_back: str = ""
    predicted_for: str = ""

    @property
    def chosen(self) -> int:
        """The place of the cheapest one within the budget, or else of the original."""
        within = [i for i, x in enumerate(self.tried) if not i or x.is_within(self.max_drop)]
        return min(within, key=lambda place: self.tried[place].cost or 0)

    @property
    def best(self) -> Candidate:
        return self.tried[self.chosen]

    @property
    def budget(self) -> str:
        first = self.tried[0].quality
        assert first
        unit = first.drop_unit.removesuffix("s") if self.max_drop == 1 else first.drop_unit
        return f"{self.max_drop:g} {unit}"

    @property
    def headline(self) -> str:
        best, (unit, size) = self.best, COST_UNITS[self.minimize]
        if best.cost is None:
            return best.name
        unit += " a token" * (self.minimize == "latency" and best.first_token_ms is not None)
        share = best.cost / (self.tried[0].cost or 1)
        return f"{best.name}: {best.cost / size:.3g} {unit}, {share:.1%} of the original's"

    def verdict(self, place: int) -> str:
        candidate = self.tried[place]
        if candidate.error:
            return f"failed: {candidate.error}"
        if candidate.trial:
            return "trial"
        if place == self.chosen:
            return "chosen"
        if not place or candidate.is_within(self.max_drop):
            return "within"
        return "too far" if candidate.exported else "too far, no file"

    def rows(self) -> list[list[str]]:
        """A table of the candidates, under its titles."""
        (unit, size), first = COST_UNITS[self.minimize], self.tried[0].quality
        assert first
        rows = [["candidate", first.name, "drop", "at most", unit]]
        for x in self.tried:
            figures = ["", "", "", ""]
            if x.quality and x.cost is not None:
                bound = "" if x.bound is None else f"{x.bound:.2f}"
                cost = f"{'' if x.exported else 'about '}{x.cost / size:.3g}"
                figures = [
                    x.quality.show(x.quality.after),
                    f"{x.quality.drop + 0:.2f}",
                    bound,
                    cost,
                ]
            rows.append([x.name, *figures])
        return rows

    @property
    def summary(self) -> str:
        best, plain = self.best, self.tried[1:2]
        gains = [
            f"{x.cost / best.cost:.3g} times less than {'the ' * (not place)}{x.name}"
            for place, x in enumerate([self.tried[0], *plain])
            if x.cost and best.cost and x.cost > best.cost
        ]
        lines = [
            f"The least {self.minimize} for a drop of at most {self.budget}, "
            f"after {self.seconds:.0f} s, is {self.headline}.",
            f"That is {', and '.join(gains)}." * bool(gains),
            self._first_token,
            self.predicted_for and f"Times are predicted for {self.predicted_for}.",
            self.held_back and f"The search was held back by {self.held_back}.",
            *(f"{x.name.capitalize()} failed: {x.error}" for x in self.tried if x.error),
            *self.notes,
        ]
        return "\n".join(filter(None, lines))

    @property
    def _first_token(self) -> str:
        after, before = self.best.first_token_ms, self.tried[0].first_token_ms
        return (
            f"The first token takes {after:.3g} ms, and the original's {before:.3g}."
            if after
            else ""
        )

    def __str__(self) -> str:
        lines = align(self.rows()).splitlines()
        verdicts = ["", *(self.verdict(i).partition(":")[0] for i in range(len(self.tried)))]
        table = zip(lines, verdicts, strict=True)
        rows = (f"{line:{len(lines[0])}}  {word}".rstrip() for line, word in table)
        return "\n".join([self.summary, "", *rows])

    def to_json(self) -> dict[str, Any]:
        tried = [
            asdict(replace(x, quality=None)) | {"quality": x.quality and x.quality.to_json()}
            for x in self.tried
        ]
        return asdict(replace(self, tried=())) | {"tried": tried}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Search":
        def candidate(own: Mapping[str, Any]) -> Candidate:
            quality = own["quality"] and Comparison.from_json(own["quality"])
            return Candidate(**{**own, "quality": quality, "distances": tuple(own["distances"])})

        tried, notes = tuple(map(candidate, content["tried"])), tuple(content["notes"])
        words = {name: content.get(name, "") for name in ("held_back", "predicted_for")}
        return cls(
            content["max_drop"], content["minimize"], tried, notes, content["seconds"], **words
        )
