"""Labelled images, and normalised batches of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from gnnprune.data.rows import RowBatches
from mlbase.batches import Batch
from mlbase.errors import InputError


@dataclass(frozen=True)
class Preprocessing:
    """Resize the shorter side, crop the centre, scale to [0, 1], then normalise each channel.

    To `stretch` is to resize both sides, whatever that does to the shapes in the image. To `pad` is
    to resize the longer side, and fill what the crop lacks with the mean colour.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]
    resize: int | None = None
    crop: int | None = None
    interpolation: str = "bilinear"
    stretch: bool = False
    pad: bool = False

    def resized(self, image: Tensor) -> Tensor:
        """An image (C, H, W) that already has the crop's size is taken as prepared."""
        resize, crop = self.resize, self.crop
        if resize is None or crop is None or image.shape[1:] == (crop, crop):
            return image
        from torchvision.transforms.v2 import InterpolationMode, functional

        mode = InterpolationMode(self.interpolation)
        size = [resize, resize] if self.stretch else [resize]
        if not self.pad:
            return functional.center_crop(functional.resize(image, size, mode), [crop])
        size = [max(1, round(side * resize / max(image.shape[1:]))) for side in image.shape[1:]]
        fill = (255 * torch.tensor(self.mean)).round().view(-1, 1, 1)
        # The crop pads with zeros.
        return functional.center_crop(functional.resize(image, size, mode) - fill, [crop]) + fill

    def normalised(self, pixels: Tensor) -> Tensor:
        mean, std = (torch.tensor(x).view(-1, 1, 1) for x in (self.mean, self.std))
        # The layout of the stored pixels would otherwise change how sums are rounded.
        return ((pixels / 255 - mean) / std).contiguous()


# For networks that bring none of their own: Fashion-MNIST's statistics, and ImageNet's.
GREY = Preprocessing(mean=(0.286,), std=(0.353,))
COLOUR = Preprocessing(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
_LUMA = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class ImageBatches(RowBatches):
    """`samples[row]` is an image (C, H, W) with white at 255. Sizes may differ.

    Without `labels`, the `labeller` gives them. `mirror` says that a mirrored image is known to
    keep its class. Augmentation uses torch's seed. The network takes the images as its first
    argument, or by `keyword`, and in `grey` if it has one channel.
    """

    unit: ClassVar[str] = "images"

    preprocessing: Preprocessing = GREY
    mirror: bool = False
    labeller: Callable[[Tensor], Tensor] | None = None
    keyword: str | None = None
    grey: bool = False

    def batch(self, rows: Tensor) -> Batch:
        resized = [self.preprocessing.resized(self.samples[row]) for row in rows.tolist()]
        if len({image.shape for image in resized}) > 1:
            raise InputError("The images differ in size. Give --image-size.")
        pixels = torch.stack(resized)
        if self.grey and pixels.shape[1] == 3:
            pixels = (pixels * torch.tensor(_LUMA).view(3, 1, 1)).sum(1, keepdim=True)
        pixels = augment(pixels, self.mirror) if self.training else pixels
        images = self.preprocessing.normalised(pixels)
        if self.labels is None:
            return image_batch(images, self.keyword, self.labeller and self.labeller(images))
        return image_batch(images, self.keyword, self.labels[rows])


def image_batch(images: Tensor, keyword: str | None, labels: Tensor | None = None) -> Batch:
    return Batch((), {keyword: images}, labels) if keyword else Batch((images,), target=labels)


def augment(images: Tensor, mirror: bool) -> Tensor:
    """Shift each image (N, C, H, W) by up to a tenth of its side, and mirror half of them."""
    height, width = images.shape[2:]
    reach = min(height, width) // 10
    padded = F.pad(images, (reach,) * 4)
    corners = torch.randint(2 * reach + 1, (len(images), 2)).tolist()
    crops = [padded[i, :, y : y + height, x : x + width] for i, (y, x) in enumerate(corners)]
    shifted = torch.stack(crops)
    if not mirror:
        return shifted
    return torch.where(torch.rand(len(images), 1, 1, 1) < 0.5, shifted.flip(3), shifted)
