"""A Hugging Face image processor, as the `Preprocessing` that gives the same inputs."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from gnnprune.data.images import Preprocessing
from gnnprune.data.splits import Dataset, Split
from trainloop.errors import InputError

_TOLERANCE = 0.02


def preprocessing_of(processor: Any, name: str, channels: int = 3) -> Preprocessing:
    """Processors read the same fields in different ways, so each reading is tried on an image."""
    image = _pattern()[:channels]
    expected = processor(image, return_tensors="pt")["pixel_values"]
    if expected.ndim != 4:
        raise InputError(f"{name} does not read single images, which is all the commands have.")
    split = Split(image[None], 1, None)

    def error(preprocessing: Preprocessing) -> float:
        ours = Dataset(split, split, ()).batches(preprocessing)[0].images(torch.tensor([0]))
        if ours.shape != expected.shape:
            return torch.inf
        return float((ours - expected).norm() / expected.norm())

    best = min(_readings(processor, min(expected.shape[2:]), channels), key=error)
    if error(best) > _TOLERANCE:
        warnings.warn(
            f"The image processor of {name} does more than resize to a square, crop and normalise, "
            "so the model gets other images than it would give. An .npz of its outputs is read as "
            "it is.",
            stacklevel=2,
        )
    return best


def _readings(processor: Any, crop: int, channels: int) -> Iterator[Preprocessing]:
    def field(name: str, default: Any = None) -> Any:
        return default if (value := getattr(processor, name, None)) is None else value

    white = 255 * (field("rescale_factor", 1) if field("do_rescale") else 1)
    mean, std = (
        (torch.tensor(field(name) if field("do_normalize") else plain, dtype=torch.float64) / white)
        .expand(channels)
        .round(decimals=8)
        .tolist()
        for name, plain in (("image_mean", 0), ("image_std", 1))
    )
    bicubic = field("resample") in (Image.Resampling.BICUBIC, Image.Resampling.LANCZOS)
    interpolation = "bicubic" if bicubic else "bilinear"
    stated = (side for side in dict(field("size", {})).values() if side and side >= crop)
    for resize in dict.fromkeys([crop, int(crop / field("crop_pct", 1)), *stated]):
        for stretch in (False, True):
            yield Preprocessing(tuple(mean), tuple(std), resize, crop, interpolation, stretch)


def _pattern() -> Tensor:
    """(3, H, W), oblong and smooth, with another wave in each channel."""
    y, x = torch.meshgrid(torch.linspace(0, 1, 300), torch.linspace(0, 1, 420), indexing="ij")
    waves = torch.stack([(9 * x).sin(), (9 * y).cos(), (6 * (x + y)).sin()])
    return (127.5 * (1 + waves)).to(torch.uint8)
