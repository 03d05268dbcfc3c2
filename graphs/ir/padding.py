"""Which positions of a batch of sequences are only padding."""

import math
from dataclasses import replace

from torch import Tensor

from graphs.ir.kinds import MATRIX_PRODUCTS, RESHAPES
from graphs.ir.program import Op, Program
from mlbase.batches import Batch
from mlbase.tasks.task import Task


def with_padding(program: Program, task: Task) -> Program:
    """The program that knows which of its values' positions the task does not count."""
    if task.padding is None:
        return program
    example = program.signature.example
    marks = task.padding.place.of(example)
    index = next(index for index, tensor in enumerate(example.inputs) if tensor is marks)
    return replace(program, padding=(index, task.padding.value))


def real_positions(program: Program, batch: Batch, name: str, channel_axis: int) -> Tensor | None:
    """A mask over the value's other axes that is False at padding. None if it holds no tokens."""
    if program.padding is None:
        return None
    index, padded = program.padding
    real = program.signature.arrange(batch.args, batch.kwargs).inputs[index] != padded
    tokens = tuple(program.examples[program.inputs[index]].shape)
    shape = list(program.examples[name].shape)
    del shape[channel_axis]
    flattened, maker = shape == [math.prod(tokens)], program.producer(name)
    # Layers and activations leave the rows in the order that the last reshape gave them.
    while flattened and maker and maker.kind not in RESHAPES:
        sources = (x for x in maker.reads if x in program.activations)
        alike = (x for x in sources if getattr(program.examples[x], "shape", ())[:1] == (*shape,))
        maker = program.producer(next(alike, ""))
    if flattened and maker:
        shape = list(program.example(maker.args[0]).shape[:2])
    if len(tokens) != 2 or tuple(shape) not in (tokens, tokens[::-1]):
        return None
    real = real if tuple(shape) == tokens else real.T
    return real.flatten() if flattened else real


def holds_flattened_samples(program: Program, name: str) -> bool:
    """Whether the value is (N T, C), from a reshape of (N, T, C)."""
    if (maker := program.producer(name)) is None or maker.kind not in RESHAPES:
        return False
    before, after = program.example(maker.args[0]).shape, program.examples[name].shape
    samples = len(program.signature.example)
    return len(before) > len(after) == 2 and (before[0], before[-1]) == (samples, after[1])


def real_rows(
    program: Program, batch: Batch, name: str, channel_axis: int, rows: Tensor
) -> Tensor | None:
    """The positions of `rows` (..., C) that count, or None for all. They are the `real_positions`
    of the value `name`, if it has the same ones, less any that hold no numbers: where the output
    is finite, the network has masked those."""
    real = real_positions(program, batch, name, channel_axis)
    real = real.to(rows.device) if real is not None and real.shape == rows.shape[:-1] else None
    if rows.detach().sum().isfinite():
        return real
    finite = rows.isfinite().all(-1)
    return finite if real is None else real & finite


def is_token_matrix(op: Op, program: Program) -> bool:
    """Whether it is a matrix product with several rows for each sample."""
    return op.kind in MATRIX_PRODUCTS and (
        program.examples[op.name].ndim > 2 or holds_flattened_samples(program, op.args[0].name)
    )
