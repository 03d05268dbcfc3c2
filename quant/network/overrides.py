"""A `Quantizer`'s overrides from a YAML file."""

from functools import partial
from pathlib import Path
from typing import Any

import yaml

from mlbase.errors import InputError
from mlbase.io.yaml_files import YAML_NULLS, read_yaml, yaml_entries
from quant.network.quantizer import BIT_KEYS

_NONE = (*YAML_NULLS, "none")


def read_overrides(path: str | Path) -> dict[str, dict[str, Any]]:
    """A mapping from patterns to settings, in order. It may stand under the key `overrides`."""
    path = Path(path)
    in_order = partial(yaml_entries, path=path, expected="patterns to settings", ordered=True)
    patterns = in_order(read_yaml(path))
    if [key.lower() for key in patterns] == ["overrides"]:
        patterns = in_order(next(iter(patterns.values())))
    overrides = {}
    for pattern, node in patterns.items():
        settings = yaml_entries(node, path, f"'{pattern}' to keys such as bits_weights")
        overrides[pattern] = dict(_setting(key, value, path) for key, value in settings.items())
    return overrides


def _setting(key: str, node: Any, path: str | Path) -> tuple[str, Any]:
    where = f"{path}, line {node.start_mark.line + 1}"
    if (name := key.strip().lower().replace("-", "_")) not in BIT_KEYS:
        try:
            return key, yaml.SafeLoader("").construct_document(node)
        except yaml.YAMLError as error:
            raise InputError(f"{where}: the value of {key} is not plain YAML.") from error
    text = node.value.strip().lower() if isinstance(node, yaml.ScalarNode) else "a collection"
    if text not in _NONE and not text.isdecimal():
        raise InputError(f"{where}: {name} is a whole number or none, not {text}.")
    return name, None if text in _NONE else int(text)
