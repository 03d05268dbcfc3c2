"""Checking a cut on the user's real code against the gated network."""

import torch
from torch import Tensor, nn

from graphs import PINNED, Coupling, Program, explain, run
from pruning.choice import survivors
from pruning.gates import gate_hook
from pruning.surgery import cut
from trainloop import Batch, device_of, float_outputs

# A literal view(-1, n) can turn one batch size into another, so a single size proves little.
_BATCH_SIZES = (2, 3)
_TOLERANCE = 1e-3
_SIZED_KINDS = {"reshape", "split", "split_with_sizes", "pad", "constant_pad_nd", "expand"}


@torch.no_grad()
def find_mismatch(
    smaller: nn.Module, program: Program, coupling: Coupling, kept: Tensor, example: Batch
) -> str | None:
    """How the cut module differs from the program gated by `kept`, or None if it does not."""
    for size in _BATCH_SIZES:
        batch = example.resized(size).to(device_of(smaller))
        # TF32 convolutions differ by more than a small wiring fault would.
        with torch.backends.cudnn.flags(enabled=False):
            expected = float_outputs(run(program, batch, gate_hook(coupling, kept)))
            try:
                actual = float_outputs(batch.map(torch.clone).feed(smaller))
            except Exception as error:  # The user's forward may raise anything.
                return explain(error)
        if [x.shape for x in actual] != [x.shape for x in expected]:
            return "the outputs change shape"
        for new, old in zip(actual, expected, strict=True):
            new, old = new.nan_to_num(0, 0, 0), old.nan_to_num(0, 0, 0)
            if (new - old).norm() > _TOLERANCE * old.norm():
                return "the outputs differ from the gated network's"
    return None


def pin_what_breaks(
    model: nn.Module, program: Program, coupling: Coupling, example: Batch
) -> Coupling:
    """Pin the channels whose width `forward` takes for granted.

    One trial cut covers all layers. If it fails, bisection finds the families at fault.
    """
    accepted = torch.ones(coupling.count, dtype=torch.bool)
    faults: list[tuple[Tensor, str]] = []
    removable = ~survivors(torch.arange(coupling.count), coupling)

    def attempt(families: list[Tensor]) -> None:
        kept = accepted.clone()
        for sets in families:
            candidates = sets[removable[sets]]
            # An odd number, scattered, shows up sizes that hold only when halved or in order.
            kept[candidates[::3][: len(candidates) // 6 * 2 + 1]] = False
        problem = find_mismatch(
            cut(model, program, coupling, kept), program, coupling, kept, example
        )
        if problem is None:
            accepted.copy_(kept)
        elif len(families) == 1:
            faults.append((families[0], _blame(program, coupling, families[0], problem)))
        else:
            attempt(families[: len(families) // 2])
            attempt(families[len(families) // 2 :])

    if coupling.count:
        attempt(_families(coupling))
    remaining = torch.arange(coupling.count)
    for sets, reason in faults:
        broken = torch.isin(remaining, sets)
        coupling, remaining = coupling.pin(broken, reason), remaining[~broken]
    return coupling


def _families(coupling: Coupling) -> list[Tensor]:
    """The sets, grouped by the axes that they lie on."""
    places: list[list[int]] = [[] for _ in range(coupling.count)]
    for index, sets in enumerate(coupling.distinct_axes):
        for member in sets[sets != PINNED].unique().tolist():
            places[member].append(index)
    families: dict[tuple[int, ...], list[int]] = {}
    for member, axes in enumerate(places):
        families.setdefault(tuple(axes), []).append(member)
    return [torch.tensor(members) for members in families.values()]


def _blame(program: Program, coupling: Coupling, sets: Tensor, problem: str) -> str:
    suspects = [
        str(op)
        for op in program.ops
        if op.kind in _SIZED_KINDS
        and any(
            torch.isin(on_axis, sets).any() for on_axis in coupling.axes.get(op.name, {}).values()
        )
    ]
    where = f" at {' or '.join(dict.fromkeys(suspects))}" if suspects else ""
    return f"forward takes their number as fixed{where}; after a trial cut: {problem}"
