"""Comparing a trace with the module that it was made from."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from graphs.ir.program import Program
from graphs.ir.runner import run
from mlbase.batches import Batch, are_offsets, float_outputs
from mlbase.devices import full_float32, seeded
from mlbase.modules import clone, feed_copy

_TOLERANCE = 1e-3


def lifelike(model: nn.Module, example: Batch) -> Batch:
    """A saved signature holds zeros, which would mask every token, leave every sequence empty and
    hide most faults. They stay only if the model refuses other values."""

    def filled(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():
            return torch.rand_like(tensor)
        return tensor if are_offsets(tensor) else torch.ones_like(tensor)

    if any(tensor.any() and not are_offsets(tensor) for tensor in example.inputs):
        return example
    with seeded(0):
        other = example.map(filled)
    return example if output_if_it_runs(model, other) is None else other


def output_if_it_runs(model: nn.Module, batch: Batch, mode: Any = None) -> Any:
    """None if forward refuses the batch. Whatever forward caches stays on a stand-in. A `mode` of
    torch's sees its calls."""
    stand_in = clone(model, share_tensors=True)
    for module in stand_in.modules():
        if isinstance(module, nn.LSTM):
            module.register_forward_pre_hook(_check_packed_width)
    return output_in_place(stand_in, batch, mode)


@torch.no_grad()
def output_in_place(stand_in: nn.Module, batch: Batch, mode: Any = None) -> Any:
    """As `output_if_it_runs`, but the module keeps what forward writes."""
    try:
        with seeded(0), full_float32(), mode or nullcontext():
            return feed_copy(stand_in, batch)
    except Exception:  # The user's forward may raise anything.
        return None


def _check_packed_width(lstm: Any, args: tuple[Any, ...]) -> None:
    """torch's LSTM leaves this out, and may then read past the end of its weights."""
    if args and isinstance(args[0], nn.utils.rnn.PackedSequence):
        lstm.check_input(args[0].data, args[0].batch_sizes)


def difference(actual: Tensor, expected: Tensor) -> float:
    """The norm of the error over that of `expected`. Infinite if the shapes differ."""
    if actual.shape != expected.shape:
        return torch.inf
    actual, expected = (x.cpu().float() for x in (actual, expected))
    # Where the module itself gives no number, the other side need not match it.
    defined = expected.isfinite()
    error = (actual - expected).where(defined, 0).norm().nan_to_num(torch.inf)
    return float(error / expected.where(defined, 0).norm().clamp_min(1e-6))


def are_alike(actual: Any, expected: Any) -> bool:
    new, old = float_outputs(actual), float_outputs(expected)
    fits = actual is not None and len(new) == len(old)
    return fits and all(x <= _TOLERANCE for x in map(difference, new, old))


@torch.no_grad()
def agrees(model: nn.Module, program: Program, batch: Batch) -> bool | None:
    """None if the model refuses the batch, which then shows nothing against the program."""
    if (expected := output_if_it_runs(model, batch)) is None:
        return None
    try:
        with seeded(0), full_float32():
            return are_alike(run(program, batch), expected)
    except (RuntimeError, IndexError):
        return False
