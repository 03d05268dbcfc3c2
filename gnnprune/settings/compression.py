"""The settings of the command `compress`."""

from dataclasses import dataclass
from typing import Annotated

from gnnprune.settings.common import Common
from gnnprune.settings.costs import BatchSettings
from gnnprune.settings.evaluation import AIM_NAMES, ALL_METHODS, DEFAULT_TIME_LIMIT, METHOD_NAMES
from gnnprune.settings.options import (
    File,
    Name,
    NotNegative,
    Seconds,
    SettingsError,
    one_of,
)


@dataclass(frozen=True)
class CompressSettings(BatchSettings, Common):
    max_drop: NotNegative = 1.0
    """the most quality to lose: in points for a measure in percent, and else in percent of the
    original's value"""
    validation: File | None = None
    """samples to choose on, in any form that --data takes (default: the data's validation split,
    else a part that is held out)"""
    minimize: Annotated[str, one_of(*AIM_NAMES)] = AIM_NAMES[0]
    """what to lower"""
    time_limit: Seconds = DEFAULT_TIME_LIMIT
    """the most time to take"""
    methods: tuple[Annotated[str, one_of(*METHOD_NAMES, ALL_METHODS)], ...] = (ALL_METHODS,)
    """the ways to cut"""
    latency_table: File | None = None
    """times from another machine, which `gnnprune kit` measures there"""
    hardware: str | None = None
    """the energy model, for --minimize energy: bit-aware, shift-add, asic or a YAML file"""
    symmetric: bool = False
    """static int8 with zero point 0, as TensorRT requires"""
    outputs: tuple[Name, ...] = ()
    """keep only these outputs in the file, by name or number"""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.net and self.data):
            raise SettingsError(
                "compress needs a model, and samples like those that it will see: "
                "gnnprune compress MODEL --data texts.txt --out small"
            )
        for option, aim in (("hardware", "energy"), ("latency_table", "latency")):
            if self.minimize != aim and (given := self.changed([option])):
                raise SettingsError(f"{given[0]} has a use only with --minimize {aim}.")
