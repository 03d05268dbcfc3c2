"""A Hugging Face image processor, as the `Preprocessing` that gives the same inputs."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from gnnprune.data.images import Preprocessing
from mlbase.errors import InputError

_TOLERANCE = 0.02
_COLOUR = (220, 130, 40)


def preprocessing_of(processor: Any, name: str, channels: int = 3) -> Preprocessing:
    """Processors read the same fields in different ways, so each reading is tried on an image."""
    image = _pattern()[:channels]
    expected = processor(image, return_tensors="pt")["pixel_values"]
    if expected.ndim != 4:
        raise InputError(f"{name} does not read single images, which is all the commands have.")
    readings = _readings(processor, min(expected.shape[2:]), channels)
    best = min(readings, key=lambda reading: _error(reading, image, expected))
    if _error(best, image, expected) > _TOLERANCE:
        warnings.warn(
            f"The image processor of {name} does more than resize to a square, crop and normalise. "
            "The original and its results are all measured on squares.",
            stacklevel=2,
        )
    return best


def gives_same_colours(processor: Any, preprocessing: Preprocessing) -> bool:
    """Tried on a plain square, which no way of resizing or cropping changes."""
    colour = torch.tensor(_COLOUR[: len(preprocessing.mean)], dtype=torch.uint8)
    image = colour[:, None, None].repeat(1, 300, 300)
    given = processor(image, return_tensors="pt")["pixel_values"]
    ours, theirs = (x.flatten(2).median(2).values for x in (_prepared(preprocessing, image), given))
    return torch.allclose(ours, theirs.float(), rtol=_TOLERANCE, atol=_TOLERANCE)


def _prepared(preprocessing: Preprocessing, image: Tensor) -> Tensor:
    return preprocessing.normalised(preprocessing.resized(image)[None])


def _error(preprocessing: Preprocessing, image: Tensor, expected: Tensor) -> float:
    if (ours := _prepared(preprocessing, image)).shape != expected.shape:
        return torch.inf
    return float((ours - expected).norm() / expected.norm())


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
