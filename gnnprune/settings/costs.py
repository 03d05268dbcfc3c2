"""The settings of time and energy, and of the commands `profile` and `kit`."""

from dataclasses import dataclass
from typing import Literal

from gnnprune.settings.common import Common, InspectSettings
from gnnprune.settings.options import Checked, Range, SettingsError, one_of, option

_LARGEST_BATCH = 4096


@dataclass(frozen=True)
class BatchSettings(Checked):
    latency_batch: int = option(
        1,
        "the batch size at which time is measured",
        Range(f"from 1 to {_LARGEST_BATCH}", lambda value: 0 < value <= _LARGEST_BATCH),
        metavar="N",
    )


@dataclass(frozen=True)
class CostSettings(BatchSettings):
    runtime: Literal["onnxruntime", "torch"] | None = option(
        None,
        "onnxruntime, on one thread, or torch (default: torch for a budget on a GPU, else "
        "onnxruntime)",
        one_of("onnxruntime", "torch"),
    )
    hardware: str = option(
        "bit-aware", "the energy model: bit-aware, shift-add, asic or a YAML file"
    )


@dataclass(frozen=True)
class KitSettings(BatchSettings, Common):
    pass


@dataclass(frozen=True)
class ProfileSettings(CostSettings, InspectSettings):
    model: str | None = option(None, "a saved model's folder, in place of --weights", metavar="DIR")
    bits: int = option(
        32,
        "count float values as this wide, and those too small for it as zero",
        Range("from 2 to 32", lambda value: 2 <= value <= 32),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model and self.weights:
            raise SettingsError("Give --model or --weights, and not both.")
