"""YAML as people write it. A name such as 0.10 or `on` stays the text that was written."""

import re
from pathlib import Path
from typing import Any

import yaml

from mlbase.errors import InputError
from mlbase.io.text import read_text

YAML_NULLS = ("", "~", "null")
YAML_SWITCHES = yaml.SafeLoader.bool_values
_LARGEST_BYTES = 2**20
_TAG = "tag:yaml.org,2002:"
_MERGE = f"{_TAG}merge"


class _Loader(yaml.SafeLoader):
    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        """JSON writes a character such as an emoji as two escapes, which PyYAML leaves apart."""
        node = super().compose_scalar_node(anchor)
        node.value = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Keys are text. PyYAML would let the last of two win."""
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                line = key.start_mark.line + 1
                raise yaml.YAMLError(f"line {line}: the key is repeated, or needs quotes.")
            seen.add(key.value)
            key.tag = key.tag if key.tag == _MERGE else f"{_TAG}str"
        return node


class _TextLoader(_Loader):
    """Every value is text, but for `null` and `~` without quotes."""

    yaml_constructors = {f"{_TAG}null": lambda _, node: None if node.value else ""}  # noqa: RUF012


def read_yaml(path: Path, load: Any = yaml.compose, loader: type = _Loader) -> Any:
    # Text that is pasted from a web page has no-break spaces.
    text = read_text(path, _LARGEST_BYTES).replace("\u00a0", " ")
    try:
        return load(text, loader)
    except (yaml.YAMLError, RecursionError, UnicodeError) as error:
        problem = " ".join(str(error).replace('"<unicode string>"', "the file").split())
        raise InputError(f"{path} is not valid YAML: {problem}") from error


def read_options(path: Path) -> dict[str, Any]:
    """Texts by key. `Max MACs`, `--max-macs` and `max_macs` are all the key `max_macs`."""
    if not isinstance(entries := read_yaml(path, yaml.load, _TextLoader), dict):
        raise InputError(f"{path} must map options to their values.")
    options = {"_".join(re.findall(r"[^\s-]+", key.lower())): x for key, x in entries.items()}
    if len(options) < len(entries):
        raise InputError(f"{path} gives an option twice, in two spellings.")
    return options


def yaml_entries(
    node: Any, path: Path, expected: str, depth: int = 0, *, ordered: bool = False
) -> dict[str, Any]:
    """A mapping's nodes by key, in order. `expected` says what it should map, for the message.

    YAML does not say where merged keys stand. If the entries are `ordered`, they must stand first,
    where both the file and PyYAML put them.
    """
    if not isinstance(node, yaml.MappingNode) or depth > 8:
        line = f", line {node.start_mark.line + 1}," if node else ""
        raise InputError(f"{path}{line} must map {expected}.")
    merged: dict[str, Any] = {}
    entries: dict[str, Any] = {}
    for key, value in node.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode) or key.value in entries:
            raise InputError(f"{where}: the key is repeated, or needs quotes.")
        if key.tag != _MERGE:
            entries[key.value] = value
            continue
        sources = value.value if isinstance(value, yaml.SequenceNode) else [value]
        if ordered and (entries or len(sources) > 1):
            raise InputError(
                f"{where}: the first entry that matches applies, and << leaves their order open. "
                "Write the entries out."
            )
        for source in sources:
            found = yaml_entries(source, path, expected, depth + 1, ordered=ordered)
            merged |= {name: item for name, item in found.items() if name not in merged}
    return merged | entries
