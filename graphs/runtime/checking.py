"""Running an exported file beside its module."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import onnxruntime
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_structure

from graphs.ir.module import ProgramModule
from graphs.ir.program import Program, Ref
from graphs.ir.signature import Condition, Signature
from graphs.ir.tracing.agreement import difference, output_if_it_runs
from graphs.ir.tracing.capture import capture
from graphs.ir.tracing.free_axes import other_batches
from graphs.ir.tracing.limits.conditions import find_conditions
from graphs.ir.tracing.limits.guards import Guards
from graphs.runtime.conversion import convert, save
from graphs.runtime.running import output_names, run_session
from mlbase.batches import Batch, tensors_in
from mlbase.devices import full_float32, seeded
from mlbase.errors import explain
from mlbase.modules import clone, feed_copy
from mlbase.tasks.evidence import Evidence
from mlbase.tasks.kinds.outputs import Outputs
from mlbase.tasks.task import Task

_TOLERANCE = 1e-3
# One rounding that falls the other way moves a small network's output by this much.
_ROUNDED_TOLERANCE = 0.05
_NUDGE = 1e-5
_NOISE_MARGIN = 4


class Mismatch(Exception):
    """ONNX Runtime and the module disagree on the `batch`. The message says how."""

    def __init__(self, batch: Batch, problem: str) -> None:
        super().__init__(problem)
        self.batch = batch


def check_file(
    path: Path, network: nn.Module, signature: Signature, guards: Guards
) -> tuple[Condition, ...]:
    """The conditions on its inputs' sizes, within which the file has passed. Raises `Mismatch`."""
    example = signature.example
    try:
        session = _open(path)
    except Exception as error:  # The runtime's errors share no base class.
        raise Mismatch(example, f"ONNX Runtime cannot open it: {explain(error)}") from error
    task = _positions(network, example)

    def compare(batch: Batch) -> bool | None:
        if (output := output_if_it_runs(network, batch)) is None:
            return None
        where = "on inputs of shape " + ", ".join(str(tuple(x.shape)) for x in batch.inputs)
        try:
            actual = run_session(session, batch)
        except Exception as error:  # As above.
            raise Mismatch(batch, f"{where} it fails: {explain(error)}") from error
        for index, off in _errors(actual, tensors_in(output), network, batch, task):
            size = "has another shape, or NaN" if off == torch.inf else f"is off by {off:.1%}"
            raise Mismatch(batch, f"{where}, '{output_names(session)[index]}' {size}")
        return True

    # What a program refuses for a condition of its own, the file must refuse too.
    is_strict = any(program.signature.conditions for program in _programs(network))

    def agrees(batch: Batch) -> bool | None:
        try:
            return compare(batch) or (False if is_strict else None)
        except Mismatch:
            return False

    compare(example)
    conditions = find_conditions(guards, example, agrees)
    for batch in other_batches(replace(signature, conditions=conditions)):
        compare(batch)
    return conditions


def first_to_differ(network: nn.Module, signature: Signature, batch: Batch) -> str:
    """A sentence that names the operator, from an export of every value. Empty if none shows."""
    try:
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
        outputs = tuple(Ref(op.name) for op in ops)
        structure = tree_structure((0,) * len(ops))
        module, exported = (
            ProgramModule(replace(x, outputs=outputs, output_structure=structure))
            for x in (program, lowered)
        )
        with tempfile.TemporaryDirectory() as folder:
            save(convert(exported, signature, "")[0], path := Path(folder) / "values.onnx")
            actual = run_session(_open(path), batch)
    except Exception:  # The caller reports the mismatch itself, with or without its place.
        return ""
    expected = tensors_in(output_if_it_runs(module, batch))
    for index, _ in _errors(actual, expected, module, batch, _positions(network, batch)):
        return f" The first operator to differ is {ops[index]}."
    return ""


def _programs(network: nn.Module) -> list[Program]:
    """Its own, or those of its quantized parts."""
    return [module.program for module in network.modules() if isinstance(module, ProgramModule)]


def _positions(network: nn.Module, example: Batch) -> Task:
    """Runtimes differ on what a token gets that may attend to nothing."""
    return Outputs(padding=Evidence(clone(network, share_tensors=True), [example]).find_padding())


def _errors(
    actual: Sequence[Tensor],
    expected: Sequence[Tensor],
    network: nn.Module,
    batch: Batch,
    task: Task,
) -> Iterator[tuple[int, float]]:
    """The outputs that differ by more than the module's own noise explains, padding aside."""

    def differences(outputs: Sequence[Tensor]) -> list[float]:
        return [
            difference(task.counted(new, batch), task.counted(old, batch))
            for new, old in zip(outputs, expected, strict=True)
        ]

    rounds = any(op.kind == "quantize" for program in _programs(network) for op in program.ops)
    noise: list[float] = []
    for index, error in enumerate(differences(actual)):
        if error > (_ROUNDED_TOLERANCE if rounds else _TOLERANCE):
            noise = noise or differences(_nudged_outputs(network, batch))
            if error > _NOISE_MARGIN * noise[index] or error == torch.inf:
                yield index, error


@torch.no_grad()
def _nudged_outputs(network: nn.Module, batch: Batch) -> list[Tensor]:
    """With other random draws, and weights that differ as sums in another order would."""
    nudged = clone(network)
    with seeded(1), full_float32():
        for parameter in nudged.parameters():
            parameter.mul_(1 + _NUDGE * torch.randn_like(parameter))
        return tensors_in(feed_copy(nudged, batch))


def _open(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    # Without it, weights that fill all 8 bits saturate on some CPUs, which is no fault of the file.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
