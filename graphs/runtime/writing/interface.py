"""The names under which a loader finds a file's inputs, outputs and axes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from onnxscript import ir

from graphs.runtime.writing.conversion import HANDED_BACK
from graphs.runtime.writing.refusing import CONDITIONS
from mlbase.errors import InputError

FIXED_AXES = "fixed_axes"
_OURS = (FIXED_AXES, CONDITIONS, HANDED_BACK)


@dataclass(frozen=True)
class Interface:
    """Only these `outputs` are kept, if any are given, by name or by number. `inputs` gives other
    names to the first inputs, and `axes` gives names to the free axes of an input."""

    metadata: Mapping[str, str] = field(default_factory=dict)
    outputs: Sequence[str | int] | None = None
    inputs: Sequence[str] = ()
    axes: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if taken := [key for key in self.metadata if key in _OURS]:
            raise InputError(f"The export writes the metadata '{taken[0]}' itself.")

    def name_axes(self, model: ir.Model) -> None:
        renamed: dict[str, str] = {}
        for place, value in enumerate(model.graph.inputs):
            name = self.inputs[place] if place < len(self.inputs) else str(value.name)
            pairs = zip(value.shape or (), self.axes.get(name, ()), strict=False)
            renamed |= {str(old): new for old, new in pairs if not isinstance(old, int)}
        made = (value for node in model.graph.all_nodes() for value in node.outputs)
        for value in (*model.graph.inputs, *made) if renamed else ():
            if value.shape is not None:
                sizes = (x if isinstance(x, int) else renamed.get(str(x), x) for x in value.shape)
                value.shape = ir.Shape(sizes)

    def name_inputs(self, model: ir.Model) -> bool:
        """Whether any name changed."""
        pairs = [x for x in zip(model.graph.inputs, self.inputs, strict=False) if x[0].name != x[1]]
        for value, name in pairs:
            value.name = name
        return bool(pairs)
