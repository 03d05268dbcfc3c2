"""Every setting, declared once. The parser and the saved settings follow from these classes.

This package imports no torch, so that `--help` and typos are answered at once.
"""

from gnnprune.settings.common import (
    DEFAULT_CALIBRATION,
    DEFAULT_DATA,
    DEFAULT_NET,
    DEFAULT_SOURCE,
    DEFAULT_WINDOW,
    HUB_PREFIX,
    IMAGE_OPTIONS,
    TASK_NAMES,
    TEXT_OPTIONS,
    Common,
    InspectSettings,
    Source,
    hub_id,
    is_user_code,
    names_code,
)
from gnnprune.settings.costs import KitSettings, ProfileSettings
from gnnprune.settings.evaluation import (
    AIM_NAMES,
    BUDGETS,
    DEFAULT_TIME_LIMIT,
    ENERGY_PRECISIONS,
    LATENCY_PRECISIONS,
    EvaluateSettings,
    default_precisions,
)
from gnnprune.settings.options import SettingsError, did_you_mean, flag
from gnnprune.settings.quantization import (
    AllocateSettings,
    AllocationSettings,
    QuantizationSettings,
    QuantizeSettings,
    SweepSettings,
)
from gnnprune.settings.training import (
    DEFAULT_ORIGINAL_EPOCHS,
    PER_NETWORK,
    ScorerSettings,
    TrainSettings,
    split_networks,
)

__all__ = [
    "AIM_NAMES",
    "BUDGETS",
    "DEFAULT_CALIBRATION",
    "DEFAULT_DATA",
    "DEFAULT_NET",
    "DEFAULT_ORIGINAL_EPOCHS",
    "DEFAULT_SOURCE",
    "DEFAULT_TIME_LIMIT",
    "DEFAULT_WINDOW",
    "ENERGY_PRECISIONS",
    "HUB_PREFIX",
    "IMAGE_OPTIONS",
    "LATENCY_PRECISIONS",
    "PER_NETWORK",
    "TASK_NAMES",
    "TEXT_OPTIONS",
    "AllocateSettings",
    "AllocationSettings",
    "Common",
    "EvaluateSettings",
    "InspectSettings",
    "KitSettings",
    "ProfileSettings",
    "QuantizationSettings",
    "QuantizeSettings",
    "ScorerSettings",
    "SettingsError",
    "Source",
    "SweepSettings",
    "TrainSettings",
    "default_precisions",
    "did_you_mean",
    "flag",
    "hub_id",
    "is_user_code",
    "names_code",
    "split_networks",
]
