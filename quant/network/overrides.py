"""A `Quantizer`'s overrides from a YAML file."""

from pathlib import Path
from typing import Any

from mlbase.errors import InputError
from mlbase.io.yaml_files import read_yaml
from quant.network.quantizer import BIT_KEYS


def read_overrides(path: str | Path) -> dict[str, dict[str, Any]]:
    """A mapping from patterns to settings, in order. It may stand under the key `overrides`."""
    patterns = read_yaml(Path(path))
    if isinstance(patterns, dict) and [key.lower() for key in patterns] == ["overrides"]:
        [patterns] = patterns.values()
    if not isinstance(patterns, dict):
        raise InputError(f"{path} must map patterns to settings.")
    if wrong := [pattern for pattern, own in patterns.items() if not isinstance(own, dict)]:
        raise InputError(f"{path} must map '{wrong[0]}' to keys such as bits_weights.")
    return {
        pattern: dict(_setting(key, x, f"{path}, '{pattern}'") for key, x in settings.items())
        for pattern, settings in patterns.items()
    }


def _setting(key: str, value: Any, where: str) -> tuple[str, Any]:
    if (name := key.strip().lower().replace("-", "_")) not in BIT_KEYS:
        return key, value
    text = "a collection" if isinstance(value, list | dict) else str(value).strip().lower()
    if text not in ("", "~", "null", "none") and not text.isdecimal():
        raise InputError(f"{where}: {name} is a whole number or none, not {text}.")
    return name, int(text) if text.isdecimal() else None
