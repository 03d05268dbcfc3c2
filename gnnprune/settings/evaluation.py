"""The settings of `evaluate.py`."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal

from gnnprune.settings.common import Common
from gnnprune.settings.costs import CostSettings
from gnnprune.settings.options import (
    Count,
    Epochs,
    File,
    Folder,
    KeptFraction,
    NotNegative,
    Positive,
    Range,
    Seconds,
    SettingsError,
    did_you_mean,
    one_of,
)
from gnnprune.settings.quantization import QuantizationSettings, precisions_field

LATENCY_PRECISIONS = (8,)
ENERGY_PRECISIONS = (8, 4, 3, 2)
SGD_SETTINGS = ("retrain_lr", "retrain_decay")
AIM_NAMES = ("latency", "size", "energy")
METHOD_NAMES, ALL_METHODS = ("channels", "factors", "tokens", "resolution"), "all"
DEFAULT_TIME_LIMIT = 1800.0
DEFAULT_SWEEP = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9)
BUDGETS = ("prune", "max_macs", "max_params", "max_latency", "max_energy", "max_drop")
_SUITED = {"latency": LATENCY_PRECISIONS, "energy": ENERGY_PRECISIONS, "drop": LATENCY_PRECISIONS}
# The search chooses these itself, or cannot judge their result as a file.
_NOT_FOR_A_SEARCH = (
    *("compression", "ip_budget", "layer_activations", "qat_epochs", "bit_sparsity", "portable"),
    *("retrain_epochs", "retrain_time", *SGD_SETTINGS),
)
RemovedFraction = Annotated[
    float, Range("a fraction from 0 to below 1", lambda x: 0 <= x < 1), "FRACTION"
]


@dataclass(frozen=True)
class EvaluateSettings(CostSettings, QuantizationSettings, Common):
    prune: tuple[RemovedFraction, ...] = ()
    """remove this fraction of the prunable channels; with no budget at all, {DEFAULT_SWEEP}"""
    max_macs: tuple[KeptFraction, ...] = ()
    """keep at most this fraction of the MACs"""
    max_params: tuple[KeptFraction, ...] = ()
    """keep at most this fraction of the parameters"""
    max_latency: tuple[KeptFraction, ...] = ()
    """take at most this fraction of the measured time"""
    max_energy: tuple[KeptFraction, ...] = ()
    """use at most this fraction of the energy, by cutting and quantizing together"""
    max_drop: tuple[NotNegative, ...] = field(default=(), metadata={"nargs": 1})
    """search for the best file that loses at most this much quality: in points for a measure in
    percent, and else in percent of the original's value"""
    minimize: Annotated[str, one_of(*AIM_NAMES)] = AIM_NAMES[0]
    """what --max-drop lowers"""
    time_limit: Seconds = DEFAULT_TIME_LIMIT
    """the most time for --max-drop"""
    methods: tuple[Annotated[str, one_of(*METHOD_NAMES, ALL_METHODS)], ...] = ()
    """the ways to cut, which share one budget (default: channels; under --max-drop, all)"""
    latency_table: File | None = None
    """times from another machine, which `gnnprune kit` measures there"""
    align: Count | None = None
    """cut layers to multiples of N channels, and remove residual branches where that pays; 1 gives
    free widths under --prune"""
    keep_branches: bool = False
    """never remove a whole residual branch"""
    portable: bool = False
    """make only cuts that a Hugging Face config can state, and write them for from_pretrained"""
    precisions: tuple[int, ...] = precisions_field(None)
    """weight bits, the base precision first; none skips quantization (default: 8,4; under
    --max-latency 8; under --max-energy 8,4,3,2)"""
    max_layer_ratio: KeptFraction | None = None
    """the most of its channels that any layer may lose"""
    scorer: str = "auto"
    """auto (the run's, else measured), gnn (the run's, else bundled), measured, bundled,
    gnn-weights, residual, fisher, l2, random or a file"""
    # torchrun takes --run for a short form of its own --run-path.
    run: Folder | None = field(default=None, metadata={"aliases": ("--from-run",)})
    """a train.py folder (default: the newest finished one that fits)"""
    retrain_epochs: Epochs = 1
    """0 skips retraining"""
    retrain_time: Seconds | None = None
    """retrain each budget for this long, in place of --retrain-epochs"""
    retrain_opt: Literal["auto", "sgd"] | None = None
    """auto sets its own rate (default: sgd if given a rate or a decay)"""
    retrain_lr: Positive = 0.003
    """retrain with SGD, at this highest rate"""
    retrain_decay: Literal["one-cycle", "steps"] = "one-cycle"
    """steps are as in --opt sgd"""

    def __post_init__(self) -> None:
        if self.precisions is None:
            suited = () if self.compression else default_precisions(self.budgets[0][0])
            object.__setattr__(self, "precisions", suited or QuantizationSettings.precisions)
        super().__post_init__()
        tuned = self.changed(SGD_SETTINGS)
        if self.retrain_opt is None:
            object.__setattr__(self, "retrain_opt", "sgd" if tuned else "auto")
        if tuned and self.retrain_opt == "auto":
            raise SettingsError("--retrain-lr and --retrain-decay go with --retrain-opt sgd.")
        self.check_exclusive("retrain_epochs", "retrain_time")
        self.check_exclusive(*BUDGETS)
        if self.max_energy and (self.compression or self.ip_budget != "weights"):
            raise SettingsError("--max-energy takes the place of --compression and --ip-budget.")
        is_timed = self.max_latency or (self.max_drop and self.minimize == "latency")
        if self.latency_table and not is_timed:
            raise SettingsError(
                "--latency-table has a use only with --max-latency, or with --max-drop for latency."
            )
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
        if not self.max_drop:
            if unused := self.changed(["minimize", "time_limit"]):
                raise SettingsError(f"{unused[0]} has a use only with --max-drop.")
            return
        others = {
            "--precisions": self.precisions != LATENCY_PRECISIONS,
            "--runtime": self.runtime == "torch",
            "--retrain-opt": self.retrain_opt == "sgd",
        }
        if changed := [*self.changed(_NOT_FOR_A_SEARCH), *filter(others.get, others)]:
            raise SettingsError(
                f"{changed[0]} does not go with --max-drop, which chooses the cut, the "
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


def default_precisions(kind: str) -> tuple[int, ...]:
    """Those that suit this kind of budget, or none if it has no bearing on bits."""
    return _SUITED.get(kind, ())


def method_names(given: object) -> tuple[str, ...]:
    """From one name, several, or `all`."""
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    known = (*METHOD_NAMES, ALL_METHODS)
    for name in names or [given]:
        if name not in known:
            hint = did_you_mean(str(name), known)
            raise SettingsError(f"--methods takes {', '.join(known)}, and not {name!r}.{hint}")
    return tuple(name for name in METHOD_NAMES if name in names or ALL_METHODS in names)
