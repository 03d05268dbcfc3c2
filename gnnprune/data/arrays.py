"""Data sets in an `.npz` file."""

import zipfile
from pathlib import Path

import numpy as np
import torch

from gnnprune.data.splits import Dataset, Split
from trainloop import InputError

_KEYS = ("x_train", "y_train", "x_test", "y_test")


def read_npz(path: Path) -> Dataset:
    """`classes`, an array of names, is optional."""
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = {key.lower(): file[key] for key in file.files}
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is not an .npz file of plain arrays.") from error
    if missing := [key for key in _KEYS if key not in arrays]:
        raise InputError(f"{path} lacks {', '.join(missing)}. It has {', '.join(arrays)}.")
    train, test = (
        as_split(arrays[f"x_{name}"], arrays[f"y_{name}"], f"{path}, {name} split")
        for name in ("train", "test")
    )
    if train.images[0].shape != test.images[0].shape:
        raise InputError(f"{path}: the training and the test images differ in shape.")
    count = int(max(train.labels.max(), test.labels.max())) + 1
    classes = tuple(map(str, arrays.get("classes", range(count))))
    if len(classes) < count:
        raise InputError(f"{path} has {len(classes)} class names, but labels up to {count - 1}.")
    return Dataset(train, test, classes)


def as_split(images: np.ndarray, labels: np.ndarray, where: str) -> Split:
    """From uint8 images (N, H, W), (N, H, W, C) or (N, C, H, W), and labels (N,) or (N, 1)."""
    shape = images.shape
    if images.ndim == 3:
        images = images[:, None]
    elif images.ndim == 4 and shape[3] in (1, 3):
        images = images.transpose(0, 3, 1, 2)
    if (
        images.dtype != np.uint8
        or images.ndim != 4
        or images.shape[1] not in (1, 3)
        or not images.size
    ):
        raise InputError(
            f"{where}: images must be uint8, N x H x W x C with 1 or 3 channels, "
            f"not {images.dtype} of shape {shape}."
        )
    if labels.shape not in ((len(images),), (len(images), 1)):
        raise InputError(f"{where}: {len(images)} images, but labels of shape {labels.shape}.")
    if labels.dtype.kind not in "iu" or labels.min() < 0:
        raise InputError(f"{where}: labels must be integers from 0.")
    return Split(torch.from_numpy(images), torch.from_numpy(labels.astype(np.int64).ravel()))
