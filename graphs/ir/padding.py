"""Which positions of a batch of sequences are only padding."""

import inspect
import math

import torch
from torch import Tensor, nn

from graphs.ir.kinds import RESHAPES
from graphs.ir.program import Program
from trainloop import Batch


def find_padding(model: nn.Module, program: Program) -> tuple[int, int] | None:
    """(i, v) if the i-th input tensor, of shape (N, T), equals v exactly at the padding.

    That is an argument called `*mask*`, which marks padding by 0, or by 1 if it is called
    `*pad*`. Failing that, it is the tokens of an embedding that has a `padding_idx`.
    """
    example = program.signature.example
    names = list(inspect.signature(model.forward).parameters)
    named = {**dict(zip(names, example.args, strict=False)), **example.kwargs}
    positions = {id(tensor): index for index, tensor in enumerate(example.inputs)}
    for name, value in named.items():
        is_mask = isinstance(value, Tensor) and value.ndim == 2 and "mask" in name.lower()
        if is_mask and example.is_per_sample(value) and torch.equal(value, value.bool().to(value)):
            return positions[id(value)], int("pad" in name.lower())
    for op in program.ops:
        if op.kind == "embedding" and op.args[1].name in program.inputs and op.args[2] >= 0:
            return program.inputs.index(op.args[1].name), op.args[2]
    return None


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
    if flattened and maker and maker.kind in RESHAPES:
        shape = list(program.example(maker.args[0]).shape[:2])
    if len(tokens) != 2 or tuple(shape) not in (tokens, tokens[::-1]):
        return None
    real = real if tuple(shape) == tokens else real.T
    return real.flatten() if flattened else real
