"""`settings.yaml`: a run's settings as a file that people read, edit and replay with `--config`."""

import platform
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import fields
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import yaml

from gnnprune.settings.common import RUN_OPTIONS, Common, hub_id, names_code
from gnnprune.settings.evaluation import BUDGETS, SGD_SETTINGS
from gnnprune.settings.options import Setting, SettingsError, did_you_mean, flag
from gnnprune.settings.training import PER_NETWORK, split_networks
from mlbase.errors import InputError
from mlbase.io.files import FORMAT, check_format
from mlbase.io.writing import write_text
from mlbase.io.yaml_files import YAML_SWITCHES, read_options

CONFIG_FILE = "settings.yaml"
_LIBRARIES = ("gnnprune", "torch", "torchvision", "torch_geometric", "numpy", "onnxruntime", "pulp")
_HUB_LIBRARIES = ("transformers", "tokenizers", "datasets")


def write_config(folder: Path, command: str, settings: Mapping[str, Any]) -> None:
    options = {k: list(v) if isinstance(v, tuple) else v for k, v in settings.items()}
    if options.get("retrain_opt") == "auto":
        # Stated, these would stand against a rate that is given beside `--config`.
        options = {k: v for k, v in options.items() if k not in ("retrain_opt", *SGD_SETTINGS)}
    if others := options.pop("others", None):
        for name in filter(options.get, PER_NETWORK):
            options[name] = [network.get(name, options[name]) for network in (options, *others)]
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


def with_config(
    path: Path, command: str, options: Mapping[str, Setting], given: Mapping[str, Any]
) -> dict[str, Any]:
    """The file's options, under those that are `given` on the command line."""
    path = path / CONFIG_FILE if path.is_dir() else path
    entries = read_options(path)
    if "format" in entries:
        stated = str(entries.pop("format"))
        check_format(int(stated) if stated.isdecimal() else None, path)
    if (made_by := entries.pop("command", command)) != command:
        raise InputError(f"{path} is for the command {made_by}, and not for {command}.")
    entries.pop("versions", None)
    try:
        stored = dict(_settings(entries, command, options))
        stored = split_networks(stored) if command == "train" else stored
    except SettingsError as error:
        raise InputError(f"{path}: {error}") from None
    if "net" in given:
        stored.pop("others", None)
    if missing := names_code(stored, given):
        raise InputError(f"{path} would run code, so the command line must say so. Add {missing}")
    overridden = BUDGETS if given.keys() & BUDGETS else ()
    return {**{name: value for name, value in stored.items() if name not in overridden}, **given}


def _settings(
    entries: Mapping[str, Any], command: str, options: Mapping[str, Setting]
) -> Iterator[tuple[str, Any]]:
    flags = {x: own for own in options.values() for x in (flag(own.name), *own.aliases)}
    for key, value in entries.items():
        name, items = flag(key), value if isinstance(value, list) else [value]
        if not all(isinstance(item, str | None) for item in items):
            raise SettingsError(f"{key} takes a value, or a list of values.")
        words = ["none"] if (key, value) == ("precisions", []) else [x.strip() for x in items if x]
        if words and None in items:
            raise SettingsError(f"{key}: YAML reads null in a list as no value. Put it in quotes.")
        if words and key in RUN_OPTIONS:
            raise SettingsError(f"{name} belongs on the command line.")
        if words and name not in flags:
            raise SettingsError(f"{command} does not take '{name}'.{did_you_mean(name, flags)}")
        if words:
            switches = YAML_SWITCHES if (option := flags[name]).kind is bool else {}
            yield option.name, option.parse([switches.get(x.lower(), x) for x in words])
        elif key == "run" and key in options:
            # A replay uses the training run that the file names, or none, and never the newest.
            yield key, None
