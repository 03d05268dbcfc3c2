"""What every command that opens a network takes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from gnnprune.settings.options import (
    Checked,
    Count,
    File,
    Folder,
    Name,
    Positive,
    Range,
    Seed,
    SettingsError,
    between,
    one_of,
)

DEFAULT_SOURCE: Mapping[str, Any] = {"net": "WRN_40_2", "data": "demo"}
DEFAULT_CALIBRATION = 1024
DEFAULT_WINDOW = 128
HUB_PREFIX = "hf:"
LARGEST_SIDE = 4096
_LARGEST_SAMPLE = 3 * LARGEST_SIDE**2
RUN_OPTIONS = ("out", "resume", "config")
IMAGE_OPTIONS = ("mean", "std", "image_size")
TEXT_OPTIONS = (
    *("text_column", "label_column", "no_labels", "max_length"),
    *("train_split", "test_split"),
)
TASK_NAMES = (
    *("classification", "multi-label", "tokens", "language-model", "sequence-to-sequence"),
    *("embedding", "ranking", "question-answering", "detection", "outputs"),
)


@dataclass(frozen=True)
class Source(Checked):
    """The network, its weights and its data. `evaluate.py` takes these from a training run."""

    net: str | None = None
    """WRN_d_k, LeNet5, ResNet20/32/44/56/110, a torchvision name, timm:NAME, hf:ID_OR_FOLDER or
    path/file.py:Class (default: {DEFAULT_SOURCE[net]})"""
    weights: File | None = None
    """a checkpoint (default: bundled or published weights for this network and data)"""
    data: str | None = None
    """demo, cifar10, cifar100, mnist, fashion-mnist, an image folder or an .npz; for a model of
    text, a file, a folder of them or hf:DATASET[:SUBSET] (default: {DEFAULT_SOURCE[data]})"""
    data_dir: Folder | None = None
    """where named data sets are kept (default: ./data)"""
    mean: tuple[Annotated[float, Range("a finite number", math.isfinite)], ...] | None = None
    """per channel, for pixels in 0..1 (default: the network's)"""
    std: tuple[Positive, ...] | None = None
    """per channel (default: the network's)"""
    image_size: Annotated[int, between(1, LARGEST_SIDE)] | None = None
    """the side that images are resized and cropped to (default: the network's)"""
    classes: tuple[Name, ...] = ()
    """the class folders or labels in the network's order, or a file that lists them (default: the
    names in an hf: model's config, else sorted)"""
    split_seed: Seed | None = None
    """for data with no test split (default: the training run's, else --seed)"""
    task: Annotated[str, one_of(*TASK_NAMES)] | None = None
    """what the network is for (default: what its outputs show)"""
    text_column: tuple[Name, ...] = ()
    """the column of the text, or two for a pair (default: by the usual names)"""
    label_column: Name | None = None
    """the column of the labels (default: by the usual names)"""
    no_labels: bool = False
    """read only the text, and measure agreement with the original"""
    max_length: Annotated[int, between(2), "TOKENS"] | None = None
    """cut texts to this many tokens (default: the model's most; a language model reads windows of
    {DEFAULT_WINDOW})"""
    train_split: Name | None = None
    """the split or file of text to calibrate and train on (default: train, else validation)"""
    test_split: Name | None = None
    """the split or file of text to test on (default: test, else validation)"""

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.text_column) > 2:
            raise SettingsError("--text-column takes one column, or two for a pair.")
        self.check_exclusive("label_column", "no_labels")


@dataclass(frozen=True)
class Common(Source):
    seed: Seed = 0
    """for every random choice"""
    device: str | None = None
    """cpu, cuda or cuda:N (default: a GPU where there is one)"""
    calibration: Count = DEFAULT_CALIBRATION
    """training samples to score, refit and quantize on"""
    keep: tuple[Annotated[str, "REGEX"], ...] = ()
    """layers that keep all their output channels"""
    allow_pickle: bool = False
    """load --weights that hold a whole model; this runs their code"""
    test_samples: Count | None = None
    """test on at most this many samples, drawn by --split-seed (default: all)"""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.split_seed is None:
            object.__setattr__(self, "split_seed", self.seed)


@dataclass(frozen=True)
class SavedSource(Common):
    model: Folder | None = None
    """a saved model's folder, such as evaluate.py's pruned one, in place of --weights"""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_exclusive("model", "weights")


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
    input_shape: tuple[Count, ...] = ()
    """one sample's shape, such as 3 224 224 or a number of tokens, in place of --data"""

    def __post_init__(self) -> None:
        super().__post_init__()
        if (values := math.prod(self.input_shape)) > _LARGEST_SAMPLE:
            raise SettingsError(
                f"--input-shape has {values:,} values, and the most is {_LARGEST_SAMPLE:,}."
            )
