"""The settings of `train.py`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from gnnprune.settings.common import Common
from gnnprune.settings.options import (
    Checked,
    Count,
    NotNegative,
    Positive,
    SettingsError,
    flag,
)

DEFAULT_ORIGINAL_EPOCHS = 10
PER_NETWORK = ("net", "weights", "data")


@dataclass(frozen=True)
class ScorerSettings(Checked):
    """How the scorer is trained. `gnnprune.train_scorer` takes these as keywords."""

    epochs: Count = 6
    """epochs of scorer training"""
    steps: Count = 8
    """steps in an epoch"""
    opt: Literal["adam", "sgd"] = "adam"
    """sgd has momentum, and a rate that falls in steps"""
    lr: Positive = 1e-3
    """the scorer's learning rate"""
    use_temp: bool = False
    """sharpen the scores, twice as much after each third of the epochs"""
    use_steps: bool = False
    """follow the sparsity term alone in epochs 0, 3, 6, ..., and the data term in the others"""
    gamma1: NotNegative = 10.0
    """the weight of the data term"""
    gamma2: NotNegative = 0.1
    """the weight of the sparsity term"""
    features: Literal["curves", "full", "basic"] | None = None
    """full: a keep-score for each channel, from a closed form; curves: each family's damage;
    basic: six numbers about each filter (default: those of --init, else full)"""
    no_edges: bool = False
    """remove the graph's edges, to see what they add"""
    init: str | None = None
    """start from bundled, gnn-weights or a file (default: bundled for curves with edges, else a new
    scorer)"""
    gates: Literal["hard", "soft"] = "hard"
    """hard cuts at a sampled budget, soft multiplies by the scores"""
    sparsity: Literal["balanced", "classic"] = "balanced"
    """balanced solves for the sparsity weight at each step, classic keeps it fixed"""
    data_term: Literal["distillation", "labels"] = "distillation"
    """distillation from the original, or labels for cross-entropy"""


@dataclass(frozen=True)
class TrainSettings(ScorerSettings, Common):
    train_original: Count | None = None
    """first train the network from scratch, for N epochs (with no weights:
    {DEFAULT_ORIGINAL_EPOCHS})"""
    others: tuple[dict[str, str], ...] = ()
    """The `PER_NETWORK` options of each further network. They have no flag of their own."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_exclusive("train_original", "weights")
        if self.others and self.train_original:
            raise SettingsError("--train-original takes a single network.")


def split_networks(given: Mapping[str, Any]) -> dict[str, Any]:
    """From lists of networks, weights and data to the first network's options and `others`."""
    lists = {name: given[name] for name in PER_NETWORK if name in given}
    count = len(lists.get("net", ())) or 1
    for name, values in lists.items():
        if len(values) != count and (name, len(values)) != ("data", 1):
            raise SettingsError(f"{flag(name)} has {len(values)} values for {count} network(s).")
    first, *others = ({n: v[index % len(v)] for n, v in lists.items()} for index in range(count))
    return {**given, **first, **({"others": others} if others else {})}
