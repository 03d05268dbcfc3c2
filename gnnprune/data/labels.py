"""From the labels in the data to the numbers of a model's classes."""

import re
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from trainloop.errors import InputError

_LISTED = 12


@dataclass(frozen=True)
class ModelClasses:
    """The names of a model's classes, in the order of its scores."""

    names: tuple[str, ...]

    def numbers(self, labels: Collection[str]) -> dict[str, int]:
        """The class of each label that the model has. A label is a name, in any letter case, or
        a number. Names may be numbers themselves, such as 1 to 5 stars, and then come first."""
        named = self._named(labels)
        if len(named) == len(labels):
            return named
        whole = {x: int(float(x)) for x in labels if re.fullmatch(r"\d{1,9}(\.0*)?", x)}
        return named | {x: number for x, number in whole.items() if number < len(self.names)}

    def of_ordered(self, classes: Sequence[str], where: str) -> list[int]:
        """The model's class for each of a data set's own, which come in an order of their own.
        That order is trusted only if no name says otherwise."""
        found = self.numbers(classes)
        if not (lacking := [name for name in classes if name not in found]):
            return [found[name] for name in classes]
        in_place = all(found.get(name, index) == index for index, name in enumerate(classes))
        if len(classes) != len(self.names) or not in_place:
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
        found = {label: known.get(label, known.get(label.casefold())) for label in labels}
        return {label: index for label, index in found.items() if index is not None}
