"""The settings of `train.py`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from gnnprune.settings.common import DEFAULT_NET, Common
from gnnprune.settings.options import (
    NOT_NEGATIVE,
    POSITIVE,
    Checked,
    SettingsError,
    flag,
    one_of,
    option,
)

DEFAULT_ORIGINAL_EPOCHS = 10
PER_NETWORK = ("net", "weights", "data")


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
    features: Literal["curves", "full", "basic"] | None = option(
        None,
        "curves: each family's damage; full: a correction for each channel; basic: six numbers "
        "about each filter (default: those of --init, else curves)",
        one_of("curves", "full", "basic"),
    )
    no_edges: bool = option(False, "remove the graph's edges, to see what they add")
    init: str | None = option(
        None,
        "start from bundled, gnn-weights or a file (default: bundled for curves with edges, else "
        "a new scorer)",
    )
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


def split_networks(given: Mapping[str, Any]) -> dict[str, Any]:
    """From lists of networks, weights and data to the first network's options and `others`."""
    lists = {name: given[name] for name in PER_NETWORK if name in given}
    count = len(lists.get("net", [DEFAULT_NET]))
    for name, values in lists.items():
        if len(values) != count and (name, len(values)) != ("data", 1):
            raise SettingsError(f"{flag(name)} has {len(values)} values for {count} network(s).")
    first, *others = ({n: v[index % len(v)] for n, v in lists.items()} for index in range(count))
    return {**given, **first, **({"others": others} if others else {})}
