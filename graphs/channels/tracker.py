"""The bookkeeping that operator rules use to follow each channel index."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from graphs.channels.widths import Width
from graphs.ir.program import Op, Program, Ref
from graphs.ir.sizes import Attribute, Dimension, leaves, origin_of

Ids = np.ndarray | None
"""One id for each index along an axis, or None if no index of that axis can go."""

Axes = list[Ids]
Rule = Callable[[Op, "Tracker"], Axes | list[Axes]]
"""Ties or pins an operator's input ids, and returns its output's axes (a list, if several)."""

Place = tuple[Op, str, int, np.ndarray]
"""An operator, the name of one of its operands, an axis of that, and the ids along it."""


def untracked(shape: Sequence[int]) -> Axes:
    return [None] * len(shape)


class NoRule(Exception):
    """A rule does not cover this use of its operator, so its channels are pinned."""


@dataclass(frozen=True, eq=False)
class Claim:
    """`number`, from the user's code or a second width, must equal `width` after any cut."""

    op: Op
    number: Any
    width: Width


class Tracker:
    """Gives every index of every channel axis an id, and records which ids must go together."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.count = 0
        self.values: dict[str, Any] = {}
        self.ties: list[tuple[np.ndarray, np.ndarray]] = []
        self.pins: list[tuple[np.ndarray, str]] = []
        self.claims: list[Claim] = []
        self.scales: list[tuple[Op, Any, float]] = []
        self.writers: list[Place] = []
        self.readers: list[Place] = []
        self.mixers: list[Place] = []
        self.written: set[int] = set()
        self.sized_alike: set[int] = set()

    def fresh(self, size: int) -> np.ndarray:
        self.count += size
        return np.arange(self.count - size, self.count)

    def shape(self, value: Ref | Op) -> tuple[int, ...]:
        return tuple(self.program.examples[value.name].shape)

    def is_tensor(self, argument: Any) -> bool:
        return isinstance(argument, Ref) and self.is_tensor_name(argument.name)

    def is_tensor_name(self, name: str) -> bool:
        return isinstance(self.program.examples[name], Tensor)

    def axes(self, value: Ref) -> Axes:
        """A copy of the value's axes. A parameter or buffer gets new ids when first seen."""
        if value.name not in self.values:
            cuttable = value.name in self.program.tensors and not value.name.startswith("constant:")
            self.values[value.name] = [
                self.fresh(size) if cuttable and size > 1 else None for size in self.shape(value)
            ]
        return list(self.values[value.name])

    def ids_of(self, dimension: Dimension) -> Ids:
        name = self.program.measured.get(dimension.tensor)
        return self.values[name][dimension.axis] if name in self.values else None

    def is_written(self, ids: Ids) -> bool:
        """Whether a layer made any of these, unlike the ids of a position table's rows."""
        return ids is not None and not self.written.isdisjoint(ids.tolist())

    def follows_channels(self, number: Any) -> bool:
        """Whether a number in forward was computed from some tensor's count of channels, or from an
        axis that was `sized_alike`."""
        origins = map(origin_of, leaves(number))
        axes = [self.ids_of(origin) for origin in origins if isinstance(origin, Dimension)]
        return any(
            ids is not None and (self.is_written(ids) or ids[0] in self.sized_alike) for ids in axes
        )

    def reads_attribute(self, number: Any) -> bool:
        return any(isinstance(origin_of(leaf), Attribute) for leaf in leaves(number))

    def may_change(self, number: Any) -> bool:
        return self.follows_channels(number) or self.reads_attribute(number)

    def tie(self, op: Op, *lined_up: Ids) -> Ids:
        """Make index i of each of these axes stay or go together."""
        known = [ids for ids in lined_up if ids is not None]
        if len(known) < len(lined_up):
            self.pin(f"they line up with a fixed width at {op}", *known)
            return None
        self.ties += [(known[0], ids) for ids in known[1:]]
        return next(filter(self.is_written, known), known[0] if known else None)

    def tie_runs(self, op: Op, ids: Ids, length: int) -> Ids:
        """Make each run of `length` neighbours go together. Returns an id for each run."""
        return None if ids is None else self.tie(op, *ids.reshape(-1, length).T)

    def tie_parts(self, op: Op, ids: Ids, parts: int) -> Ids:
        """Make the axis's equal parts lose the same positions. Returns one part."""
        return None if ids is None else self.tie(op, *ids.reshape(parts, -1))

    def keep_equal(self, op: Op, ids: Ids, parts: int) -> None:
        """Make the axis's equal parts lose the same number, at whichever positions."""
        if ids is not None:
            first, *others = (Width.of(part, len(part)) for part in ids.reshape(parts, -1))
            self.claims += [Claim(op, first, other) for other in others]

    def claim(self, op: Op, number: Any, ids: Ids, size: int) -> None:
        """Record that forward gave `number` as the count of these ids. None claims nothing."""
        if number is not None and (ids is not None or origin_of(number)):
            self.claims.append(Claim(op, number, Width.of(ids, size)))

    def write(self, op: Op, weight: Ref, axis: int, ids: Ids) -> None:
        """Record that `op` makes these channels, from this axis of a weight. Only such can go."""
        if ids is not None:
            self.written.update(ids.tolist())
            self.writers.append((op, weight.name, axis, ids))

    def mix(self, op: Op, operand: Ref, *axes: int) -> None:
        """Record that `op` combines the operand's indices along these axes, so gates act here."""
        tracked = self.axes(operand)
        for axis in axes:
            if (ids := tracked[axis]) is not None:
                self.mixers.append((op, operand.name, axis % len(tracked), ids))

    def pin(self, reason: str, *axes: Ids) -> None:
        self.pins += [(ids, reason) for ids in axes if ids is not None]

    def pin_value(self, reason: str, name: str) -> None:
        """Pin every axis of a value, which may be a list of tensors."""
        if self.is_tensor_name(name):
            self.pin(reason, *self.axes(Ref(name)))
        else:
            for axes in self.values.get(name, []):
                self.pin(reason, *axes)

    def fixed(self, op: Op, size: int) -> np.ndarray:
        """Ids for indices that cannot go, on an axis where others can."""
        ids = self.fresh(size)
        self.pin(f"they line up with a fixed width at {op}", ids)
        return ids
