"""How a setting is declared: its type says what it takes, and its docstring is its `--help`."""

import difflib
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import Field, dataclass, fields
from numbers import Real
from typing import Annotated, Any, Literal, get_args, get_origin


class SettingsError(ValueError):
    """A setting is out of range, or contradicts another."""


@dataclass(frozen=True)
class Range:
    description: str
    holds: Callable[[Any], bool]
    metavar: str | None = None


def between(low: int, high: float = math.inf) -> Range:
    description = f"from {low} to {high}" if high < math.inf else f"{low} or more"
    return Range(description, lambda value: low <= value <= high and value < math.inf)


def one_of(*choices: object) -> Range:
    words = list(map(str, choices))
    return Range(" or ".join(words), choices.__contains__, f"{{{','.join(words)}}}")


_POSITIVE = Range("above 0", lambda value: 0 < value < math.inf)
_KEPT = Range("a fraction above 0 and at most 1", lambda value: 0 < value <= 1)

# Beside a range, an annotation may give the word that stands for the value in `--help`.
Positive = Annotated[float, _POSITIVE]
NotNegative = Annotated[float, between(0)]
KeptFraction = Annotated[float, _KEPT, "FRACTION"]
Seconds = Annotated[float, _POSITIVE, "SECONDS"]
Count = Annotated[int, _POSITIVE, "N"]
Epochs = Annotated[int, between(0), "EPOCHS"]
Seed = Annotated[int, between(0, 2**32 - 1)]
Name = Annotated[str, "NAME"]
File = Annotated[str, "FILE"]
Folder = Annotated[str, "DIR"]


@dataclass(frozen=True)
class Setting:
    """A field, as its type describes it. A tuple takes several values of its `kind`. The field's
    metadata may state `nargs` itself, `aliases`, or a `parser` for a list that is one word."""

    name: str
    default: Any
    kind: type
    valid: Range | None = None
    metavar: str | None = None
    nargs: int | str | None = None
    aliases: tuple[str, ...] = ()
    parser: Callable[[str], Any] | None = None

    @classmethod
    def of(cls, item: Field[Any]) -> "Setting":
        kind: Any = item.type
        found: dict[str, Any] = {}
        while origin := get_origin(kind):
            kind, *rest = parts = get_args(kind)
            if origin is tuple and "parser" not in item.metadata:
                found["nargs"] = "+"
            elif origin is Literal:
                kind, found["valid"] = type(kind), one_of(*parts)
            elif origin is Annotated:
                found |= {"valid" if isinstance(x, Range) else "metavar": x for x in rest}
        return cls(item.name, item.default, kind, **found | dict(item.metadata))

    def parse(self, words: Sequence[Any]) -> Any:
        """The value that these words of a command line or a file stand for."""
        if self.parser:
            return self.parser(",".join(words))
        if words[1:] and self.nargs != "+":
            raise SettingsError(f"{flag(self.name)} takes one value, and not {len(words)}.")
        values = list(words)
        for index, word in enumerate(words):
            with suppress(ValueError):  # What is no number stays text, which `check` refuses.
                values[index] = word if self.kind is bool else self.kind(word)
            self.check(values[index])
        return values if self.nargs else values[0]

    def check(self, value: Any) -> None:
        if self.kind is bool and value not in (True, False):
            wanted = "True or False"
        elif self.kind in (int, float) and not isinstance(value, Real):
            wanted, value = "a whole number" if self.kind is int else "a number", repr(value)
        elif self.kind is int and value % 1:
            wanted = "a whole number"
        elif self.valid and not self.valid.holds(value):
            wanted = self.valid.description
        else:
            return
        raise SettingsError(f"{flag(self.name)} must be {wanted}, not {value}.")


@dataclass(frozen=True)
class Checked:
    """Checks each field against its type."""

    def __post_init__(self) -> None:
        for option in map(Setting.of, fields(self)):
            if isinstance(value := getattr(self, option.name), list):
                object.__setattr__(self, option.name, value := tuple(value))
            for part in value if isinstance(value, tuple) else [value]:
                if part is not None:
                    option.check(part)

    def changed(self, names: Iterable[str]) -> list[str]:
        """The flags of those that do not have their defaults."""
        return [flag(name) for name in names if getattr(self, name) != getattr(type(self), name)]

    def check_exclusive(self, *names: str) -> None:
        if len(given := self.changed(names)) > 1:
            raise SettingsError(f"Give only one of {' and '.join(given)}.")


def did_you_mean(word: str, known: Iterable[str], otherwise: str = "") -> str:
    """A sentence, after a space, that offers the nearest known name, or else says `otherwise`."""
    by_key = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), by_key, n=1)
    return f" Did you mean {by_key[nearest[0]]}?" if nearest else f" {otherwise}".rstrip()


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
