"""Finding a hardware model by name, or reading the user's own from YAML."""

import math
import re
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from energy.hardware import ASICModel, BitAwareModel, HardwareModel, ShiftAddModel
from mlbase.errors import InputError
from mlbase.io.tables import parse_number
from mlbase.io.yaml_files import YAML_SWITCHES, read_options

_MODELS: dict[str, Any] = {
    "bit-aware": BitAwareModel(),
    "shift-add": ShiftAddModel(),
    "asic": ASICModel(),
}


def find_hardware(hardware: str | Path | HardwareModel | None) -> HardwareModel:
    """None is the default model."""
    if not isinstance(hardware, str | Path):
        return hardware or BitAwareModel()
    if (name := str(hardware).lower()) in _MODELS:
        return _MODELS[name]
    if not Path(hardware).is_file():
        names = ", ".join(_MODELS)
        raise InputError(f"The hardware '{hardware}' is not a file, nor one of {names}.")
    return _read(Path(hardware))


def _read(path: Path) -> HardwareModel:
    """The key `model` names a built-in one, and the others change its fields."""
    entries = read_options(path)
    if several := [name for name, text in entries.items() if not isinstance(text, str | None)]:
        raise InputError(f"{path}: {several[0]} must have one value.")
    texts = {name: "null" if text is None else text.strip() for name, text in entries.items()}
    kind = texts.pop("model", "bit-aware").lower()
    if kind not in _MODELS:
        raise InputError(f"{path}: the model is one of {', '.join(_MODELS)}, not '{kind}'.")
    base = _MODELS[kind]
    known = [item.name for item in fields(base)]
    if unknown := [name for name in texts if name not in known]:
        raise InputError(f"{path}: {kind} has no '{unknown[0]}'. It takes {', '.join(known)}.")
    values = {n: _value(text, getattr(base, n), f"{path}: {n}") for n, text in texts.items()}
    return replace(base, **{"name": path.stem, **values})


def _value(text: str, default: object, where: str) -> object:
    if isinstance(default, str):
        return text
    if isinstance(default, bool):
        if text.lower() not in YAML_SWITCHES:
            raise InputError(f"{where} is true or false, not '{text}'.")
        return YAML_SWITCHES[text.lower()]
    # A comma before three digits may separate thousands, or be a decimal one.
    is_ambiguous = re.fullmatch(r"[1-9]\d*,\d{3}", text)
    number = math.nan if is_ambiguous else parse_number(text, decimal_comma="," in text)
    if not 0 <= number < math.inf:
        raise InputError(f"{where} is a number of 0 or more, such as 1950 or 3.7, not '{text}'.")
    return round(number) if isinstance(default, int) else number
