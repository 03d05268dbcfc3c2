"""How a setting is declared and checked."""

import difflib
import math
from collections.abc import Callable, Iterable
from dataclasses import Field, dataclass, field, fields
from numbers import Real
from typing import Any


class SettingsError(ValueError):
    """A setting is out of range, or contradicts another."""


@dataclass(frozen=True)
class Range:
    description: str
    holds: Callable[[Any], bool]


POSITIVE = Range("above 0", lambda value: 0 < value < math.inf)
NOT_NEGATIVE = Range("0 or more", lambda value: 0 <= value < math.inf)
FINITE = Range("a finite number", math.isfinite)
SEED = Range("from 0 to 4294967295", lambda value: 0 <= value < 2**32)
REMOVED = Range("a fraction from 0 to below 1", lambda value: 0 <= value < 1)
KEPT = Range("a fraction above 0 and at most 1", lambda value: 0 < value <= 1)


def one_of(*choices: str) -> Range:
    return Range(" or ".join(choices), choices.__contains__)


def option(
    default: Any,
    help: str,
    valid: Range | None = None,
    *,
    kw_only: bool = False,
    **parser_options: Any,
) -> Any:
    """`kw_only` adds a setting without moving the positions of the released ones."""
    metadata = {"help": help, "valid": valid, **parser_options}
    return field(default=default, kw_only=kw_only, metadata=metadata)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence, after a space, that offers the nearest known name, or nothing."""
    by_key = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), by_key, n=1)
    return f" Did you mean {by_key[nearest[0]]}?" if nearest else ""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Checked:
    """Checks each field against its range."""

    def __post_init__(self) -> None:
        for item in fields(self):
            value = getattr(self, item.name)
            if isinstance(value, list):
                value = tuple(value)
                object.__setattr__(self, item.name, value)
            for part in value if isinstance(value, tuple) else [value]:
                if part is not None and (wanted := _unmet(item, part)):
                    shown = repr(part) if isinstance(part, str) and _is_number(item) else part
                    raise SettingsError(f"{flag(item.name)} must be {wanted}, not {shown}.")


def _kind(item: Field[Any]) -> Any:
    return item.metadata.get("type", type(item.default))


def _is_number(item: Field[Any]) -> bool:
    return _kind(item) in (int, float)


def _unmet(item: Field[Any], value: Any) -> str:
    """What the value should have been, if it is something else."""
    valid, kind = item.metadata["valid"], _kind(item)
    if kind is bool and value not in (True, False):
        return "True or False"
    if _is_number(item) and not isinstance(value, Real):
        return "a number"
    if kind is int and value % 1:
        return "a whole number"
    return valid.description if valid and not valid.holds(value) else ""
