"""The command line. Nothing heavy is imported until the options are known to be sound."""

import errno
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gnnprune.parser import COMMANDS, parse
from gnnprune.settings.common import RUN_OPTIONS
from gnnprune.settings.options import SettingsError
from gnnprune.shadowing import check_not_shadowed


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 2 for a mistake in the input, 130 after Ctrl-C."""
    try:
        command, given = parse(sys.argv[1:] if arguments is None else arguments)
        out, resume, config = (given.pop(name, None) for name in RUN_OPTIONS)
        if isinstance(resume, str) and out not in (None, resume):
            raise SettingsError("--resume and --out name different folders.")
        if not resume and not config:
            COMMANDS[command].settings(**given)
        check_not_shadowed()
    except (SettingsError, ImportError) as error:
        return _refuse(error)
    out = resume if isinstance(resume, str) else out
    try:
        return _run(command, given, config, out, bool(resume))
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
            from gnnprune.runs.config import with_config

            given = with_config(Path(config), command, COMMANDS[command].options, given)
        with joined(), show_progress(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: warn(message)
            importlib.import_module(f"gnnprune.commands.{command}").run(given, out, resume)
    except (InputError, SettingsError) as error:
        return _refuse(error)
    except OSError as error:
        advice = " Free some space, and add --resume." if error.errno == errno.ENOSPC else ""
        return _refuse(f"{error}.{advice}")
    return 0


def _refuse(error: object) -> int:
    rank = os.environ.get("RANK", "0")
    print(f"error{f' on rank {rank}' if rank != '0' else ''}: {error}", file=sys.stderr)
    return 2
