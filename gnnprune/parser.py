"""The argument parser, which follows from the settings. It imports no torch."""

import argparse
from collections.abc import Sequence
from dataclasses import Field, dataclass, fields
from typing import Any, NoReturn

from gnnprune.settings.common import InspectSettings
from gnnprune.settings.costs import KitSettings, ProfileSettings
from gnnprune.settings.evaluation import EvaluateSettings
from gnnprune.settings.options import SettingsError, did_you_mean, flag
from gnnprune.settings.quantization import AllocateSettings, QuantizeSettings
from gnnprune.settings.training import PER_NETWORK, TrainSettings, split_networks


@dataclass(frozen=True)
class Command:
    """A command that `keeps_a_run` can resume it, and replay it."""

    settings: type
    summary: str
    keeps_a_run: bool = True


COMMANDS = {
    "train": Command(TrainSettings, "Train the GNN that scores a network's channels."),
    "evaluate": Command(EvaluateSettings, "Prune, retrain, quantize, profile and report."),
    "quantize": Command(QuantizeSettings, "Quantize a network, at one compression or a sweep."),
    "allocate": Command(AllocateSettings, "Give each layer its bits, from CSV files.", False),
    "inspect": Command(InspectSettings, "Show what can be pruned, and draw the graph.", False),
    "profile": Command(ProfileSettings, "Count, estimate and time any network or result.", False),
    "kit": Command(KitSettings, "Make a folder that measures time on another machine.", False),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SettingsError(message)


def parse(arguments: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The command, and only the options that were given, so that a run can supply the others."""
    if arguments and not arguments[0].startswith("-") and arguments[0] not in COMMANDS:
        hint = did_you_mean(arguments[0], COMMANDS) or f" The commands are {', '.join(COMMANDS)}."
        raise SettingsError(f"There is no command '{arguments[0]}'.{hint}")
    known, unknown = _build_parser().parse_known_args(arguments)
    given = vars(known)
    command = given.pop("command")
    if unknown:
        names = [item.name for item in fields(COMMANDS[command].settings)]
        word = unknown[0].partition("=")[0]
        hint = did_you_mean(word, map(flag, [*names, "out", "resume", "config"]))
        raise SettingsError(f"{command} does not take '{word}'.{hint}")
    return command, split_networks(given) if command == "train" else given


def switches_of(command: str) -> set[str]:
    return {item.name for item in fields(COMMANDS[command].settings) if item.default is False}


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="gnnprune", description="Make a trained network smaller and faster.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        own = commands.add_parser(
            name,
            help=command.summary,
            description=command.summary,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        for item in fields(command.settings):
            if "help" in item.metadata:
                _add_option(own, item, several=name == "train" and item.name in PER_NETWORK)
        own.add_argument("--out", metavar="DIR", help="default: a new folder under ./runs")
        if command.keeps_a_run:
            own.add_argument(
                "--config", metavar="FILE", help="options in YAML, such as a run's settings.yaml"
            )
            own.add_argument(
                "--resume",
                nargs="?",
                const=True,
                metavar="DIR",
                help="continue the run in DIR or --out, or else the newest unfinished one",
            )
    return parser


def _add_option(command: argparse.ArgumentParser, item: Field[Any], *, several: bool) -> None:
    options: dict[str, Any] = {
        k: v for k, v in item.metadata.items() if k not in ("valid", "budget")
    }
    if item.default is False:
        options["action"] = "store_true"
    elif item.default not in (None, ()):
        options.setdefault("type", type(item.default))
        parts = item.default if isinstance(item.default, tuple) else [item.default]
        options["help"] += f" (default: {','.join(map(str, parts))})"
    if several:
        options["nargs"] = "+"
    name = item.name if options.pop("positional", False) else flag(item.name)
    command.add_argument(name, *options.pop("aliases", ()), **options)
