"""Data sets as they are stored, before any preprocessing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from gnnprune.data.images import ImageBatches, Preprocessing
from gnnprune.data.rows import split_rows
from mlbase.errors import InputError

TEST_NAMES = ("test", "val", "valid", "validation")
_LUMA = (0.299, 0.587, 0.114)


class Images(Protocol):
    """Gives one image (C, H, W) at a time, with white at 255. Sizes may differ."""

    def __getitem__(self, index: int, /) -> Tensor: ...


@dataclass(frozen=True)
class Split:
    """`count` images and their labels, if any. With `rows`, the split is only those of them."""

    images: Images
    count: int
    labels: Tensor | None
    rows: Tensor | None = None


def hold_out(whole: Split, seed: int, where: str) -> tuple[Split, Split]:
    """A training split, and a test split of a fifth of each class."""
    rows = split_rows(whole.count, whole.labels, seed, where, ImageBatches.unit)
    train, test = (replace(whole, rows=part) for part in rows)
    return train, test


@dataclass(frozen=True)
class Dataset:
    """`mirror` says that a mirrored image is known to keep its class. `normalised` images are the
    network's inputs already, and no pixels. `validation` opens a third split, which only a
    search reads."""

    train: Split
    test: Split
    classes: tuple[str, ...]
    mirror: bool = False
    normalised: bool = False
    mixed_sizes: bool = False
    validation: Callable[[], Split] | None = None

    def batches(self, preprocessing: Preprocessing) -> tuple[ImageBatches, ImageBatches]:
        """Of the training and of the test split."""
        return self.batches_of(self.train, preprocessing), self.batches_of(self.test, preprocessing)

    def batches_of(self, split: Split, preprocessing: Preprocessing) -> ImageBatches:
        rows = torch.arange(split.count) if split.rows is None else split.rows
        pixels = _Resized(split.images, preprocessing)
        return ImageBatches(pixels, split.labels, rows, preprocessing, self.mirror)

    def renumbered(self, numbers: Sequence[int], classes: tuple[str, ...]) -> "Dataset":
        """With these `classes`, of which `numbers` gives the one for each present class."""
        table = torch.tensor(numbers)

        def changed(split: Split) -> Split:
            return split if split.labels is None else replace(split, labels=table[split.labels])

        train, test = changed(self.train), changed(self.test)
        validation = (lambda: changed(third())) if (third := self.validation) else None
        return replace(self, train=train, test=test, validation=validation, classes=classes)


@dataclass(frozen=True)
class _Resized:
    images: Images
    preprocessing: Preprocessing

    def __getitem__(self, rows: Tensor) -> Tensor:
        images = [self._fit(self.images[row]) for row in rows.tolist()]
        if len({image.shape for image in images}) > 1:
            raise InputError("The images differ in size. Give --image-size.")
        batch = torch.stack(images)
        if batch.shape[1] == 3 and len(self.preprocessing.mean) == 1:
            return (batch * torch.tensor(_LUMA).view(3, 1, 1)).sum(1, keepdim=True)
        return batch

    def _fit(self, image: Tensor) -> Tensor:
        """An image that already has the crop's size is taken as prepared."""
        resize, crop = self.preprocessing.resize, self.preprocessing.crop
        if resize is None or crop is None or image.shape[1:] == (crop, crop):
            return image
        from torchvision.transforms.v2 import InterpolationMode, functional

        mode = InterpolationMode(self.preprocessing.interpolation)
        size = [resize, resize] if self.preprocessing.stretch else [resize]
        if not self.preprocessing.pad:
            return functional.center_crop(functional.resize(image, size, mode), [crop])
        size = [max(1, round(side * resize / max(image.shape[1:]))) for side in image.shape[1:]]
        fill = (255 * torch.tensor(self.preprocessing.mean)).round().view(-1, 1, 1)
        # The crop pads with zeros.
        return functional.center_crop(functional.resize(image, size, mode) - fill, [crop]) + fill
