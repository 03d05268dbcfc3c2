"""Padding counts nowhere, so a calibration sample need not spend time on it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mlbase.batches import Batch, concatenate, float_outputs, tensors_in
from mlbase.data.sampling import split
from mlbase.devices import seeded
from mlbase.modules import feed_copy, working_copy
from mlbase.tasks.task import Task

_LENGTH_STEP = 4
# Small, so that a few batches still hold samples of many lengths.
_BATCH_SIZE = 16
_WORTHWHILE = 0.2


@torch.no_grad()
def trim_padding(model: nn.Module, sample: Sequence[Batch], task: Task) -> list[Batch]:
    """The samples in batches of similar length, less the padding at their end. They stay as they
    are if that saves little, or if the model's outputs depend on the padding."""
    # Only tensors with a row for each sample can move to another batch.
    movable = all(
        isinstance(leaf, Tensor) and batch.is_per_sample(leaf)
        for batch in sample
        for leaf in [*batch.inputs, *tree_leaves(batch.target)]
        if leaf is not None
    )
    if task.padding is None or not (movable and task.trims_padding):
        return list(sample)
    masks = [task.padding.real(batch) for batch in sample]
    lengths = [_lengths(mask) for mask in masks]
    if sum(int(own.sum()) for own in lengths) > (1 - _WORTHWHILE) * sum(x.numel() for x in masks):
        return list(sample)
    index = max(range(len(sample)), key=lambda i: masks[i].shape[1] - int(lengths[i].min()))
    shortest = sample[index].take(lengths[index].argmin().repeat(2))
    network, width = working_copy(model), masks[index].shape[1]
    whole = float_outputs(feed_copy(network, shortest))
    per_token = any(task.real_positions(output, shortest) is not None for output in whole)
    trimmed = _trimmed(shortest, width, int(lengths[index].min()), per_token)
    try:
        pairs = zip(float_outputs(feed_copy(network, trimmed)), whole, strict=True)
        for new, old in pairs:
            new, old = task.counted(new, trimmed), task.counted(old, shortest)
            torch.testing.assert_close(new, old, rtol=0, atol=1e-4 * float(old.abs().max()))
    except Exception:  # It differs, or the user's forward refuses the length in its own way.
        return list(sample)

    by_shape = defaultdict(list)
    for batch, mask, own in zip(sample, masks, lengths, strict=True):
        for length in own.unique().tolist():
            part = _trimmed(batch.take(own == length), mask.shape[1], length, per_token)
            shapes = tuple(x.shape[1:] for x in [*part.inputs, *tensors_in(part.target)])
            by_shape[shapes].append(part)
    batches = split(map(concatenate, by_shape.values()), _BATCH_SIZE)
    with seeded(0):
        return [batches[place] for place in torch.randperm(len(batches)).tolist()]


def _lengths(real: Tensor) -> Tensor:
    """For a mask (N, T), each sample's length up to its last real token, rounded up."""
    last = (real * torch.arange(1, real.shape[1] + 1)).amax(1).clamp_min(1)
    return (last + -last % _LENGTH_STEP).clamp_max(real.shape[1])


def _trimmed(batch: Batch, width: int, length: int, per_token: bool) -> Batch:
    """The target is trimmed too, if it is `per_token`."""
    short = batch.map(lambda x: x[:, :length] if x.shape[1:2] == (width,) else x)
    return short if per_token else replace(short, target=batch.target)
