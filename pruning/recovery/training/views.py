"""New images from a few, for the original to label."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from mlbase.batches import Batch

_SMALLEST_SIDE = 16
_REACH = 1 / 8


def holds_images(batch: Batch) -> bool:
    """Only a lone input can change without falling out of step with the others."""
    x, *others = batch.inputs
    is_image = x.is_floating_point() and x.ndim == 4 and min(x.shape[2:]) >= _SMALLEST_SIDE
    return is_image and not others and batch.is_per_sample(x)


def mixed_views(batch: Batch) -> Batch:
    """Each image is shifted, perhaps mirrored, and blended with another. No label holds for it."""
    return replace(batch, target=None).map(lambda images: _blended(_moved(images)))


def _moved(images: Tensor) -> Tensor:
    height, width = images.shape[2:]
    down, across = int(_REACH * height), int(_REACH * width)
    padded = F.pad(images, (across, across, down, down), mode="reflect")
    draws = (torch.randint(n, (len(images),)).tolist() for n in (2 * down + 1, 2 * across + 1, 2))
    crops = [
        image[:, y : y + height, x : x + width].flip([2] * mirrored)
        for image, y, x, mirrored in zip(padded, *draws, strict=True)
    ]
    return torch.stack(crops)


def _blended(images: Tensor) -> Tensor:
    return images.lerp(images.roll(1, 0), torch.rand(len(images), 1, 1, 1).to(images) / 2)
