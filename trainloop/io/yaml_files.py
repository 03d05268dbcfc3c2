"""YAML as nodes, so that a name such as 0.10 or `on` stays the text that was written."""

from pathlib import Path
from typing import Any

import yaml

from trainloop.errors import InputError
from trainloop.io.text import read_text

YAML_NULLS = ("", "~", "null")
YAML_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_LARGEST_BYTES = 2**20


def read_yaml(path: Path) -> Any:
    # Text that is pasted from a web page has no-break spaces.
    text = read_text(path, _LARGEST_BYTES).replace("\u00a0", " ")
    try:
        return yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        problem = " ".join(str(error).replace('"<unicode string>"', "the file").split())
        raise InputError(f"{path} is not valid YAML: {problem}") from error


def yaml_entries(node: Any, path: Path, expected: str, depth: int = 0) -> dict[str, Any]:
    """A mapping's nodes by key, in order. `expected` says what it should map, for the message."""
    if not isinstance(node, yaml.MappingNode) or depth > 8:
        line = f", line {node.start_mark.line + 1}," if node else ""
        raise InputError(f"{path}{line} must map {expected}.")
    merged: dict[str, Any] = {}
    entries: dict[str, Any] = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode) or key.value in entries:
            line = key.start_mark.line + 1
            raise InputError(f"{path}, line {line}: the key is repeated, or needs quotes.")
        entries[key.value] = value
    if "<<" in entries:
        merged = yaml_entries(entries.pop("<<"), path, expected, depth + 1)
    return merged | entries
