"""`settings.yaml`: a run's settings as a file that people read, edit and replay with `--config`."""

import platform
import shlex
from collections.abc import Mapping
from dataclasses import fields
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import yaml

from gnnprune.settings.common import Common, hub_id
from gnnprune.settings.evaluation import SGD_SETTINGS
from gnnprune.settings.options import flag
from gnnprune.settings.training import PER_NETWORK
from mlbase.errors import InputError
from mlbase.io.files import FORMAT, check_format
from mlbase.io.writing import write_text
from mlbase.io.yaml_files import YAML_NULLS, YAML_SWITCHES, read_yaml, yaml_entries

CONFIG_FILE = "settings.yaml"
_LIBRARIES = ("gnnprune", "torch", "torchvision", "torch_geometric", "numpy", "onnxruntime", "pulp")
_HUB_LIBRARIES = ("transformers", "tokenizers", "datasets")
_ABOUT_THE_FILE = ("format", "command", "versions")


def write_config(folder: Path, command: str, settings: Mapping[str, Any]) -> None:
    options = {k: list(v) if isinstance(v, tuple) else v for k, v in settings.items()}
    if options.get("retrain_opt") == "auto":
        # Stated, these would stand against a rate that is given beside `--config`.
        options = {k: v for k, v in options.items() if k not in ("retrain_opt", *SGD_SETTINGS)}
    if others := options.pop("others", None):
        for name in PER_NETWORK:
            if options[name]:
                options[name] = [
                    options[name],
                    *(other.get(name, options[name]) for other in others),
                ]
    used = _LIBRARIES + (_HUB_LIBRARIES if hub_id(settings["net"]) else ())
    versions = {"python": platform.python_version(), **{n: _version(n) for n in used}}
    content = {"format": FORMAT, "command": command, **options, "versions": versions}
    text = yaml.safe_dump(content, sort_keys=False, default_flow_style=None, allow_unicode=True)
    write_text(folder / CONFIG_FILE, text)


def command_line(command: str, settings: Common) -> str:
    """The command with each option that differs from its default."""
    words = ["gnnprune", command]
    for item in fields(settings):
        value = getattr(settings, item.name)
        if item.name == "precisions":
            words += [flag(item.name), ",".join(map(str, value)) or "none"]
        elif value != item.default:
            parts = value if isinstance(value, tuple) else () if value is True else (value,)
            words += [flag(item.name), *map(str, parts)]
    return shlex.join(words)


def local_paths(settings: Common) -> list[str]:
    """The options' absolute paths."""
    values = (*vars(settings).values(), *settings.classes)
    texts = (hub_id(value) or value for value in values if isinstance(value, str))
    return [text for text in texts if Path(text).is_absolute()]


def _version(library: str) -> str:
    try:
        return version(library)
    except PackageNotFoundError:
        return "not installed as a package"


def read_config(path: Path, command: str, switches: set[str]) -> tuple[list[str], set[str]]:
    """The file as command-line arguments, so that one parser checks both, and its keys.

    `switches` are the options that take no value.
    """
    path = path / CONFIG_FILE if path.is_dir() else path
    entries = yaml_entries(read_yaml(path), path, "options to their values")
    nodes = {key.strip().lower().lstrip("-").replace("-", "_"): n for key, n in entries.items()}
    if len(nodes) < len(entries):
        raise InputError(f"{path} gives an option twice, in two spellings.")
    if "format" in nodes:
        [stated] = _texts(nodes["format"], path) or [""]
        check_format(int(stated) if stated.isdecimal() else None, path)
    if "command" in nodes and (made_by := _texts(nodes["command"], path)) != [command]:
        raise InputError(f"{path} is for the command {' '.join(made_by)}, and not for {command}.")

    arguments = []
    for name, node in nodes.items():
        if name in _ABOUT_THE_FILE:
            continue
        values = _texts(node, path)
        if name in switches:
            answer = " ".join(values).lower() or "false"
            if answer not in YAML_SWITCHES:
                raise InputError(f"{path}: {name} is true or false, not '{answer}'.")
            arguments += [flag(name)] if YAML_SWITCHES[answer] else []
        elif name == "precisions" and (values or isinstance(node, yaml.SequenceNode)):
            arguments += [flag(name), ",".join(values) or "none"]
        elif len(values) == 1:
            arguments.append(f"{flag(name)}={values[0]}")
        elif values:
            arguments += [flag(name), *values]
    return arguments, set(nodes)


def _texts(node: Any, path: Path) -> list[str]:
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        line = node.start_mark.line + 1
        raise InputError(f"{path}, line {line}: an option takes a value, or a list of values.")
    stated = [x for x in items if x.style or x.value.lower() not in YAML_NULLS]
    if stated and (null := next((x for x in items if x.value and x not in stated), None)):
        raise InputError(
            f"{path}, line {null.start_mark.line + 1}: YAML reads {null.value} in a list as no "
            "value. Put it in quotes if it is a name, or leave it out."
        )
    return [x.value.strip() for x in stated]
