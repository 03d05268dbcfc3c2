"""YAML as nodes, so that a name such as 0.10 or `on` stays the text that was written."""

from pathlib import Path
from typing import Any

import yaml

from mlbase.errors import InputError
from mlbase.io.text import read_text

YAML_NULLS = ("", "~", "null")
YAML_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_LARGEST_BYTES = 2**20
_MERGE = "tag:yaml.org,2002:merge"


class _Loader(yaml.SafeLoader):
    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        """JSON writes a character such as an emoji as two escapes, which PyYAML leaves apart."""
        node = super().compose_scalar_node(anchor)
        node.value = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
        return node


def read_yaml(path: Path) -> Any:
    # Text that is pasted from a web page has no-break spaces.
    text = read_text(path, _LARGEST_BYTES).replace("\u00a0", " ")
    try:
        return yaml.compose(text, _Loader)
    except (yaml.YAMLError, RecursionError, UnicodeError) as error:
        problem = " ".join(str(error).replace('"<unicode string>"', "the file").split())
        raise InputError(f"{path} is not valid YAML: {problem}") from error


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
