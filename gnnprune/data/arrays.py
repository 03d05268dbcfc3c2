"""Data sets in an `.npz` file."""

import re
import zipfile
import zlib
from pathlib import Path

import numpy as np
import torch

from gnnprune.data.images import ImageBatches
from gnnprune.data.splits import TEST_NAMES, Dataset
from mlbase.errors import InputError

_IMAGES, _LABELS = ("x", "images", "data"), ("y", "labels", "targets")


def read_npz(path: Path, seed: int = 0) -> Dataset:
    """`classes`, an array of names, is optional. So are the labels, and the test split."""
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = {re.sub(r"[\W_]", "", key.lower()): file[key] for key in file.files}
            keys = ", ".join(file.files)
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged, or is not an .npz file of plain arrays.") from error

    def find(kinds: tuple[str, ...], split: str) -> np.ndarray | None:
        spellings = (key for kind in kinds for key in (kind + split, split + kind))
        return next((arrays[key] for key in spellings if key in arrays), None)

    if not (trained := [name for name in ("train", "") if find(_IMAGES, name) is not None]):
        raise InputError(f"{path} lacks x_train. It has {keys}.")
    # After the test split comes any validation split.
    names = [trained[0], *(name for name in TEST_NAMES if find(_IMAGES, name) is not None)]
    images = [np.asarray(find(_IMAGES, name)) for name in names]
    white = _pixel_range(images[:2], path)

    def split(index: int) -> ImageBatches:
        where = f"{path}, {names[index] or 'only'} split"
        return as_split(images[index], find(_LABELS, names[index]), where, white)

    def count(split: ImageBatches) -> int:
        return 0 if split.labels is None else int(split.labels.max()) + 1

    train, test = (split(0), split(1)) if names[1:] else split(0).hold_out(seed, str(path))
    if train.samples[0].shape != test.samples[0].shape:
        raise InputError(f"{path}: the training and the test images differ in shape.")
    most = max(count(train), count(test))
    classes = tuple(np.asarray(arrays.get("classes", range(most))).astype(str).ravel().tolist())
    if len(classes) < most:
        raise InputError(f"{path} has {len(classes)} class names, but labels up to {most - 1}.")

    def validation() -> ImageBatches:
        if _pixel_range(images[:3], path) != white:
            raise InputError(f"{path}, {names[2]} split: its pixels have another range.")
        if 0 < len(classes) < count(third := split(2)):
            raise InputError(f"{path}, {names[2]} split: its labels go beyond the classes.")
        return third

    third = validation if names[2:] else None
    return Dataset(train, test, classes, white is None, False, third, "test" in names)


def _pixel_range(images: list[np.ndarray], path: Path) -> int | None:
    """The value of white, 1 or 255, or None if the arrays are normalised already."""
    if any(x.dtype.kind not in "fiu" or not x.size for x in images):
        raise InputError(f"{path}: the images must be numbers, and there must be some.")
    low, high = np.min([x.min() for x in images]), np.max([x.max() for x in images])
    if not np.isfinite([low, high]).all():
        raise InputError(f"{path}: the images hold NaN or infinity.")
    floats = any(x.dtype.kind == "f" for x in images)
    if low >= 0 and high <= 255:
        return 1 if floats and high <= 1 else 255
    if not floats:
        raise InputError(f"{path}: integer pixels lie in 0..255, and these in {low}..{high}.")
    return None


def as_split(
    images: np.ndarray, labels: np.ndarray | None, where: str, white: int | None = 255
) -> ImageBatches:
    """From images (N, H, W), (N, H, W, C) or (N, C, H, W), and labels (N,), (N, 1) or one-hot."""
    shape = images.shape
    if images.ndim == 3:
        images = images[:, None]
    elif images.ndim == 4 and shape[3] in (1, 3, 4) and (shape[1] not in (1, 3) or shape[3] < 4):
        images = images.transpose(0, 3, 1, 2)
    if images.ndim != 4 or images.shape[1] not in (1, 3, 4):
        raise InputError(f"{where}: images need 1, 3 or 4 channels, first or last, not {shape}.")
    if images.dtype.kind == "f":
        pixels = torch.from_numpy(images[:, :3].astype(np.float32)).mul_(255 / (white or 1))
    else:
        pixels = torch.from_numpy(images[:, :3].astype(np.uint8, copy=False))
    classes = None if labels is None else _labels(labels, len(pixels), where)
    return ImageBatches(pixels, classes, torch.arange(len(pixels)))


def _labels(labels: np.ndarray, count: int, where: str) -> torch.Tensor:
    if labels.ndim not in (1, 2) or len(labels) != count:
        raise InputError(f"{where}: {count} images, but labels of shape {labels.shape}.")
    if labels.dtype.kind in "fiub" and labels.size > count:
        if not np.allclose(labels.sum(1), 1, atol=1e-2):
            raise InputError(f"{where}: labels of shape {labels.shape} are not one-hot.")
        labels = labels.argmax(1)
    if labels.dtype.kind not in "fiub" or not (labels.min() >= 0 and (labels % 1 == 0).all()):
        raise InputError(f"{where}: labels must be whole numbers from 0, or one-hot.")
    if labels.max() >= 10**6:
        raise InputError(f"{where}: the label {labels.max():g} is too large for a class's index.")
    return torch.from_numpy(labels.astype(np.int64).ravel())
