"""The command line. Nothing heavy is imported until the options are known to be sound."""

import argparse
import importlib
import sys
import warnings
from collections.abc import Sequence
from dataclasses import Field, fields
from typing import Any, NoReturn

from gnnprune.settings import (
    PER_NETWORK,
    AllocateSettings,
    EvaluateSettings,
    InspectSettings,
    QuantizeSettings,
    SettingsError,
    TrainSettings,
    flag,
    split_networks,
)
from gnnprune.shadowing import check_not_shadowed

_COMMANDS = {
    "train": (TrainSettings, "Train the GNN that scores a network's channels."),
    "evaluate": (EvaluateSettings, "Prune, retrain, quantize, profile and report."),
    "quantize": (QuantizeSettings, "Quantize a network, at one compression or a sweep of them."),
    "allocate": (AllocateSettings, "Give each layer its bits, from files of sensitivities."),
    "inspect": (
        InspectSettings,
        "Show what can be pruned, what cannot and why, and draw the graph.",
    ),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SettingsError(message)


def build_parser() -> argparse.ArgumentParser:
    """Options that are not given are left out of the result, so a resumed run can supply them."""
    parser = _Parser(prog="gnnprune", description="Make a trained network smaller and faster.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (settings, summary) in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        for item in fields(settings):
            if "help" in item.metadata:
                _add_option(command, item, several=name == "train" and item.name in PER_NETWORK)
        command.add_argument("--out", metavar="DIR", help="default: a new folder under ./runs")
        if name not in ("inspect", "allocate"):
            command.add_argument(
                "--resume",
                nargs="?",
                const=True,
                metavar="DIR",
                help="continue the run in DIR or --out, or else the newest unfinished one",
            )
    return parser


def _add_option(command: argparse.ArgumentParser, item: Field[Any], *, several: bool) -> None:
    options: dict[str, Any] = {k: v for k, v in item.metadata.items() if k != "valid"}
    if item.default is False:
        options["action"] = "store_true"
    elif item.default not in (None, ()):
        options.setdefault("type", type(item.default))
        parts = item.default if isinstance(item.default, tuple) else [item.default]
        options["help"] += f" (default: {','.join(map(str, parts))})"
    if several:
        options["nargs"] = "+"
    command.add_argument(
        item.name if options.pop("positional", False) else flag(item.name), **options
    )


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 2 for a mistake in the input, 130 after Ctrl-C."""
    try:
        given = vars(build_parser().parse_args(arguments))
        command, out, resume = (
            given.pop("command"),
            given.pop("out", None),
            given.pop("resume", None),
        )
        if isinstance(resume, str) and out not in (None, resume):
            raise SettingsError("--resume and --out name different folders.")
        if command == "train":
            given = split_networks(given)
        if not resume:
            _COMMANDS[command][0](**given)
        check_not_shadowed()
    except (SettingsError, ImportError) as error:
        return _refuse(error)
    try:
        return _run(command, given, resume if isinstance(resume, str) else out, bool(resume))
    except KeyboardInterrupt:
        print("\nInterrupted. Add --resume to continue.", file=sys.stderr)
        return 130


def _run(command: str, given: dict[str, Any], out: str | None, resume: bool) -> int:
    from trainloop import InputError, show_progress

    try:
        with show_progress(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
            importlib.import_module(f"gnnprune.commands.{command}").run(given, out, resume)
    except (InputError, SettingsError, OSError) as error:
        return _refuse(error)
    return 0


def _refuse(error: Exception) -> int:
    print(f"error: {error}", file=sys.stderr)
    return 2
