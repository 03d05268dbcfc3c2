"""The settings of `evaluate.py`."""

from dataclasses import dataclass
from typing import Any, Literal

from gnnprune.settings.common import Common
from gnnprune.settings.options import (
    KEPT,
    NOT_NEGATIVE,
    POSITIVE,
    REMOVED,
    Range,
    SettingsError,
    one_of,
    option,
)
from gnnprune.settings.quantization import QuantizationSettings

BUDGETS = ("prune", "max_macs", "max_params")
DEFAULT_SWEEP = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9)


def _budget(help: str, valid: Range) -> Any:
    return option((), help, valid, nargs="+", type=float, metavar="FRACTION")


@dataclass(frozen=True)
class EvaluateSettings(QuantizationSettings, Common):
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
        None,
        "a train.py folder (default: the newest finished one that fits)",
        metavar="DIR",
        # torchrun takes --run for a short form of its own --run-path.
        aliases=("--from-run",),
    )
    retrain_epochs: int = option(1, "0 skips retraining", NOT_NEGATIVE)
    retrain_lr: float = option(0.003, "the highest learning rate of retraining", POSITIVE)
    retrain_decay: Literal["one-cycle", "steps"] = option(
        "one-cycle", "one-cycle, or steps as in --opt sgd", one_of("one-cycle", "steps")
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if sum(map(bool, (self.prune, self.max_macs, self.max_params))) > 1:
            raise SettingsError("Give only one of --prune, --max-macs and --max-params.")
        if not self.precisions and (self.compression or self.overrides or self.training_epochs):
            raise SettingsError(
                "With --precisions none, no other option of quantization has a use."
            )

    @property
    def budgets(self) -> list[tuple[Literal["prune", "macs", "params"], float]]:
        if self.max_macs:
            return [("macs", value) for value in dict.fromkeys(self.max_macs)]
        if self.max_params:
            return [("params", value) for value in dict.fromkeys(self.max_params)]
        return [("prune", value) for value in dict.fromkeys(self.prune or DEFAULT_SWEEP)]
