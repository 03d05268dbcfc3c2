"""What was renamed or moved, and what it is now. Programs that use the old names keep working."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

# Imports cannot point up to this file, so `pruning` and `quant` also bind their own two.
RENAMED = {
    "Cut": "pruning:PruningReport",
    "Shape": "pruning:WidthRules",
    "Quantization": "quant:BitReport",
    "Quantizing": "quant:BitPlanner",
    "QuantizationJob": "gnnprune.pipeline.quantize_stage:QuantizeStage",
    "Target": "gnnprune.pipeline.deployment:Deployment",
    "Subject": "gnnprune.commands.inputs:NetworkAndData",
    "open_subject": "gnnprune.commands.inputs:open_inputs",
}
MOVED = {
    "gnnprune.commands.config": "gnnprune.runs.config",
    "gnnprune.commands.runs": "gnnprune.runs.folders",
    "gnnprune.commands.subject": "gnnprune.commands.inputs",
    "gnnprune.inspection": "gnnprune.results.inspection",
    "gnnprune.original": "gnnprune.pipeline.original",
    "gnnprune.profiling": "gnnprune.results.profiling",
    "gnnprune.quantizing": "gnnprune.pipeline.quantize_stage",
    "gnnprune.saved": "gnnprune.results.saved",
    "gnnprune.scoring": "gnnprune.pipeline.scoring",
    "gnnprune.stages": "gnnprune.pipeline.prune_stage",
}


def __getattr__(name: str) -> Any:
    if name not in RENAMED:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    module, new_name = RENAMED[name].split(":")
    return getattr(import_module(module), new_name)


class _Moved(ModuleType):
    """Imports its successor, and with it torch, only when a name is asked of it."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in RENAMED:
            return __getattr__(name)
        return getattr(import_module(MOVED[self.__name__]), name)


def keep_moved_modules() -> None:
    for name in MOVED:
        parent, _, own = name.rpartition(".")
        sys.modules[name] = _Moved(name)
        setattr(import_module(parent), own, sys.modules[name])
