"""The example at other sizes."""

from collections import defaultdict
from collections.abc import Collection

import torch
from torch import Tensor

from mlbase.batches import Batch, are_offsets

Axes = Collection[tuple[int, int]]
"""Each is the index of an input tensor, and one of its axes."""


def axis_groups(example: Batch, axes: Axes) -> list[tuple[Axes, int]]:
    """Axes that may have to change together, with their size: first those at one position, as of
    token ids and their mask, and then all of one size, as in a square. Offsets with a last
    one join the axes that are one shorter."""
    by_position, by_size = defaultdict(list), defaultdict(list)
    for index, axis in axes:
        size = example.inputs[index].shape[axis]
        by_position[size, axis].append((index, axis))
        by_size[size, None].append((index, axis))
    groups = {tuple(own): key[0] for key, own in (*by_position.items(), *by_size.items())}
    ends = [(index, axis) for index, axis in axes if are_offsets(example.inputs[index])]
    for own, size in list(groups.items()):
        if longer := [end for end in ends if len(example.inputs[end[0]]) == size + 1]:
            groups[(*own, *longer)] = size
    return list(groups.items())


def with_size(example: Batch, axes: Axes, size: int) -> Batch:
    """Indices are dropped from the end, or repeated in place, so what is sorted stays sorted.
    `size` is for the shortest of the axes, and the others keep their lead. Offsets that end
    where their ids do still end there."""
    inputs = example.inputs
    old = min(inputs[index].shape[axis] for index, axis in axes)
    places = (torch.arange(size) % old).sort().values

    def change(tensor: Tensor) -> Tensor:
        own = {axis for index, axis in axes if inputs[index] is tensor}
        if not own and are_offsets(tensor) and tensor[-1] == old:
            return torch.cat([tensor[:-1].clamp_max(size), tensor.new_tensor([size])])
        for axis in own:
            indices = torch.cat([places, torch.arange(old, tensor.shape[axis])])
            if are_offsets(tensor):
                indices[-1] = len(tensor) - 1
            tensor = tensor.index_select(axis, indices.to(tensor.device))
        return tensor

    return example.map(change)
