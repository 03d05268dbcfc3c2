"""Writing a module as an ONNX file, which is checked before it takes its name."""

import json
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from onnxscript import ir
from torch import nn

from graphs.export.checking import find_mismatch, first_to_differ
from graphs.export.conversion import convert, save
from graphs.ir.module import ProgramModule
from graphs.ir.signature import Signature
from graphs.ir.tracing.agreement import lifelike
from graphs.ir.tracing.free_axes import widen
from trainloop.devices import plain_torch
from trainloop.errors import InputError
from trainloop.io import stamps
from trainloop.io.ownership import check_writable
from trainloop.io.writing import atomic
from trainloop.modules import moved, working_copy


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

    Without `check`, the file is not run, so only the signature's own axes are known to be free.
    """
    check_writable(path.parent, [path.name])
    network, name = moved(working_copy(model), torch.device("cpu")), type(model).__name__
    # Attention whose mask asks for gradients is laid out one way in tracing, and another later.
    network.requires_grad_(False)
    signature = replace(signature, example=lifelike(network, signature.example))
    # A program may hold sizes as constants, so that it runs at others proves nothing.
    wide = (
        widen(network, signature) if check and not isinstance(model, ProgramModule) else signature
    )

    def write(signature: Signature, *, is_last: bool) -> dict[str, dict[int, int]]:
        exported = convert(network, signature, name)
        fixed = _fixed_axes(exported)
        exported.metadata_props.update({**(metadata or {}), "fixed_axes": json.dumps(fixed)})
        # A forward that loops over its samples has no other batch size to check.
        held = replace(signature, free_axes=_left_free(signature, fixed))
        with atomic(path, stamps.ONNX) as temporary:
            save(exported, temporary)
            if check and (mismatch := find_mismatch(temporary, network, held)):
                batch, problem = mismatch
                place = first_to_differ(network, signature, batch) if is_last else ""
                raise InputError(f"The ONNX file of {name} is not written: {problem}.{place}")
        return fixed

    try:
        fixed = write(wide, is_last=not wide.can_narrow)
    except InputError:
        if not wide.can_narrow:
            raise
        fixed = write(wide.as_seen, is_last=True)
    lost = [
        f"axis {axis} of '{input_name}' at {sizes[axis]}"
        for (input_name, sizes), axes in zip(fixed.items(), wide.free_axes, strict=True)
        for axis in axes
        if axis in sizes
    ]
    if lost:
        message = f"{path.name} fixes {', '.join(lost)}: the export does not hold at other sizes."
        warnings.warn(message, stacklevel=3)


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
