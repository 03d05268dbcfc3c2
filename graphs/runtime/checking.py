"""Comparing what a file gives with what its module gives."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_structure

from graphs.ir.module import ProgramModule
from graphs.ir.program import Op, Ref
from graphs.ir.signature import Signature
from graphs.ir.tracing.agreement import difference, output_if_it_runs
from graphs.ir.tracing.capture import capture
from mlbase.batches import Batch, tensors_in
from mlbase.devices import full_float32, seeded
from mlbase.errors import explain
from mlbase.modules import clone, feed_copy
from mlbase.tasks.evidence import Evidence, Padding
from mlbase.tasks.kinds.outputs import Outputs

_TOLERANCE = 1e-3
# One rounding that falls the other way moves a small network's output by this much.
_ROUNDED_TOLERANCE = 0.05
_NUDGE = 1e-5
_NOISE_MARGIN = 4


class Mismatch(Exception):
    """A file and its module disagree on the `batch`, first at the `output` of this name."""

    def __init__(self, batch: Batch, problem: str, output: str = "") -> None:
        super().__init__(problem)
        self.batch, self.output = batch, output


class Checker:
    """Holds a file to its `network`. `run` gives the file's outputs, which have these `names`:
    all of the network's, or those at the places that are `kept`."""

    def __init__(
        self,
        run: Callable[[Batch], list[Tensor]],
        names: Sequence[str],
        network: nn.Module,
        padding: Padding | None,
        kept: Sequence[int] | None = None,
    ) -> None:
        self._run, self._names, self._network, self._kept = run, names, network, kept
        programs = [x.program for x in network.modules() if isinstance(x, ProgramModule)]
        rounds = any(op.kind == "quantize" for program in programs for op in program.ops)
        self._tolerance = _ROUNDED_TOLERANCE if rounds else _TOLERANCE
        # What a program refuses for a condition of its own, the file must refuse too.
        self._is_strict = any(program.signature.conditions for program in programs)
        self._task = Outputs(padding=padding)

    def agrees(self, batch: Batch) -> bool | None:
        """None if the module refuses the batch, which then shows nothing against the file."""
        try:
            return self.compare(batch) or (False if self._is_strict else None)
        except Mismatch:
            return False

    def compare(self, batch: Batch) -> bool:
        """Whether the module takes the batch. Raises `Mismatch` if an output differs by more than
        the module's own noise explains, padding aside."""
        if (output := output_if_it_runs(self._network, batch)) is None:
            return False
        where = "on inputs of shape " + ", ".join(str(tuple(x.shape)) for x in batch.inputs)
        try:
            pairs = list(zip(self._run(batch), self._of(tensors_in(output)), strict=True))
        except Exception as error:  # The runtime's errors share no base class.
            raise Mismatch(batch, f"{where} it fails: {explain(error)}") from error
        nudged: list[Tensor] = []
        for index, (actual, expected) in enumerate(pairs):
            if (off := self._difference(actual, expected, batch)) <= self._tolerance:
                continue
            nudged = nudged or self._of(_nudged_outputs(self._network, batch))
            noise = self._difference(nudged[index], expected, batch)
            if off > _NOISE_MARGIN * noise or off == torch.inf:
                name = self._names[index]
                size = "has another shape, or NaN" if off == torch.inf else f"is off by {off:.1%}"
                raise Mismatch(batch, f"{where}, '{name}' {size}", name)
        return True

    def _of(self, outputs: list[Tensor]) -> list[Tensor]:
        return outputs if self._kept is None else [outputs[place] for place in self._kept]

    def _difference(self, actual: Tensor, expected: Tensor, batch: Batch) -> float:
        return difference(self._task.counted(actual, batch), self._task.counted(expected, batch))


def padding_of(network: nn.Module, example: Batch) -> Padding | None:
    """Runtimes differ on what a token gets that may attend to nothing."""
    return Evidence(clone(network, share_tensors=True), [example]).find_padding()


@torch.no_grad()
def _nudged_outputs(network: nn.Module, batch: Batch) -> list[Tensor]:
    """With other random draws, and weights that differ as sums in another order would."""
    nudged = clone(network)
    with seeded(1), full_float32():
        for parameter in nudged.parameters():
            parameter.mul_(1 + _NUDGE * torch.randn_like(parameter))
        return tensors_in(feed_copy(nudged, batch))


def with_every_value(
    network: nn.Module, signature: Signature
) -> tuple[list[Op], nn.Module, nn.Module]:
    """Its operators, and two modules that return their results: one to run, and one to export."""
    whole = network if isinstance(network, ProgramModule) else None
    program = whole.program if whole else capture(network, signature)
    lowered = whole.for_runtime() if whole else program
    ops = [
        op
        for op in program.ops
        if op.name in program.activations
        and op.name in lowered.position
        and isinstance(program.examples[op.name], Tensor)
    ]
    outputs, structure = tuple(Ref(op.name) for op in ops), tree_structure((0,) * len(ops))
    module, exported = (
        ProgramModule(replace(x, outputs=outputs, output_structure=structure))
        for x in (program, lowered)
    )
    return ops, module, exported
