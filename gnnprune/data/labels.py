"""From the labels in the data to the numbers of a model's classes."""

import re
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from mlbase.errors import InputError

_LISTED = 12
_DIGITS = re.compile(r"\d+")


@dataclass(frozen=True)
class ModelClasses:
    """The names of a model's classes, in the order of its scores. Where the data has several
    splits, `seen` are the labels in all of them, so that each is read alike."""

    names: tuple[str, ...]
    seen: frozenset[str] = frozenset()

    def numbers(self, labels: Collection[str], where: str) -> dict[str, int]:
        """The class of each label that the model has. A label is a name, in any letter case, or
        a number. Names may be numbers themselves, and then come first."""
        labels = {*labels, *self.seen}
        named = self._named(labels)
        if len(named) == len(labels):
            return named
        whole = {x: number for x in labels if (number := _whole_number(x)) is not None}
        by_place = {x: number for x, number in whole.items() if 0 <= number < len(self.names)}
        stated = self._numbers_in_names()
        by_name = {x: stated[number] for x, number in whole.items() if number in stated}
        if len(by_name) < len(whole) or by_name == by_place:
            return named | by_place
        if len(by_place) < len(whole):
            return named | by_name
        label = min(x for x in whole if by_name[x] != by_place[x])
        raise InputError(
            f"{where}: the label '{label}' is ambiguous. It may be '{self.names[by_name[label]]}', "
            f"or counting from 0, '{self.names[by_place[label]]}'. Give the data's labels in the "
            f"model's order: --classes={','.join(map(str, stated))} or "
            f"--classes={','.join(map(str, range(len(self.names))))}."
        )

    def of_ordered(self, classes: Sequence[str], where: str) -> list[int]:
        """The model's class for each of a data set's own, which come in an order of their own.
        That order counts only if most names bear it out, or one side's are only codes."""
        found = self._abbreviated(classes) | ModelClasses(self.names).numbers(classes, where)
        if not (lacking := [name for name in classes if name not in found]):
            return [found[name] for name in classes]
        in_place = all(found.get(name, index) == index for index, name in enumerate(classes))
        are_codes = any(all(map(_DIGITS.search, names)) for names in (classes, self.names))
        is_sure = in_place and (are_codes or len(found) >= len(lacking))
        if len(classes) != len(self.names) or not is_sure:
            raise self.lacks(lacking[0], where)
        warnings.warn(
            f"{where}: the model has other names for the classes, so they are matched by their "
            f"order: '{lacking[0]}' is taken as '{self.names[classes.index(lacking[0])]}'. "
            "--classes gives another order.",
            stacklevel=2,
        )
        return list(range(len(classes)))

    def lacks(self, label: str, where: str) -> InputError:
        listed = ", ".join(self.names[:_LISTED]) + (", ..." if self.names[_LISTED:] else "")
        return InputError(
            f"{where}: the model lacks the label '{label}'. It has {listed}, numbered 0 to "
            f"{len(self.names) - 1}. --classes gives the data's names in the model's order."
        )

    def _named(self, labels: Collection[str]) -> dict[str, int]:
        known = {name.casefold(): index for index, name in enumerate(self.names)}
        known |= {name: index for index, name in enumerate(self.names)}
        found = {
            label: next((known[x] for x in _spellings(label) if x in known), None)
            for label in labels
        }
        return {label: index for label, index in found.items() if index is not None}

    def _numbers_in_names(self) -> dict[int, int]:
        """From 2 to the class "2 stars", if each name has a number of its own."""
        found = [_DIGITS.findall(name) for name in self.names]
        stated = {int(own[0]): index for index, own in enumerate(found) if len(own) == 1}
        return stated if len(stated) == len(self.names) else {}

    def _abbreviated(self, classes: Sequence[str]) -> dict[str, int]:
        """Such as neg and pos for NEGATIVE and POSITIVE, if they pair off."""
        found = {
            own: index
            for own in classes
            for index, name in enumerate(self.names)
            if own.isalpha() and name.isalpha() and _one_starts(own.casefold(), name.casefold())
        }
        return found if len(set(found.values())) == len(classes) == len(self.names) else {}


def _one_starts(one: str, other: str) -> bool:
    return one.startswith(other) or other.startswith(one)


def _spellings(label: str) -> list[str]:
    number = _whole_number(label)
    return [label, label.casefold(), *([] if number is None else [str(number)])]


def _whole_number(label: str) -> int | None:
    """Spreadsheets and NumPy write 1 as 1.0, 1,0 or 1E+00."""
    if not re.fullmatch(r"[+-]?\d{1,9}(\.\d*|,00?)?([eE][+-]?\d{1,2})?", label):
        return None
    number = float(label.replace(",", "."))
    return int(number) if number.is_integer() else None
