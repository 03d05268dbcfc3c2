"""Writing a module as an ONNX file, which is checked before it takes its name."""

import json
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from onnxscript import ir
from torch import nn

from graphs.ir.module import ProgramModule
from graphs.ir.signature import Signature
from graphs.ir.tracing.agreement import lifelike
from graphs.ir.tracing.free_axes import widen
from graphs.ir.tracing.limits.state import describe_state, find_state
from graphs.runtime.checking import Mismatch, check_file, first_to_differ
from graphs.runtime.conversion import convert, save
from graphs.runtime.refusing import CONDITIONS, refuse_unless
from mlbase.devices import plain_torch
from mlbase.errors import InputError
from mlbase.io import stamps
from mlbase.io.ownership import check_writable
from mlbase.io.writing import atomic
from mlbase.modules import moved, working_copy


@plain_torch()
def export_onnx(
    model: nn.Module,
    signature: Signature,
    path: Path,
    metadata: Mapping[str, str] | None = None,
    *,
    check: bool = True,
) -> None:
    """Export in fp32 and eval mode, with every axis free that the model lets vary. The metadata
    `fixed_axes` lists the others.

    Without `check`, the file is not run, so only the signature's own axes are known to be free,
    and it refuses the other side of every branch on a size.
    """
    check_writable(path.parent, [path.name])
    network, name = moved(working_copy(model), torch.device("cpu")), type(model).__name__
    # Attention whose mask asks for gradients is laid out one way in tracing, and another later.
    network.requires_grad_(False)
    signature = replace(signature, example=lifelike(network, signature.example))
    if state := find_state(network, signature.example):
        raise InputError(
            f"{describe_state(network, state)}, and an ONNX file cannot. Have forward take the "
            "state as an argument and return the new one."
        )
    # A program may hold sizes as constants, so that it runs at others proves nothing.
    wide = (
        widen(network, signature) if check and not isinstance(model, ProgramModule) else signature
    )

    def write(signature: Signature, *, is_last: bool) -> ir.Model:
        exported, guards = convert(network, signature, name)
        fixed = _fixed_axes(exported)
        exported.metadata_props.update({**(metadata or {}), "fixed_axes": json.dumps(fixed)})
        # A forward that loops over its samples has no other batch size to check.
        held = replace(signature, free_axes=_left_free(signature, fixed))
        with atomic(path, stamps.ONNX) as temporary:
            save(exported, temporary)
            try:
                unchecked = (*signature.conditions, *(guard.condition for guard in guards.found))
                conditions = check_file(temporary, network, held, guards) if check else unchecked
                if conditions:
                    refuse_unless(exported, conditions)
                    save(exported, temporary)
                    if check:
                        check_file(temporary, network, held, guards)
            except Mismatch as error:
                place = first_to_differ(network, signature, error.batch) if is_last else ""
                raise InputError(
                    f"The ONNX file of {name} is not written: {error}.{place}"
                ) from None
        return exported

    try:
        exported = write(wide, is_last=not wide.can_narrow)
    except InputError:
        if not wide.can_narrow:
            raise
        exported = write(wide.as_seen, is_last=True)
    _tell_of_refused_sizes(exported, wide, path)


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
