"""`gnnprune kit`: a folder that measures and checks on the machine where the network will run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gnnprune.commands.terminal import say
from gnnprune.opening.inputs import open_inputs
from gnnprune.runs.folders import canonical, check_out, new_folder
from gnnprune.settings.common import DEFAULT_SOURCE
from gnnprune.settings.costs import KitSettings
from graphs.runtime.latency import KIT_FILES, write_kit


def run(given: Mapping[str, Any], out: str | None, resume: bool) -> None:
    settings = KitSettings(**{**DEFAULT_SOURCE, **canonical(given)})
    check_out(out, KIT_FILES)
    inputs = open_inputs(settings).check_trained()
    folder = Path(out) if out else new_folder("kit", str(settings.net))
    write_kit(folder, inputs.model, inputs.sample(), settings.latency_batch)
    say(
        f"{folder} holds the original, and a few training inputs to compare its outputs on.\n"
        "Copy it to the target machine, which needs NumPy and ONNX Runtime. There:\n"
        "  python kit.py measure            writes table.json, for evaluate.py --latency-table\n"
        "  python kit.py check model.onnx   checks a result's speed and outputs"
    )
