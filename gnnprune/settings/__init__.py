"""Every setting, declared once. The parser and the saved settings follow from these classes.

This package imports no torch, so that `--help` and typos are answered at once.
"""

from gnnprune.settings.common import (
    DEFAULT_CALIBRATION,
    DEFAULT_DATA,
    DEFAULT_NET,
    DEFAULT_SOURCE,
    TASK_NAMES,
    Common,
    InspectSettings,
    Source,
    is_user_code,
    names_code,
)
from gnnprune.settings.costs import KitSettings, ProfileSettings
from gnnprune.settings.evaluation import (
    BUDGETS,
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
    "BUDGETS",
    "DEFAULT_CALIBRATION",
    "DEFAULT_DATA",
    "DEFAULT_NET",
    "DEFAULT_ORIGINAL_EPOCHS",
    "DEFAULT_SOURCE",
    "ENERGY_PRECISIONS",
    "LATENCY_PRECISIONS",
    "PER_NETWORK",
    "TASK_NAMES",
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
    "is_user_code",
    "names_code",
    "split_networks",
]
