"""A `Quantizer`'s overrides from a YAML file."""

from pathlib import Path
from typing import Any

import yaml

from quant.quantizer import BIT_KEYS
from trainloop import InputError, read_text

_NONE = ("", "~", "null", "none")


def read_overrides(path: str | Path) -> dict[str, dict[str, Any]]:
    """A mapping from patterns to settings, in order. It may stand under the key `overrides`."""
    try:
        # Nodes, because a layer called 0.10 or on is no number and no boolean.
        root = yaml.compose(read_text(Path(path)), yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        problem = " ".join(str(error).replace('"<unicode string>"', "the file").split())
        raise InputError(f"{path} is not valid YAML: {problem}") from error
    patterns = _entries(root, path, "patterns to settings")
    if [key.lower() for key in patterns] == ["overrides"]:
        patterns = _entries(*patterns.values(), path=path, expected="patterns to settings")
    overrides = {}
    for pattern, node in patterns.items():
        settings = _entries(node, path, f"'{pattern}' to keys such as bits_weights")
        overrides[pattern] = dict(_setting(*setting, path=path) for setting in settings.items())
    return overrides


def _entries(node: Any, path: str | Path, expected: str) -> dict[str, Any]:
    if not isinstance(node, yaml.MappingNode):
        line = f", line {node.start_mark.line + 1}," if node else ""
        raise InputError(f"{path}{line} must map {expected}.")
    merged, entries = {}, {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode) or key.value in entries:
            line = key.start_mark.line + 1
            raise InputError(f"{path}, line {line}: the key is repeated, or needs quotes.")
        if key.value == "<<":
            merged |= _entries(value, path, expected)
        else:
            entries[key.value] = value
    return merged | entries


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
