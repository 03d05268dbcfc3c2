"""YAML as people write it. A name such as 0.10 or `on` stays the text that was written."""

import re
from pathlib import Path
from typing import Any

import yaml

from mlbase.errors import InputError
from mlbase.io.text import read_text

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
        """Keys are text. PyYAML would let the last of two win, and put merged ones first."""
        node, seen = super().compose_mapping_node(anchor), set[str]()
        for key, value in node.value:
            line = f"line {key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                raise yaml.YAMLError(f"{line}: the key is repeated, or needs quotes.")
            sources = value.value if isinstance(value, yaml.SequenceNode) else [value]
            if key.tag != _MERGE:
                key.tag = f"{_TAG}str"
            elif (seen or sources[1:]) and any(map(_holds_patterns, sources)):
                raise yaml.YAMLError(f"{line}: write these out, since << leaves their order open.")
            seen.add(key.value)
        return node


def _holds_patterns(node: yaml.Node) -> bool:
    entries = node.value if isinstance(node, yaml.MappingNode) else ()
    return any(key.tag != _MERGE and isinstance(x, yaml.MappingNode) for key, x in entries)


class _TextLoader(_Loader):
    """Every value is text, but for `null` and `~` without quotes."""

    yaml_constructors = {f"{_TAG}null": lambda _, node: None if node.value else ""}  # noqa: RUF012


def read_yaml(path: Path, loader: type[_Loader] = _Loader) -> Any:
    """Plain data, with every key as text."""
    # Text that is pasted from a web page has no-break spaces.
    text = read_text(path, _LARGEST_BYTES).replace("\u00a0", " ")
    try:
        return yaml.load(text, loader)
    except (yaml.YAMLError, RecursionError, UnicodeError) as error:
        problem = " ".join(str(error).replace('"<unicode string>"', "the file").split())
        raise InputError(f"{path} is not valid YAML: {problem}") from error


def read_options(path: Path) -> dict[str, Any]:
    """Texts by key. `Max MACs`, `--max-macs` and `max_macs` are all the key `max_macs`."""
    if not isinstance(entries := read_yaml(path, _TextLoader), dict):
        raise InputError(f"{path} must map options to their values.")
    options = {"_".join(re.findall(r"[^\s-]+", key.lower())): x for key, x in entries.items()}
    if len(options) < len(entries):
        raise InputError(f"{path} gives an option twice, in two spellings.")
    return options
