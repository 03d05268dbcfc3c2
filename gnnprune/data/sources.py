"""From a `--data` value to a data set."""

import difflib
from dataclasses import replace
from pathlib import Path

import numpy as np

from gnnprune.bundled import DEMO_DATA
from gnnprune.data.arrays import as_split, read_npz
from gnnprune.data.folders import read_folder
from gnnprune.data.splits import Dataset
from trainloop import InputError

_TORCHVISION = {
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
}
_NAMES = ("demo", *_TORCHVISION)


def canonical_name(data: str) -> str:
    """A known name in lower case, or an absolute path. `./cifar10` means the folder."""
    return data.lower() if data.lower() in _NAMES else str(Path(data).expanduser().resolve())


def open_dataset(data: str, data_dir: Path) -> Dataset:
    name = canonical_name(data)
    if name == "demo":
        return replace(read_npz(DEMO_DATA), mirror=True)
    if name in _TORCHVISION:
        return _from_torchvision(name, data_dir)
    path = Path(name)
    if path.is_dir():
        return read_folder(path)
    if path.is_file():
        return read_npz(path)
    nearest = difflib.get_close_matches(path.name.lower(), _NAMES, n=1)
    hint = f"Did you mean {nearest[0]}?" if nearest else f"The names are {', '.join(_NAMES)}."
    raise InputError(f"--data {data} is not a file, a folder or a known name. {hint}")


def _from_torchvision(name: str, data_dir: Path) -> Dataset:
    from torchvision import datasets

    source = getattr(datasets, _TORCHVISION[name])
    try:
        stored = [source(data_dir, train=train, download=True) for train in (True, False)]
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"{name} is not in {data_dir}, and its download failed: {str(error).splitlines()[0]} "
            "Give --data-dir, or --data with a folder or an .npz."
        ) from error
    train, test = (as_split(np.asarray(s.data), np.asarray(s.targets), name) for s in stored)
    return Dataset(train, test, tuple(stored[0].classes), mirror=name != "mnist")
