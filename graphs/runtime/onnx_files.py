"""`Runtime`: the one place that writes, opens, checks and times a network's ONNX file."""

import json
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import onnxruntime
import torch
from onnxscript import ir
from torch import Tensor, nn

from graphs.ir.module import ProgramModule
from graphs.ir.signature import Signature
from graphs.ir.tracing.agreement import lifelike
from graphs.ir.tracing.free_axes import other_batches, widen
from graphs.ir.tracing.limits.conditions import find_conditions
from graphs.ir.tracing.limits.state import describe_state, find_state
from graphs.runtime import kit
from graphs.runtime.checking import Checker, Mismatch, padding_of, with_every_value
from graphs.runtime.running import output_names, run_session
from graphs.runtime.writing.conversion import convert, places_of, save
from graphs.runtime.writing.interface import FIXED_AXES, Interface
from graphs.runtime.writing.refusing import CONDITIONS, refuse_unless
from mlbase.batches import Batch
from mlbase.devices import plain_torch
from mlbase.errors import InputError, explain
from mlbase.io import stamps
from mlbase.io.ownership import check_writable
from mlbase.io.writing import atomic
from mlbase.modules import moved, working_copy

_PLAIN = Interface()


class Runtime:
    """One graph's file, open in ONNX Runtime on the CPU, with the settings that a user gets.

    With `exact`, weights that fill all 8 bits do not saturate, as they do on some CPUs.
    """

    version = onnxruntime.__version__

    def __init__(self, path: Path, threads: int = 1, *, exact: bool = False) -> None:
        self._session = kit.open_session(path, threads, exact=exact)

    def run(self, batch: Batch) -> list[Tensor]:
        """The outputs, in the order of the module's `tensors_in`."""
        return run_session(self._session, batch)

    def stopwatch(self, batch: Batch) -> kit.Stopwatch:
        inputs = [tensor.cpu().numpy() for tensor in batch.inputs]
        return kit.session_stopwatch(self._session, inputs, len(batch))

    @classmethod
    def time(cls, paths: Sequence[Path], batch: Batch) -> list[kit.Timing]:
        """On one thread. The files take turns, so that they are compared under the same load."""
        return kit.time_interleaved([cls(path).stopwatch(batch) for path in paths])

    @classmethod
    @plain_torch()
    def write(
        cls,
        model: nn.Module,
        signature: Signature,
        path: Path,
        interface: Interface = _PLAIN,
        *,
        check: bool = True,
    ) -> None:
        """Export in fp32 and eval mode, with every axis free that the model lets vary. The metadata
        `fixed_axes` lists the others. The file is checked before it takes its name.

        Without `check`, the file is not run, so only the signature's own axes are known to be free,
        and it refuses the other side of every branch on a size.
        """
        check_writable(path.parent, [path.name])
        network, name = moved(working_copy(model), torch.device("cpu")), type(model).__name__
        # Attention whose mask asks for gradients is laid out one way in tracing, and another later.
        network.requires_grad_(False)
        wide = replace(signature, example=lifelike(network, signature.example))
        if state := find_state(network, wide.example):
            raise InputError(
                f"{describe_state(network, state)}, and an ONNX file cannot. Have forward take the "
                "state as an argument and return the new one."
            )
        # A program may hold sizes as constants, so that it runs at others proves nothing.
        if check and not isinstance(model, ProgramModule):
            wide = widen(network, wide)
        for attempt in (wide, wide.as_seen):
            is_last = not attempt.can_narrow
            try:
                with atomic(path, stamps.ONNX) as temporary:
                    exported = cls._write(network, name, attempt, temporary, interface, check=check)
                break
            except Mismatch as error:
                if is_last:
                    place = cls._first_to_differ(network, attempt, error.batch)
                    message = f"The ONNX file of {name} is not written: {error}.{place}"
                    raise InputError(message) from None
            except InputError:
                if is_last:
                    raise
        _tell_of_refused_sizes(exported, wide, path)

    @classmethod
    def checker(
        cls, path: Path, network: nn.Module, example: Batch, kept: Sequence[int] | None = None
    ) -> Checker:
        """Raises `Mismatch` unless the file opens, and gives the network's outputs on `example`."""
        try:
            opened = cls(path, torch.get_num_threads(), exact=True)
        except Exception as error:  # The runtime's errors share no base class.
            raise Mismatch(example, f"ONNX Runtime cannot open it: {explain(error)}") from error
        checker = Checker(
            opened.run, output_names(opened._session), network, padding_of(network, example), kept
        )
        checker.compare(example)
        return checker

    @classmethod
    def _write(
        cls,
        network: nn.Module,
        name: str,
        signature: Signature,
        path: Path,
        interface: Interface,
        *,
        check: bool,
    ) -> ir.Model:
        example, wanted = signature.example, interface.outputs
        kept = None if wanted is None else places_of(wanted, network, example)
        exported, guards = convert(network, signature, name, kept)
        interface.name_axes(exported)
        fixed = _fixed_axes(exported)
        exported.metadata_props.update({**interface.metadata, FIXED_AXES: json.dumps(fixed)})
        save(exported, path)
        conditions = (*signature.conditions, *(guard.condition for guard in guards.found))
        if checker := cls.checker(path, network, example, kept) if check else None:
            conditions = find_conditions(guards, example, checker.agrees)
        if conditions:
            refuse_unless(exported, conditions)
            save(exported, path)
            checker = checker and cls.checker(path, network, example, kept)
        if checker:
            # A forward that loops over its samples has no other batch size to check.
            held = replace(signature, free_axes=_left_free(signature, fixed), conditions=conditions)
            for batch in other_batches(held):
                checker.compare(batch)
        # Last, since the check feeds the file by the module's own names.
        if interface.name_inputs(exported):
            exported.metadata_props[FIXED_AXES] = json.dumps(_fixed_axes(exported))
            save(exported, path)
        return exported

    @classmethod
    def _first_to_differ(cls, network: nn.Module, signature: Signature, batch: Batch) -> str:
        """A sentence that names the operator, from an export of every value, or else nothing."""
        try:
            ops, module, exported = with_every_value(network, signature)
            with tempfile.TemporaryDirectory() as folder:
                save(convert(exported, signature, "")[0], path := Path(folder) / "values.onnx")
                opened = cls(path, torch.get_num_threads(), exact=True)
            Checker(opened.run, list(map(str, ops)), module, padding_of(network, batch)).compare(
                batch
            )
        except Mismatch as error:
            return error.output and f" The first operator to differ is {error.output}."
        except Exception:  # The caller reports the mismatch itself, with or without its place.
            return ""
        return ""


def _tell_of_refused_sizes(model: ir.Model, wanted: Signature, path: Path) -> None:
    inputs = zip(_fixed_axes(model).items(), wanted.free_axes, strict=True)
    lost = [
        f"axis {axis} of '{name}' at {sizes[axis]}"
        for (name, sizes), axes in inputs
        for axis in axes
        if axis in sizes
    ]
    limits = [f"fixes {', '.join(lost)}"] if lost else []
    limits += [f"needs {x}" for x in json.loads(model.metadata_props.get(CONDITIONS, "[]"))]
    if limits:
        message = f"{path.name} {' and '.join(limits)}. It refuses other sizes, at which the export"
        warnings.warn(f"{message} does not hold.", stacklevel=4)


def _fixed_axes(model: ir.Model) -> dict[str, dict[int, int]]:
    """By input, the size of each axis that is not free."""
    return {
        str(value.name): {axis: n for axis, n in enumerate(value.shape or ()) if isinstance(n, int)}
        for value in model.graph.inputs
    }


def _left_free(
    signature: Signature, fixed: Mapping[str, Mapping[int, int]]
) -> tuple[tuple[int, ...], ...]:
    pairs = zip(signature.free_axes, fixed.values(), strict=True)
    return tuple(tuple(axis for axis in axes if axis not in sizes) for axes, sizes in pairs)
