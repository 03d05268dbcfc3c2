"""Data sets as they are stored, before any preprocessing."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from gnnprune.data.images import ImageBatches, Preprocessing
from trainloop import InputError


class Images(Protocol):
    """Gives one uint8 image (C, H, W) at a time. Sizes may differ."""

    def __getitem__(self, index: int, /) -> Tensor: ...


@dataclass(frozen=True)
class Split:
    images: Images
    labels: Tensor


@dataclass(frozen=True)
class Dataset:
    """`mirror` says that a mirrored image is known to keep its class."""

    train: Split
    test: Split
    classes: tuple[str, ...]
    mirror: bool = False

    def batches(self, preprocessing: Preprocessing) -> tuple[ImageBatches, ImageBatches]:
        """Of the training and of the test split."""
        train, test = (
            ImageBatches(
                _Resized(split.images, preprocessing),
                split.labels,
                torch.arange(len(split.labels)),
                preprocessing,
                self.mirror,
            )
            for split in (self.train, self.test)
        )
        return train, test


@dataclass(frozen=True)
class _Resized:
    images: Images
    preprocessing: Preprocessing

    def __getitem__(self, rows: Tensor) -> Tensor:
        images = [self._fit(self.images[row]) for row in rows.tolist()]
        if len({image.shape for image in images}) > 1:
            raise InputError("The images differ in size. Give --image-size.")
        return torch.stack(images)

    def _fit(self, image: Tensor) -> Tensor:
        """An image that already has the crop's size is taken as prepared."""
        resize, crop = self.preprocessing.resize, self.preprocessing.crop
        if resize is None or crop is None or image.shape[1:] == (crop, crop):
            return image
        from torchvision.transforms.v2 import InterpolationMode, functional

        mode = InterpolationMode(self.preprocessing.interpolation)
        return functional.center_crop(functional.resize(image, [resize], mode), [crop])
