"""From a `--data` value to a data set."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from gnnprune.bundled import DEMO_DATA
from gnnprune.data.arrays import as_split, read_npz
from gnnprune.data.folders import read_folder
from gnnprune.data.splits import Dataset
from gnnprune.settings.common import HUB_PREFIX, hub_id
from gnnprune.settings.options import did_you_mean
from mlbase.errors import InputError
from mlbase.io.text import read_text

_TORCHVISION = {
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
}
_NAMES = ("demo", *_TORCHVISION)


def canonical_name(data: str) -> str:
    """A known name in lower case, or an absolute path. `./cifar10` means the folder."""
    if (source := hub_id(data)) is not None:
        return canonical_hub_name(source)
    return data.lower() if data.lower() in _NAMES else str(Path(data).expanduser().resolve())


def canonical_hub_name(source: str) -> str:
    """An id as it is written, or a folder by its absolute path."""
    if not source:
        raise InputError(f"{HUB_PREFIX} needs an id or a folder after it.")
    path = Path(source).expanduser()
    is_path = path.exists() or source.startswith(("~", ".", "/"))
    return HUB_PREFIX + (str(path.resolve()) if is_path else source)


def open_dataset(data: str, data_dir: Path, seed: int = 0, classes: Sequence[str] = ()) -> Dataset:
    """`seed` splits data that has no test split. `classes` are in the network's order."""
    name, order = canonical_name(data), class_names(classes)
    path = Path(name)
    if name not in _NAMES and path.is_dir():
        return read_folder(path, seed, order)
    if name == "demo":
        dataset = read_npz(DEMO_DATA)
    elif name in _TORCHVISION:
        dataset = _from_torchvision(name, data_dir)
    elif path.is_file():
        dataset = read_npz(path, seed)
    else:
        hint = did_you_mean(path.name, _NAMES, f"The names are {', '.join(_NAMES)}.")
        raise InputError(f"--data {data} is not a file, a folder or a known name.{hint}")
    dataset = dataset.map(lambda split: replace(split, mirror=name in _NAMES and name != "mnist"))
    return _in_order(dataset, order) if order else dataset


def class_names(given: Sequence[str]) -> tuple[str, ...]:
    """From several names, from one list with commas, or from a file with a name on each line."""
    if len(given) == 1:
        is_file = os.path.isfile(given[0])  # noqa: PTH113 - pathlib raises on a long list of names
        given = read_text(Path(given[0])).splitlines() if is_file else given[0].split(",")
    names = tuple(name.strip() for name in given if name.strip())
    if len(names) == 1:
        raise InputError(f"--classes {names[0]} is neither a file nor a list of names.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"--classes names '{repeated[0]}' twice.")
    return names


def _in_order(dataset: Dataset, order: tuple[str, ...]) -> Dataset:
    """Labels that have names are renumbered. Labels that are only numbers get these names."""
    if not set(dataset.classes) <= set(order):
        if not all(map(str.isdecimal, dataset.classes)) or len(order) < len(dataset.classes):
            raise InputError(f"--classes lacks '{min(set(dataset.classes) - set(order))}'.")
        return replace(dataset, classes=order)
    return dataset.renumbered([order.index(name) for name in dataset.classes], order)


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
    return Dataset(train, test, tuple(stored[0].classes))
