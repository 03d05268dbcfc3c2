"""What each method saved, layer by layer."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from graphs.ir.program import Program
from mlbase.modules import lineage
from pruning.core.costs import Cost
from pruning.core.edits import Edit, priced


@dataclass(frozen=True)
class Saving:
    """The `macs` that a `method` saved in a `layer`, of those that the methods before it left, and
    a `note` on how."""

    method: str
    layer: str
    macs: int
    note: str


def savings_of(program: Program, cost: Cost, edits: Sequence[Edit]) -> tuple[Saving, ...]:
    found = []
    for method, group in groupby(edits, lambda edit: edit.method):
        own, saved = list(group), defaultdict[str, float](float)
        notes = {module: note for edit in own for module, note in edit.notes.items()}
        before, after = cost.by_owner, (cost := priced(cost, own)).by_owner
        for op in program.ops:
            saved[op.layer] += before.get(op.name, 0) - after.get(op.name, 0)
        for layer, macs in saved.items():
            if round(macs):
                note = next((notes[x] for x in (*lineage(layer), "") if x in notes), "")
                found.append(Saving(method, layer, round(macs), note))
    return tuple(found)
