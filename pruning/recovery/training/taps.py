"""Distilling inside the network: a few residual blocks learn the original's outputs there.

A short run learns far more from these dense targets than from the final output alone.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from graphs.channels.coupling import Coupling, spread
from graphs.ir.branches import is_residual
from graphs.ir.program import Program
from mlbase.batches import float_outputs

_MOST_TAPS = 9


@dataclass(frozen=True, eq=False)
class Tap:
    """A module, and by axis of its output, the original's indices that a cut has kept.
    `renamed` is its name in the cut, if that differs."""

    module: str
    kept: dict[int, Tensor]
    renamed: str | None = None


def find_taps(
    program: Program, coupling: Coupling, kept: Tensor, removed: Collection[str]
) -> tuple[Tap, ...]:
    """Modules that hold a residual addition, evenly spread. `removed` are additions that went."""
    additions = [op for op in program.ops if op.layer and is_residual(op, program)]
    blocks = list(dict.fromkeys(op.layer for op in additions))
    shortened = {op.layer for op in additions if op.name in removed}
    # Before a removed branch, a block stands in for that too, so its own old output is no aim.
    blocks = [
        b for b, after in zip(blocks, [*blocks[1:], ""], strict=False) if after not in shortened
    ]
    places = torch.linspace(len(blocks) - 1, 0, min(len(blocks), _MOST_TAPS)).round().long()
    taps = []
    for block in (blocks[place] for place in places.flip(0)):
        last = next(op for op in reversed(program.ops) if f"{op.layer}.".startswith(f"{block}."))
        masks = {
            a: spread(kept, sets, True) for a, sets in coupling.axes.get(last.name, {}).items()
        }
        taps.append(Tap(block, {a: m.nonzero().flatten() for a, m in masks.items() if not m.all()}))
    return tuple(taps)


@contextmanager
def tapped(
    student: nn.Module,
    teacher: nn.Module,
    taps: Sequence[Tap],
    counted: Callable[[Tensor], Tensor] | None = None,
) -> Iterator[list[Tensor]]:
    """Run the teacher and then the student in this block. The list receives each tap's squared
    error over the original's mean square, on the part that is `counted`. Later in-place writes
    change neither."""
    wanted: dict[Tap, list[Tensor]] = {tap: [] for tap in taps}
    errors: list[Tensor] = []

    def remember(tap: Tap, value: Tensor) -> None:
        if all(
            axis < value.ndim and index.max() < value.shape[axis]
            for axis, index in tap.kept.items()
        ):
            wanted[tap].append(_kept_part(value, tap))

    def compare(tap: Tap, value: Tensor) -> None:
        # A module that returns something other than its last value has nothing to compare.
        if wanted[tap] and (target := wanted[tap].pop(0)).shape == value.shape:
            if counted:
                value, target = counted(value), counted(target)
            error, size = (torch.linalg.vector_norm(x).square() for x in (value - target, target))
            errors.append(error / size.clamp_min(1e-12))

    def hook(action: Callable[[Tap, Tensor], None], tap: Tap) -> Callable[..., None]:
        def on_output(module: nn.Module, inputs: Any, output: Any) -> None:
            for value in float_outputs(output)[:1]:
                action(tap, value)

        return on_output

    with ExitStack() as hooks:
        for network, action in ((teacher, remember), (student, compare)):
            for tap in taps:
                module = network.get_submodule((network is student and tap.renamed) or tap.module)
                hooks.enter_context(module.register_forward_hook(hook(action, tap)))
        yield errors


def _kept_part(value: Tensor, tap: Tap) -> Tensor:
    """A copy. With the axis last, it has the layout of a channels-last student's."""
    for axis, index in tap.kept.items():
        value = value.movedim(axis, -1)[..., index.to(value.device)].movedim(-1, axis)
    return value if tap.kept else value.clone()
