"""The settings of time and energy, and of the commands `profile` and `kit`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from gnnprune.settings.common import Common, InspectSettings, SavedSource
from gnnprune.settings.options import Checked, between


@dataclass(frozen=True)
class BatchSettings(Checked):
    latency_batch: Annotated[int, between(1, 4096), "N"] = 1
    """the batch size at which time is measured"""


@dataclass(frozen=True)
class CostSettings(BatchSettings):
    runtime: Literal["onnxruntime", "torch"] | None = None
    """onnxruntime runs on one thread (default: torch for a budget on a GPU, else onnxruntime)"""
    hardware: str = "bit-aware"
    """the energy model: bit-aware, shift-add, asic or a YAML file"""


@dataclass(frozen=True)
class KitSettings(BatchSettings, Common):
    pass


@dataclass(frozen=True)
class ProfileSettings(CostSettings, SavedSource, InspectSettings):
    bits: Annotated[int, between(2, 32)] = 32
    """count float values as this wide, and those too small for it as zero"""
