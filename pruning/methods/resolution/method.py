"""The smaller sizes at which a network runs, and the edit that takes it to one."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from graphs.ir.kinds import COPIES
from graphs.ir.program import Program
from graphs.ir.tracing.agreement import output_if_it_runs
from mlbase.batches import tensors_in
from mlbase.modules import integer_attributes, named_tensors, set_integer_attributes
from pruning.core.costs import Cost
from pruning.core.edits import Edit, Masks, applied
from pruning.core.methods import Inapplicable, Method, Subject
from pruning.core.surgery import replace_tensors
from pruning.methods.resolution.shrinking import Shrinking, is_image, put_shrinking, shrinkings_in

Sides = tuple[int, int]
_MOST_SIZES, _SMALLEST_SHARE, _MOST_STATED = 8, 0.4, 2


@dataclass(frozen=True)
class PositionTable:
    """A stored tensor with an entry for each cell of a `grid`. Those follow `leading` others along
    `axis`, or with None there lie on that axis and the next."""

    name: str
    grid: Sides
    axis: int
    leading: int | None

    def resampled(self, x: Tensor, grid: Sequence[int]) -> Tensor:
        if self.leading is None:
            return _resampled(x, self.axis, grid)
        others, cells = x.tensor_split([self.leading], self.axis)
        cells = _resampled(cells.unflatten(self.axis, self.grid), self.axis, grid)
        return torch.cat([others, cells.flatten(self.axis, self.axis + 1)], self.axis)


def _resampled(x: Tensor, axis: int, grid: Sequence[int]) -> Tensor:
    maps = x.detach().movedim((axis, axis + 1), (-2, -1))
    flat = F.interpolate(
        maps.reshape(1, -1, *maps.shape[-2:]), grid, mode="bicubic", antialias=True
    )
    return flat.reshape(*maps.shape[:-2], *grid).movedim((-2, -1), (axis, axis + 1))


@dataclass(frozen=True, eq=False)
class ShrinkImages(Edit):
    """Images of these `sides` become `smaller`. The `tables` of positions follow, and so do the
    attributes of the `stated` names, by which the module checks its input."""

    sides: Sides
    smaller: Sides
    tables: Sequence[PositionTable]
    stated: Collection[str]
    program: Program

    kind, method, thins, changes_gain = "shrink-images", "resolution", True, True

    def apply(self, model: nn.Module) -> None:
        own = named_tensors(model)
        replace_tensors(
            model, {x.name: x.resampled(own[x.name], self._scaled(x.grid)) for x in self.tables}
        )
        attributes = defaultdict[str, dict[str, Any]](dict)
        for path, name, size in _stating(model, self.sides):
            if name in self.stated:
                attributes[path][name] = self.smaller[0] if isinstance(size, int) else self.smaller
        set_integer_attributes(model, attributes)
        put_shrinking(model, Shrinking(*zip(self.smaller, self.sides, strict=True)))

    def price(self, cost: Cost) -> Cost:
        share = math.prod(self.smaller) / math.prod(self.sides)
        return cost.thinned(self.program, dict.fromkeys(_on_maps(self.program), share))

    def to_json(self) -> dict[str, Any]:
        return {"from": self.sides, "to": self.smaller, "tables": [x.name for x in self.tables]}

    @property
    def notes(self) -> dict[str, str]:
        return {"": "{} x {} pixels in place of {} x {}".format(*self.smaller, *self.sides)}

    def _scaled(self, grid: Sides) -> list[int]:
        return [
            round(n * new / old) for n, new, old in zip(grid, self.smaller, self.sides, strict=True)
        ]


def _stating(model: nn.Module, sides: Sides) -> Iterator[tuple[str, str, Any]]:
    """The attributes that equal the image's size, though some may be widths."""
    for path, own in integer_attributes(model).items():
        for name, size in own.items():
            if ((size, size) if isinstance(size, int) else tuple(size)) == sides:
                yield path, name, size


class Resolution(Method):
    """A plan is the smaller height and width."""

    name = ShrinkImages.method

    def __init__(self, offered: Mapping[Sides, ShrinkImages]) -> None:
        self._offered = offered

    @classmethod
    def find(cls, subject: Subject) -> Self:
        model, program = subject.model, subject.program
        images = {tuple(x.shape[2:]) for x in program.signature.example.inputs if is_image(x)}
        if len(images) != 1 or not (grids := _grids(program)):
            raise Inapplicable("it does not take images of one size into a convolution")
        if shrinkings_in(model):
            raise Inapplicable("its images have been shrunk already")
        sides: Any = images.pop()
        batch = program.signature.example.resized(2)
        shapes = [x.shape for x in tensors_in(output_if_it_runs(model, batch))]
        tables, reason = list(_tables(model, program, grids)), "its images are too small"
        names = dict.fromkeys(name for _, name, _ in _stating(model, sides))
        ways = [x for count in range(_MOST_STATED + 1) for x in combinations(names, count)]
        offered: dict[Sides, ShrinkImages] = {}
        for smaller in _smaller_sides(sides, min(grids, key=math.prod)):
            edits = [ShrinkImages(sides, smaller, tables, way, program) for way in ways]
            outputs = ((x, output_if_it_runs(applied(model, [x]), batch)) for x in edits)
            edit, output = next((pair for pair in outputs if pair[1] is not None), (None, None))
            if edit is None:
                reason = "it fails on smaller images"
            elif [x.shape for x in tensors_in(output)] != shapes:
                raise Inapplicable("its output's shape follows the image's size")
            else:
                offered[smaller], ways = edit, [tuple(edit.stated)]
        if not offered:
            raise Inapplicable(reason)
        return cls(offered)

    def plan(self, cost: Cost, limit: float) -> Sides | None:
        if cost.full <= limit:
            return None
        pairs = zip(self._offered, self.steps(cost), strict=True)
        return next((sides for sides, left in pairs if left <= limit), min(self._offered))

    def edits(self, plan: Sequence[int], masks: Masks, effort: float = 1.0) -> list[Edit]:
        return [self._offered[plan[0], plan[1]]]

    def steps(self, cost: Cost) -> list[float]:
        return [edit.price(cost).full for edit in self._offered.values()]


def _grids(program: Program) -> set[Sides]:
    """The sizes of the maps that convolutions write, but for pooled ones."""
    ops = (op for op in program.ops if op.kind == "conv2d" and op.name in program.activations)
    return {x for op in ops if min(x := tuple(program.examples[op.name].shape[-2:])) > 1}


def _smaller_sides(sides: Sides, coarsest: Sides) -> list[Sides]:
    """From the largest down. Each has whole cells in the coarsest map, so no stride rounds up."""
    cells = min(coarsest)
    counts = range(cells - 1, math.ceil(_SMALLEST_SHARE * cells) - 1, -math.ceil(cells / 16))
    found = (
        tuple(side * round(n * count / cells) // n for side, n in zip(sides, coarsest, strict=True))
        for count in counts[:_MOST_SIZES]
    )
    return [(height, width) for height, width in found]


def _tables(model: nn.Module, program: Program, grids: set[Sides]) -> Iterator[PositionTable]:
    """The stored tensors that are added to an activation, and have the size of one of the grids."""
    added = (op.reads for op in program.ops if op.kind == "add" and op.name in program.activations)
    names = (name for reads in added for name in reads if name not in program.activations)
    own = named_tensors(model)
    for name in dict.fromkeys(x for value in names for x in _sources(value, program) if x in own):
        shape = tuple(own[name].shape)
        for grid in sorted(grids, reverse=True):
            if (axis := next((i for i in range(len(shape)) if shape[i : i + 2] == grid), -1)) >= 0:
                yield PositionTable(name, grid, axis, None)
                break
            if len(shape) > 1 and 0 <= (leading := shape[-2] - math.prod(grid)) < min(grid):
                yield PositionTable(name, grid, len(shape) - 2, leading)
                break


def _sources(name: str, program: Program) -> list[str]:
    """The stored tensor that this value is, but for its type or for copies along the batch."""
    op = program.producer(name)
    if op and op.kind in COPIES | {"expand", "unsqueeze"}:
        return _sources(op.args[0].name, program)
    return [] if op else [name]


def _on_maps(program: Program) -> list[str]:
    """The operators that work on many pixels or tokens of each sample."""
    samples, found = len(program.signature.example), []
    for op in (op for op in program.ops if op.name in program.activations):
        sizes = tensors_in([program.examples[x] for x in (op.name, *op.reads[:1])])
        if any(x.numel() > samples * max(x.shape[1:], default=1) for x in sizes):
            found.append(op.name)
    return found
