"""Data sets in folders: `train/<class>/*` beside `test/<class>/*`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from gnnprune.data.splits import Dataset, Split
from trainloop import InputError

_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm"}
_TEST_NAMES = ("test", "val", "valid")
_MODE_SAMPLE = 64


@dataclass(frozen=True)
class _Files:
    """Decodes on demand, so a folder may be larger than memory."""

    paths: list[Path]
    mode: str

    def __getitem__(self, index: int) -> Tensor:
        pixels = np.atleast_3d(np.array(_open(self.paths[index]).convert(self.mode)))
        return torch.from_numpy(pixels).permute(2, 0, 1)


def read_folder(root: Path) -> Dataset:
    """Classes are the training split's subfolders, in sorted order."""
    parts = {path.name.lower(): path for path in _subfolders(root)}
    test_name = next((name for name in _TEST_NAMES if name in parts), None)
    if "train" not in parts or test_name is None:
        raise InputError(f"{root} needs the subfolders train and test, with a folder per class.")
    classes = tuple(folder.name for folder in _subfolders(parts["train"]))
    listings = [_list_images(parts[name], classes) for name in ("train", test_name)]

    paths = listings[0][0]
    spread_out = paths[:: max(1, len(paths) // _MODE_SAMPLE)]
    mode = "L" if all(_open(path).mode in ("L", "1") for path in spread_out) else "RGB"
    train, test = (Split(_Files(paths, mode), torch.tensor(labels)) for paths, labels in listings)
    return Dataset(train, test, classes)


def _subfolders(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if p.is_dir() and not p.name.startswith("."))


def _list_images(split: Path, classes: tuple[str, ...]) -> tuple[list[Path], list[int]]:
    paths: list[Path] = []
    labels: list[int] = []
    for folder in _subfolders(split):
        if folder.name not in classes:
            raise InputError(f"{folder} is a class that the training split does not have.")
        found = [
            path
            for path in sorted(folder.rglob("*"))
            if path.suffix.lower() in _SUFFIXES and not path.name.startswith(".")
        ]
        paths += found
        labels += [classes.index(folder.name)] * len(found)
    if not paths:
        raise InputError(f"{split} has no images. They belong in one subfolder per class.")
    return paths, labels


def _open(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read as an image: {error}") from error
