"""Data sets in folders: `train` beside `test`, or one folder; with a folder per class, or none."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from gnnprune.data.images import ImageBatches
from gnnprune.data.splits import TEST_NAMES, Dataset
from mlbase.errors import InputError
from mlbase.progress import track

LARGEST_PIXELS = 80_000_000
_SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif"),
    *(".webp", ".tif", ".tiff", ".ppm", ".pgm"),
}
_ORIENTATION = 0x0112
_GREY_MODES = ("1", "L", "LA", "I", "I;16")
# Up to this size every image is decoded at the start. Beyond it, only the headers are read.
_DECODED_BYTES = 2**29

Listing = dict[str, list[Path]]
"""A split's images by class. With no class folders they are unlabelled, and listed under ''."""


@dataclass(frozen=True)
class _Files:
    """Decodes on demand, so a folder may be larger than memory."""

    paths: list[Path]
    mode: str

    def __getitem__(self, index: int) -> Tensor:
        with _opened(self.paths[index]) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I"):
                # Pillow would clip 16 bits to 8, and not scale them.
                image = Image.fromarray((np.array(image) >> 8).astype(np.uint8))
            pixels = np.atleast_3d(np.array(image.convert(self.mode)))
        return torch.from_numpy(pixels).permute(2, 0, 1)


def read_folder(root: Path, seed: int = 0, order: Sequence[str] = ()) -> Dataset:
    """Classes are the training split's subfolders, sorted, unless `order` lists them."""
    parts = {path.name.lower(): path for path in _subfolders(root)}
    # The test split comes first, and then any validation split.
    others = [parts[name] for name in TEST_NAMES if name in parts]
    if others and "train" not in parts:
        raise InputError(f"{root} has the folder {others[0].name}, but none called train.")
    listings = {folder: _list_images(folder) for folder in (parts.get("train", root), *others[:1])}
    named = next((listing for listing in listings.values() if "" not in listing), {})
    classes = tuple(order or sorted(named))
    mode, mixed_sizes = _check_images(listings.values())

    def split(folder: Path, listing: Listing) -> ImageBatches:
        files = _Files([path for found in listing.values() for path in found], mode)
        labels = _labels(listing, classes, folder)
        return ImageBatches(files, labels, torch.arange(len(files.paths)))

    def validation() -> ImageBatches:
        _check_images([listing := _list_images(others[1])])
        return split(others[1], listing)

    splits = [split(folder, listing) for folder, listing in listings.items()]
    train, test = splits if others else splits[0].hold_out(seed, str(root))
    third = validation if others[1:] else None
    return Dataset(train, test, classes, False, mixed_sizes, third, "test" in parts)


def _is_stray(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _subfolders(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if not _is_stray(p.name) and p.is_dir())


def images_under(folder: Path) -> Iterator[Path]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if _is_stray(entry.name):
            continue
        if entry.is_dir():
            yield from images_under(Path(entry))
        elif Path(entry.name).suffix.lower() in _SUFFIXES:
            yield Path(entry)


def _list_images(split: Path) -> Listing:
    listing = {f.name: found for f in _subfolders(split) if (found := list(images_under(f)))}
    if listing:
        return listing
    if unlabelled := list(images_under(split)):
        return {"": unlabelled}
    raise InputError(f"{split} has no images.")


def _labels(listing: Listing, classes: tuple[str, ...], split: Path) -> Tensor | None:
    if "" in listing or len(classes) == 1:
        return None
    indices = {name.lower(): index for index, name in enumerate(classes)}
    indices |= {name: index for index, name in enumerate(classes)}
    labels = []
    for name, found in listing.items():
        if (index := indices.get(name, indices.get(name.lower()))) is None:
            raise InputError(f"{split / name} is not among the classes: {', '.join(classes[:20])}.")
        labels += [index] * len(found)
    return torch.tensor(labels)


def _check_images(listings: Iterable[Listing]) -> tuple[str, bool]:
    """Name a broken image now, and not in an hour. Returns the mode, and whether sizes differ."""
    modes, sizes, decoded = set(), set(), 0
    paths = [path for listing in listings for found in listing.values() for path in found]
    for path in track(paths, "checking the images"):
        with _opened(path) as image:
            modes.add(image.mode)
            sizes.add(image.size)
            if (decoded := decoded + image.width * image.height) < _DECODED_BYTES:
                image.load()
                # These orientations turn the image by a quarter.
                turned = image.getexif().get(_ORIENTATION, 1) in (5, 6, 7, 8)
                sizes.add((image.height, image.width) if turned else image.size)
    return "L" if modes <= set(_GREY_MODES) else "RGB", len(sizes) > 1


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        # Pillow warns of odd metadata and of palettes with transparency, neither of which we use.
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            if image.width * image.height > LARGEST_PIXELS:
                raise OSError(f"it has more than {LARGEST_PIXELS:,} pixels")
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read as an image: {error}") from error
