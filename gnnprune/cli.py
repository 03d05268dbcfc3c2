"""The command line. Nothing heavy is imported until the options are known to be sound."""

import errno
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gnnprune.parser import COMMANDS, parse, switches_of
from gnnprune.settings.common import names_code
from gnnprune.settings.evaluation import BUDGETS
from gnnprune.settings.options import SettingsError
from gnnprune.shadowing import check_not_shadowed


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 2 for a mistake in the input, 130 after Ctrl-C."""
    try:
        command, given = parse(sys.argv[1:] if arguments is None else arguments)
        out, resume, config = (given.pop(name, None) for name in ("out", "resume", "config"))
        if isinstance(resume, str) and out not in (None, resume):
            raise SettingsError("--resume and --out name different folders.")
        if not resume and not config:
            COMMANDS[command].settings(**given)
        check_not_shadowed()
    except (SettingsError, ImportError) as error:
        return _refuse(error)
    try:
        return _run(
            command, given, config, resume if isinstance(resume, str) else out, bool(resume)
        )
    except KeyboardInterrupt:
        print("\nInterrupted. Add --resume to continue.", file=sys.stderr)
        return 130


def _run(
    command: str, given: dict[str, Any], config: str | None, out: str | None, resume: bool
) -> int:
    from gnnprune.commands.terminal import warn
    from mlbase.errors import InputError
    from mlbase.progress import show_progress
    from mlbase.ranks import joined, launched_ranks

    try:
        if launched_ranks() > 1 and command not in ("train", "evaluate"):
            raise InputError(f"{command} runs in one process, and not under torchrun.")
        if config:
            given = _with_config(command, given, Path(config))
        with joined(), show_progress(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: warn(message)
            importlib.import_module(f"gnnprune.commands.{command}").run(given, out, resume)
    except (InputError, SettingsError) as error:
        return _refuse(error)
    except OSError as error:
        advice = " Free some space, and add --resume." if error.errno == errno.ENOSPC else ""
        return _refuse(f"{error}.{advice}")
    return 0


def _with_config(command: str, given: dict[str, Any], path: Path) -> dict[str, Any]:
    """The file's options, under those of the command line."""
    from gnnprune.runs.config import read_config

    arguments, keys = read_config(path, command, switches_of(command))
    try:
        _, stored = parse([command, *arguments])
    except SettingsError as error:
        raise SettingsError(f"{path}: {error}") from None
    if misplaced := stored.keys() & {"out", "resume", "config"}:
        raise SettingsError(f"{path}: --{min(misplaced)} belongs on the command line.")
    if "net" in given:
        stored.pop("others", None)
    if missing := names_code(stored, given):
        raise SettingsError(
            f"{path} would run code, so the command line must say so. Add {missing}"
        )
    if given.keys() & BUDGETS:
        stored = {name: value for name, value in stored.items() if name not in BUDGETS}
    # A replay uses the training run that the file names, or none, and never the newest one.
    return {**({"run": None} if "run" in keys else {}), **stored, **given}


def _refuse(error: object) -> int:
    rank = os.environ.get("RANK", "0")
    print(f"error{f' on rank {rank}' if rank != '0' else ''}: {error}", file=sys.stderr)
    return 2
