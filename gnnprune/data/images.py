"""Labelled images, and normalised batches of them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from gnnprune.data.rows import RowBatches
from mlbase.batches import Batch
from mlbase.ranks import own_rows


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


# For networks that bring none of their own: Fashion-MNIST's statistics, and ImageNet's.
GREY = Preprocessing(mean=(0.286,), std=(0.353,))
COLOUR = Preprocessing(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


class Pixels(Protocol):
    """A tensor (N, C, H, W) with white at 255, or something that reads such rows on demand."""

    def __getitem__(self, rows: Tensor, /) -> Tensor: ...


@dataclass(frozen=True)
class ImageBatches(RowBatches):
    """Without `labels`, the `labeller` gives them. Augmentation uses torch's seed. The network
    takes the images as its first argument, or by `keyword`."""

    unit: ClassVar[str] = "images"

    pixels: Pixels
    labels: Tensor | None
    rows: Tensor
    preprocessing: Preprocessing
    mirror: bool = False
    batch_size: int = 64
    training: bool = False
    labeller: Callable[[Tensor], Tensor] | None = None
    keyword: str | None = field(default=None, kw_only=True)

    def __len__(self) -> int:
        return math.ceil(len(self.rows) / self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        rows = self.rows[torch.randperm(len(self.rows))] if self.training else self.rows
        # Even sizes, because batch norm cannot train on a last batch of one.
        for chosen in rows.tensor_split(len(self)) if len(rows) else ():
            chosen = chosen[own_rows(len(chosen), at_least=2)] if self.training else chosen
            images = self.images(chosen)
            if self.labels is not None:
                yield image_batch(images, self.keyword, self.labels[chosen])
            else:
                yield image_batch(images, self.keyword, self.labeller and self.labeller(images))

    def images(self, rows: Tensor) -> Tensor:
        pixels = augment(self.pixels[rows], self.mirror) if self.training else self.pixels[rows]
        mean = torch.tensor(self.preprocessing.mean).view(-1, 1, 1)
        std = torch.tensor(self.preprocessing.std).view(-1, 1, 1)
        # The layout of the stored pixels would otherwise change how sums are rounded.
        return ((pixels / 255 - mean) / std).contiguous()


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
