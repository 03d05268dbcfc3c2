"""The bookkeeping that operator rules use to follow each channel index."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from graphs.program import Op, Program, Ref

Ids = np.ndarray | None
"""One id for each index along an axis, or None if no index of that axis can go."""

Axes = list[Ids]
Rule = Callable[[Op, "Tracker"], Axes | list[Axes]]
"""Ties or pins an operator's input ids, and returns its output's axes (a list, if several)."""


class NoRule(Exception):
    """A rule does not cover this use of its operator, so its channels are pinned."""


class Tracker:
    """Gives every index of every channel axis an id, and records which ids must go together."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.count = 0
        self.values: dict[str, Any] = {}
        self.ties: list[tuple[np.ndarray, np.ndarray]] = []
        self.pins: list[tuple[np.ndarray, str]] = []
        self.writers: list[tuple[Op, int, np.ndarray]] = []
        self.readers: list[tuple[Op, int, np.ndarray]] = []

    def fresh(self, size: int) -> np.ndarray:
        self.count += size
        return np.arange(self.count - size, self.count)

    def shape(self, value: Ref | Op) -> tuple[int, ...]:
        return tuple(self.program.examples[value.name].shape)

    def is_tensor(self, argument: Any) -> bool:
        return isinstance(argument, Ref) and isinstance(self.program.example(argument), Tensor)

    def axes(self, value: Ref) -> Axes:
        """A copy of the value's axes. A parameter or buffer gets new ids when first seen."""
        if value.name not in self.values:
            cuttable = value.name in self.program.tensors and not value.name.startswith("constant:")
            self.values[value.name] = [
                self.fresh(size) if cuttable and size > 1 else None for size in self.shape(value)
            ]
        return list(self.values[value.name])

    def tie(self, op: Op, *lined_up: Ids) -> Ids:
        """Make index i of each of these axes stay or go together."""
        known = [ids for ids in lined_up if ids is not None]
        if not known:
            return None
        self.ties += [(known[0], ids) for ids in known[1:]]
        if len(known) < len(lined_up):
            self.pin(f"they line up with a fixed width at {op}", known[0])
        return known[0]

    def pin(self, reason: str, *axes: Ids) -> None:
        self.pins += [(ids, reason) for ids in axes if ids is not None]

    def pin_value(self, reason: str, name: str) -> None:
        """Pin every axis of a value, which may be a list of tensors."""
        if self.is_tensor(Ref(name)):
            self.pin(reason, *self.axes(Ref(name)))
        else:
            for axes in self.values.get(name, []):
                self.pin(reason, *axes)

    def fixed(self, op: Op, size: int) -> np.ndarray:
        """Ids for indices that cannot go, on an axis where others can."""
        ids = self.fresh(size)
        self.pin(f"they line up with a fixed width at {op}", ids)
        return ids
