"""The example at other sizes."""

from collections import defaultdict
from collections.abc import Collection

import torch
from torch import Tensor

from trainloop.batches import Batch

Axes = Collection[tuple[int, int]]
"""Each is the index of an input tensor, and one of its axes."""


def axis_groups(example: Batch, axes: Axes) -> list[tuple[Axes, int]]:
    """Axes that may have to change together, with their size: first those at one position, as of
    token ids and their mask, and then all of one size, as in a square."""
    by_position, by_size = defaultdict(list), defaultdict(list)
    for index, axis in axes:
        size = example.inputs[index].shape[axis]
        by_position[size, axis].append((index, axis))
        by_size[size, None].append((index, axis))
    groups = {tuple(own): key[0] for key, own in (*by_position.items(), *by_size.items())}
    return list(groups.items())


def with_size(example: Batch, axes: Axes, size: int) -> Batch:
    inputs = example.inputs

    def change(tensor: Tensor) -> Tensor:
        for axis in {axis for index, axis in axes if inputs[index] is tensor}:
            places = torch.arange(size, device=tensor.device) % tensor.shape[axis]
            tensor = tensor.index_select(axis, places)
        return tensor

    return example.map(change)
