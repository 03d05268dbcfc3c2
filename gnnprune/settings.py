"""Every setting, declared once. The parser and the saved settings follow from these classes.

This file imports no torch, so that `--help` and typos are answered at once.
"""

import math
from argparse import ArgumentTypeError
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

DEFAULT_NET = "WRN_40_2"
DEFAULT_DATA = "demo"
DEFAULT_SWEEP = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9)
DEFAULT_COMPRESSION = 0.18
DEFAULT_CALIBRATION = 1024
DEFAULT_ORIGINAL_EPOCHS = 10
PER_NETWORK = ("net", "weights", "data")


class SettingsError(ValueError):
    """A setting is out of range, or contradicts another."""


@dataclass(frozen=True)
class Range:
    description: str
    holds: Callable[[Any], bool]


POSITIVE = Range("above 0", lambda value: 0 < value < math.inf)
NOT_NEGATIVE = Range("0 or more", lambda value: 0 <= value < math.inf)
FINITE = Range("a finite number", math.isfinite)
SEED = Range("from 0 to 4294967295", lambda value: 0 <= value < 2**32)
REMOVED = Range("a fraction from 0 to below 1", lambda value: 0 <= value < 1)
KEPT = Range("a fraction above 0 and at most 1", lambda value: 0 < value <= 1)


def one_of(*choices: str) -> Range:
    return Range(" or ".join(choices), choices.__contains__)


def option(default: Any, help: str, valid: Range | None = None, **parser_options: Any) -> Any:
    return field(default=default, metadata={"help": help, "valid": valid, **parser_options})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_precisions(text: str) -> tuple[int, ...]:
    if text.strip().lower() == "none":
        return ()
    try:
        return tuple(int(part) for part in text.replace(";", ",").split(","))
    except ValueError:
        raise ArgumentTypeError(f"give a list such as 8,4, or none, not '{text}'") from None


def check_quantization(precisions: Sequence[int], compression: float | None) -> float | None:
    """The compression to solve for: the given one, the default, or None for a single precision."""
    listed = ",".join(map(str, precisions))
    in_range = all(isinstance(bits, int) and 2 <= bits <= 8 for bits in precisions)
    if not precisions or not in_range or len(set(precisions)) < len(precisions):
        raise SettingsError(f"--precisions are distinct bit widths from 2 to 8, not '{listed}'.")
    if compression is None:
        if len(precisions) == 1:
            return None
        compression = DEFAULT_COMPRESSION
    if not KEPT.holds(compression):
        raise SettingsError(f"--compression must be {KEPT.description}, not {compression}.")
    if compression < min(precisions) / 32:
        enough = math.floor(32 * compression)
        advice = f" Try --precisions {listed},{enough}." if enough >= 2 else ""
        raise SettingsError(
            f"--compression {compression:g} cannot be met with precisions {listed}: "
            f"the smallest is {min(precisions) / 32:g}.{advice}"
        )
    return compression


@dataclass(frozen=True)
class Checked:
    """Checks each field against its range."""

    def __post_init__(self) -> None:
        for item in fields(self):
            value, valid = getattr(self, item.name), item.metadata["valid"]
            if isinstance(value, list):
                value = tuple(value)
                object.__setattr__(self, item.name, value)
            for part in value if isinstance(value, tuple) else [value]:
                if valid and part is not None and not valid.holds(part):
                    raise SettingsError(
                        f"{flag(item.name)} must be {valid.description}, not {part}."
                    )


@dataclass(frozen=True)
class Source(Checked):
    """The network, its weights and its data. `evaluate.py` takes these from a training run."""

    net: str | None = option(
        None,
        "WRN_d_k, LeNet5, ResNet20/32/44/56/110, a torchvision name, timm:NAME or "
        f"path/file.py:Class (default: {DEFAULT_NET})",
    )
    weights: str | None = option(
        None, "a checkpoint (default: bundled or published weights for this network and data)"
    )
    data: str | None = option(
        None,
        "demo, cifar10, cifar100, mnist, fashion-mnist, an image folder or an .npz "
        f"(default: {DEFAULT_DATA})",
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
        POSITIVE,
        type=int,
    )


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


@dataclass(frozen=True)
class ScorerSettings(Checked):
    """How the scorer is trained. `gnnprune.train_scorer` takes these as keywords."""

    epochs: int = option(10, "epochs of scorer training", POSITIVE)
    steps: int = option(30, "steps in an epoch", POSITIVE)
    opt: Literal["adam", "sgd"] = option(
        "adam", "adam, or sgd with momentum and a rate that falls in steps", one_of("adam", "sgd")
    )
    lr: float = option(1e-3, "the scorer's learning rate", POSITIVE)
    use_temp: bool = option(
        False, "sharpen the scores, twice as much after each third of the epochs"
    )
    use_steps: bool = option(
        False,
        "follow the sparsity term alone in epochs 0, 3, 6, ..., and the data term in the others",
    )
    gamma1: float = option(10.0, "the weight of the data term", NOT_NEGATIVE)
    gamma2: float = option(0.1, "the weight of the sparsity term", NOT_NEGATIVE)
    features: Literal["full", "basic"] = option(
        "full", "full, or basic: six numbers about each filter", one_of("full", "basic")
    )
    no_edges: bool = option(False, "remove the graph's edges, to see what they add")
    init: str | None = option(None, "start from a scorer: bundled, or a file (default: a new one)")
    gates: Literal["hard", "soft"] = option(
        "hard",
        "hard cuts at a sampled budget, soft multiplies by the scores",
        one_of("hard", "soft"),
    )
    sparsity: Literal["balanced", "classic"] = option(
        "balanced",
        "balanced solves for the sparsity weight at each step, classic keeps it fixed",
        one_of("balanced", "classic"),
    )
    data_term: Literal["distillation", "labels"] = option(
        "distillation",
        "distillation from the original, or labels for cross-entropy",
        one_of("distillation", "labels"),
    )


@dataclass(frozen=True)
class TrainSettings(ScorerSettings, Common):
    train_original: int | None = option(
        None,
        f"first train the network from scratch (with no weights: {DEFAULT_ORIGINAL_EPOCHS})",
        POSITIVE,
        type=int,
        metavar="EPOCHS",
    )
    others: tuple[dict[str, str], ...] = field(default=(), metadata={"valid": None})
    """The `PER_NETWORK` options of each further network. They have no flag of their own."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weights and self.train_original:
            raise SettingsError("--train-original makes new weights, so it excludes --weights.")
        if self.others and self.train_original:
            raise SettingsError("--train-original takes a single network.")


@dataclass(frozen=True)
class InspectSettings(Common):
    input_shape: tuple[int, ...] = option(
        (),
        "one sample's shape, such as 3 224 224, in place of --data",
        POSITIVE,
        nargs="+",
        type=int,
    )


def split_networks(given: Mapping[str, Any]) -> dict[str, Any]:
    """From lists of networks, weights and data to the first network's options and `others`."""
    lists = {name: given[name] for name in PER_NETWORK if name in given}
    count = len(lists.get("net", [DEFAULT_NET]))
    for name, values in lists.items():
        if len(values) != count and (name, len(values)) != ("data", 1):
            raise SettingsError(f"{flag(name)} has {len(values)} values for {count} network(s).")
    first, *others = ({n: v[index % len(v)] for n, v in lists.items()} for index in range(count))
    return {**given, **first, **({"others": others} if others else {})}


def _budget(help: str, valid: Range) -> Any:
    return option((), help, valid, nargs="+", type=float, metavar="FRACTION")


@dataclass(frozen=True)
class EvaluateSettings(Common):
    prune: tuple[float, ...] = _budget(
        "remove this fraction of the prunable channels (with no budget at all: "
        f"{' '.join(map(str, DEFAULT_SWEEP))})",
        REMOVED,
    )
    max_macs: tuple[float, ...] = _budget("keep at most this fraction of the MACs", KEPT)
    max_params: tuple[float, ...] = _budget("keep at most this fraction of the parameters", KEPT)
    max_layer_ratio: float | None = option(
        None,
        "the most of its channels that any layer may lose",
        KEPT,
        type=float,
        metavar="FRACTION",
    )
    scorer: str = option(
        "gnn",
        "gnn (the run's, else the bundled one), bundled, residual, fisher, l2, random or a file",
    )
    run: str | None = option(
        None, "a train.py folder (default: the newest finished one that fits)", metavar="DIR"
    )
    retrain_epochs: int = option(1, "0 skips retraining", NOT_NEGATIVE)
    retrain_lr: float = option(0.003, "the highest learning rate of retraining", POSITIVE)
    retrain_decay: Literal["one-cycle", "steps"] = option(
        "one-cycle", "one-cycle, or steps as in --opt sgd", one_of("one-cycle", "steps")
    )
    batch_size: int = option(64, "for retraining", Range("2 or more", lambda value: value >= 2))
    precisions: tuple[int, ...] = option(
        (8, 4),
        "weight bits, the base precision first; none skips quantization",
        type=parse_precisions,
    )
    compression: float | None = option(
        None,
        f"weight bits over the pruned network's fp32 weight bits (default: {DEFAULT_COMPRESSION})",
        type=float,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if sum(map(bool, (self.prune, self.max_macs, self.max_params))) > 1:
            raise SettingsError("Give only one of --prune, --max-macs and --max-params.")
        if self.precisions:
            check_quantization(self.precisions, self.compression)
        elif self.compression is not None:
            raise SettingsError("--compression has no use with --precisions none.")

    @property
    def budgets(self) -> list[tuple[Literal["prune", "macs", "params"], float]]:
        if self.max_macs:
            return [("macs", value) for value in dict.fromkeys(self.max_macs)]
        if self.max_params:
            return [("params", value) for value in dict.fromkeys(self.max_params)]
        return [("prune", value) for value in dict.fromkeys(self.prune or DEFAULT_SWEEP)]
