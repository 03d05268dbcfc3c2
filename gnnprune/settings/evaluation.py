"""The settings of `evaluate.py`."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from gnnprune.settings.common import Common
from gnnprune.settings.costs import CostSettings
from gnnprune.settings.options import (
    KEPT,
    NOT_NEGATIVE,
    POSITIVE,
    REMOVED,
    Range,
    SettingsError,
    flag,
    one_of,
    option,
)
from gnnprune.settings.quantization import QuantizationSettings, parse_precisions

LATENCY_PRECISIONS = (8,)
ENERGY_PRECISIONS = (8, 4, 3, 2)
SGD_SETTINGS = ("retrain_lr", "retrain_decay")
AIM_NAMES = ("latency", "size", "energy")
DEFAULT_TIME_LIMIT = 1800.0
_SEARCH_SETTINGS = ("minimize", "time_limit")
# The search chooses these itself, or cannot judge their result as a file.
_NOT_FOR_A_SEARCH = (
    *("compression", "ip_budget", "layer_activations", "qat_epochs", "bit_sparsity", "portable"),
    *("retrain_epochs", "retrain_time", *SGD_SETTINGS),
)
DEFAULT_SWEEP = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9)


def _budget(help: str, valid: Range, precisions: tuple[int, ...] = (), **more: Any) -> Any:
    """The flag `--max-KIND` of a `pruning.Budget`, and the `precisions` that suit it, if any."""
    shown: dict[str, Any] = {"nargs": "+", "metavar": "FRACTION", **more}
    return option((), help, valid, type=float, budget=precisions, **shown)


@dataclass(frozen=True)
class EvaluateSettings(CostSettings, QuantizationSettings, Common):
    prune: tuple[float, ...] = _budget(
        "remove this fraction of the prunable channels (with no budget at all: "
        f"{' '.join(map(str, DEFAULT_SWEEP))})",
        REMOVED,
    )
    max_macs: tuple[float, ...] = _budget("keep at most this fraction of the MACs", KEPT)
    max_params: tuple[float, ...] = _budget("keep at most this fraction of the parameters", KEPT)
    max_latency: tuple[float, ...] = _budget(
        "take at most this fraction of the measured time", KEPT, LATENCY_PRECISIONS
    )
    max_energy: tuple[float, ...] = _budget(
        "use at most this fraction of the energy, by cutting and quantizing together",
        KEPT,
        ENERGY_PRECISIONS,
    )
    max_drop: tuple[float, ...] = _budget(
        "search for the best file that loses at most this much quality: in points for a measure in "
        "percent, and else in percent of the original's value",
        NOT_NEGATIVE,
        LATENCY_PRECISIONS,
        kw_only=True,
        nargs=1,
        metavar="DROP",
    )
    minimize: str = option(
        AIM_NAMES[0],
        f"what --max-drop lowers: {', '.join(AIM_NAMES)}",
        one_of(*AIM_NAMES),
        kw_only=True,
    )
    time_limit: float = option(
        DEFAULT_TIME_LIMIT,
        "the most time for --max-drop",
        POSITIVE,
        kw_only=True,
        metavar="SECONDS",
    )
    latency_table: str | None = option(
        None, "times from another machine, which `gnnprune kit` measures there", metavar="FILE"
    )
    align: int | None = option(
        None,
        "cut layers to multiples of N channels, and remove residual branches where that pays; "
        "1 gives free widths under --prune",
        POSITIVE,
        type=int,
        metavar="N",
    )
    keep_branches: bool = option(False, "never remove a whole residual branch")
    portable: bool = option(
        False,
        "make only cuts that a Hugging Face config can state, and write them for from_pretrained",
        kw_only=True,
    )
    precisions: tuple[int, ...] = option(
        None,
        "weight bits, the base precision first; none skips quantization "
        "(default: 8,4; under --max-latency 8; under --max-energy 8,4,3,2)",
        type=parse_precisions,
    )
    max_layer_ratio: float | None = option(
        None,
        "the most of its channels that any layer may lose",
        KEPT,
        type=float,
        metavar="FRACTION",
    )
    scorer: str = option(
        "auto",
        "auto (the run's, else measured), gnn (the run's, else bundled), measured, bundled, "
        "gnn-weights, residual, fisher, l2, random or a file",
    )
    run: str | None = option(
        None,
        "a train.py folder (default: the newest finished one that fits)",
        metavar="DIR",
        # torchrun takes --run for a short form of its own --run-path.
        aliases=("--from-run",),
    )
    retrain_epochs: int = option(1, "0 skips retraining", NOT_NEGATIVE)
    retrain_time: float | None = option(
        None,
        "retrain each budget for this long, in place of --retrain-epochs",
        POSITIVE,
        kw_only=True,
        type=float,
        metavar="SECONDS",
    )
    retrain_opt: Literal["auto", "sgd"] | None = option(
        None,
        "auto, which sets its own rate, or sgd (default: sgd if given a rate or a decay)",
        one_of("auto", "sgd"),
        kw_only=True,
        type=str,
    )
    retrain_lr: float = option(0.003, "retrain with SGD, at this highest rate", POSITIVE)
    retrain_decay: Literal["one-cycle", "steps"] = option(
        "one-cycle", "one-cycle, or steps as in --opt sgd", one_of("one-cycle", "steps")
    )

    def __post_init__(self) -> None:
        if self.precisions is None:
            object.__setattr__(self, "precisions", self._default_precisions())
        super().__post_init__()
        tuned = any(getattr(self, name) != getattr(type(self), name) for name in SGD_SETTINGS)
        if self.retrain_opt is None:
            object.__setattr__(self, "retrain_opt", "sgd" if tuned else "auto")
        if tuned and self.retrain_opt == "auto":
            raise SettingsError("--retrain-lr and --retrain-decay go with --retrain-opt sgd.")
        if self.retrain_time and self.retrain_epochs != type(self).retrain_epochs:
            raise SettingsError("Give --retrain-epochs or --retrain-time, and not both.")
        if len(asked := [flag(name) for name in BUDGETS if getattr(self, name)]) > 1:
            raise SettingsError(f"Give only one of {' and '.join(asked)}.")
        if self.max_energy and (self.compression or self.ip_budget != "weights"):
            raise SettingsError("--max-energy takes the place of --compression and --ip-budget.")
        if self.latency_table and not self.max_latency:
            raise SettingsError("--latency-table has a use only with --max-latency.")
        if self.latency_table and self.runtime == "torch":
            raise SettingsError("--latency-table holds ONNX Runtime's times, and not torch's.")
        if not self.precisions and (self.compression or self.overrides or self.training_epochs):
            raise SettingsError(
                "With --precisions none, no other option of quantization has a use."
            )
        self._check_search()

    @property
    def quantization(self) -> QuantizationSettings:
        """Those settings alone, so that a search can vary them."""
        own = {x.name: getattr(self, x.name) for x in fields(QuantizationSettings)}
        return QuantizationSettings(**own)

    def _check_search(self) -> None:
        defaults = {x.name: x.default for x in fields(self)}
        misplaced = _NOT_FOR_A_SEARCH if self.max_drop else _SEARCH_SETTINGS
        changed = [name for name in misplaced if getattr(self, name) != defaults[name]]
        if changed and not self.max_drop:
            raise SettingsError(f"{flag(changed[0])} has a use only with --max-drop.")
        changed += ["precisions"] * (self.precisions != LATENCY_PRECISIONS)
        changed += ["runtime"] * (self.runtime == "torch") + ["retrain_opt"] * (
            self.retrain_opt == "sgd"
        )
        if changed and self.max_drop:
            raise SettingsError(
                f"{flag(changed[0])} does not go with --max-drop, which chooses the cut, the "
                "retraining and the bits, and judges them in ONNX Runtime."
            )

    @property
    def budgets(self) -> list[tuple[Any, float]]:
        """Each one's kind and value."""
        name = next((name for name in BUDGETS if getattr(self, name)), "prune")
        values = getattr(self, name) or DEFAULT_SWEEP
        return [(name.removeprefix("max_"), value) for value in dict.fromkeys(values)]

    @property
    def target(self) -> float | None:
        return None if self.max_energy else super().target

    def _default_precisions(self) -> tuple[int, ...]:
        suited = () if self.compression else default_precisions(self.budgets[0][0])
        return suited or QuantizationSettings.precisions


_PRECISIONS = {
    x.name: x.metadata["budget"] for x in fields(EvaluateSettings) if "budget" in x.metadata
}
BUDGETS = tuple(_PRECISIONS)


def default_precisions(kind: str) -> tuple[int, ...]:
    """Those that suit this kind of budget, or none if it has no bearing on bits."""
    return _PRECISIONS.get(f"max_{kind}", ())
