"""Make a trained PyTorch network smaller, faster and cheaper to run."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gnnprune.shadowing import check_not_shadowed

if TYPE_CHECKING:
    from gnnprune.api import (
        compress,
        export_kit,
        inspect,
        profile,
        prune,
        quantize,
        retrain,
        train_scorer,
    )
    from gnnprune.results.inspection import Inspection
    from gnnprune.results.networks import Compressed, Opened, Pruned, Quantized
    from gnnprune.results.networks import open_result as open  # noqa: F401
    from gnnprune.results.profiling import Profile
    from gnnprune.results.saved import load
    from graphs.channels.rules import register_rule
    from mlbase.errors import InputError
    from mlbase.tasks.task import Task
    from quant.network.quantizer import LayerQuantizer, QBits, Quantizer

__all__ = [
    "Compressed",
    "InputError",
    "Inspection",
    "LayerQuantizer",
    "Opened",
    "Profile",
    "Pruned",
    "QBits",
    "Quantized",
    "Quantizer",
    "Task",
    "compress",
    "export_kit",
    "inspect",
    "load",
    "profile",
    "prune",
    "quantize",
    "register_rule",
    "retrain",
    "train_scorer",
]
_HOMES = {
    **dict.fromkeys(("Compressed", "Opened", "Pruned", "Quantized"), "gnnprune.results.networks"),
    **dict.fromkeys(("LayerQuantizer", "QBits", "Quantizer"), "quant.network.quantizer"),
    "InputError": "mlbase.errors",
    "Inspection": "gnnprune.results.inspection",
    "Profile": "gnnprune.results.profiling",
    "Task": "mlbase.tasks.task",
    "load": "gnnprune.results.saved",
    "register_rule": "graphs.channels.rules",
}


def __getattr__(name: str) -> Any:
    """Import torch only when the API is first used."""
    if name not in __dir__():
        raise AttributeError(f"module 'gnnprune' has no attribute '{name}'")
    check_not_shadowed()
    if name == "open":
        return import_module("gnnprune.results.networks").open_result
    return getattr(import_module(_HOMES.get(name, "gnnprune.api")), name)


def __dir__() -> list[str]:
    # `open` is not in `__all__`, where `import *` would hide Python's own.
    return [*__all__, "open"]
