"""What every command that opens a network takes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gnnprune.settings.options import (
    FINITE,
    POSITIVE,
    SEED,
    Checked,
    Range,
    SettingsError,
    one_of,
    option,
)

DEFAULT_NET = "WRN_40_2"
DEFAULT_DATA = "demo"
DEFAULT_SOURCE: Mapping[str, Any] = {"net": DEFAULT_NET, "data": DEFAULT_DATA}
DEFAULT_CALIBRATION = 1024
DEFAULT_WINDOW = 128
HUB_PREFIX = "hf:"
LARGEST_SIDE = 4096
_LARGEST_SAMPLE = 3 * LARGEST_SIDE**2
IMAGE_OPTIONS = ("mean", "std", "image_size")
TEXT_OPTIONS = (
    "text_column",
    "label_column",
    "no_labels",
    "max_length",
    "train_split",
    "test_split",
)
TASK_NAMES = (
    *("classification", "multi-label", "tokens", "language-model", "sequence-to-sequence"),
    *("embedding", "ranking", "question-answering", "detection", "outputs"),
)


@dataclass(frozen=True)
class Source(Checked):
    """The network, its weights and its data. `evaluate.py` takes these from a training run."""

    net: str | None = option(
        None,
        "WRN_d_k, LeNet5, ResNet20/32/44/56/110, a torchvision name, timm:NAME, "
        f"hf:ID_OR_FOLDER or path/file.py:Class (default: {DEFAULT_NET})",
    )
    weights: str | None = option(
        None, "a checkpoint (default: bundled or published weights for this network and data)"
    )
    data: str | None = option(
        None,
        "demo, cifar10, cifar100, mnist, fashion-mnist, an image folder or an .npz; for a model "
        f"of text, a file, a folder of them or hf:DATASET[:SUBSET] (default: {DEFAULT_DATA})",
    )
    data_dir: str | None = option(None, "where named data sets are kept (default: ./data)")
    mean: tuple[float, ...] | None = option(
        None,
        "per channel, for pixels in 0..1 (default: the network's)",
        FINITE,
        nargs="+",
        type=float,
    )
    std: tuple[float, ...] | None = option(
        None, "per channel (default: the network's)", POSITIVE, nargs="+", type=float
    )
    image_size: int | None = option(
        None,
        "the side that images are resized and cropped to (default: the network's)",
        Range(f"from 1 to {LARGEST_SIDE}", lambda value: 0 < value <= LARGEST_SIDE),
        type=int,
    )
    classes: tuple[str, ...] = option(
        (),
        "the class folders or labels in the network's order, or a file that lists them (default: "
        "the names in an hf: model's config, else sorted)",
        nargs="+",
        type=str,
        metavar="NAME",
    )
    split_seed: int | None = option(
        None,
        "for data with no test split (default: the training run's, else --seed)",
        SEED,
        type=int,
    )
    task: str | None = option(
        None,
        f"what the network is for: {', '.join(TASK_NAMES)} (default: what its outputs show)",
        one_of(*TASK_NAMES),
        kw_only=True,
    )
    text_column: tuple[str, ...] = option(
        (),
        "the column of the text, or two for a pair (default: by the usual names)",
        kw_only=True,
        nargs="+",
        type=str,
        metavar="NAME",
    )
    label_column: str | None = option(
        None, "the column of the labels (default: by the usual names)", kw_only=True, metavar="NAME"
    )
    no_labels: bool = option(
        False, "read only the text, and measure agreement with the original", kw_only=True
    )
    max_length: int | None = option(
        None,
        "cut texts to this many tokens (default: the model's most; a language model reads windows "
        f"of {DEFAULT_WINDOW})",
        Range("2 or more", lambda value: value >= 2),
        kw_only=True,
        type=int,
        metavar="TOKENS",
    )
    train_split: str | None = option(
        None,
        "the split or file of text to calibrate and train on (default: train, else validation)",
        kw_only=True,
        metavar="NAME",
    )
    test_split: str | None = option(
        None,
        "the split or file of text to test on (default: test, else validation)",
        kw_only=True,
        metavar="NAME",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.text_column) > 2:
            raise SettingsError("--text-column takes one column, or two for a pair.")
        if self.label_column and self.no_labels:
            raise SettingsError("Give --label-column or --no-labels, and not both.")


@dataclass(frozen=True)
class Common(Source):
    seed: int = option(0, "for every random choice", SEED)
    device: str | None = option(None, "cpu, cuda or cuda:N (default: a GPU where there is one)")
    calibration: int = option(
        DEFAULT_CALIBRATION, "training samples to score, refit and quantize on", POSITIVE
    )
    keep: tuple[str, ...] = option(
        (), "layers that keep all their output channels", nargs="+", type=str, metavar="REGEX"
    )
    allow_pickle: bool = option(
        False, "load --weights that hold a whole model; this runs their code"
    )
    test_samples: int | None = option(
        None,
        "test on at most this many samples, drawn by --split-seed (default: all)",
        POSITIVE,
        kw_only=True,
        type=int,
        metavar="N",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.split_seed is None:
            object.__setattr__(self, "split_seed", self.seed)


def is_user_code(net: str) -> bool:
    return ".py:" in net.lower()


def hub_id(name: str) -> str | None:
    """What follows `hf:` in a `--net` or a `--data`, or None for any other kind."""
    return name[len(HUB_PREFIX) :] if name.lower().startswith(HUB_PREFIX) else None


def names_code(stored: Mapping[str, Any], given: Mapping[str, Any]) -> str:
    """Code runs only if the command line says so, and never because a file does. Returns the
    options that the command line must repeat from the `stored` settings."""
    others = [other["net"] for other in stored.get("others", ())]
    nets = [stored.get("net") or "", *others]
    missing = []
    if any(map(is_user_code, nets)) and ("net" not in given or (others and "others" not in given)):
        missing.append(f"--net {' '.join(nets)}")
    if stored.get("allow_pickle") and not given.get("allow_pickle"):
        missing.append("--allow-pickle")
    return " ".join(missing)


@dataclass(frozen=True)
class InspectSettings(Common):
    input_shape: tuple[int, ...] = option(
        (),
        "one sample's shape, such as 3 224 224 or a number of tokens, in place of --data",
        POSITIVE,
        nargs="+",
        type=int,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (values := math.prod(self.input_shape)) > _LARGEST_SAMPLE:
            raise SettingsError(
                f"--input-shape has {values:,} values, and the most is {_LARGEST_SAMPLE:,}."
            )
