"""The argument parser, which follows from the settings. It imports no torch."""

import argparse
import ast
import inspect
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from itertools import pairwise
from typing import Any, NoReturn, cast

from gnnprune.settings.common import RUN_OPTIONS, InspectSettings
from gnnprune.settings.compression import CompressSettings
from gnnprune.settings.costs import KitSettings, ProfileSettings
from gnnprune.settings.evaluation import EvaluateSettings
from gnnprune.settings.options import Setting, SettingsError, did_you_mean, flag
from gnnprune.settings.quantization import AllocateSettings, QuantizeSettings
from gnnprune.settings.training import PER_NETWORK, TrainSettings, split_networks


@dataclass(frozen=True)
class Command:
    """A command that `keeps_a_run` can resume it, and replay it."""

    settings: type
    summary: str
    keeps_a_run: bool = True

    @property
    def options(self) -> dict[str, Setting]:
        found = {item.name: Setting.of(item) for item in fields(self.settings)}
        if found.pop("others", None):
            found |= {name: replace(found[name], nargs="+") for name in PER_NETWORK}
        return found


COMMANDS = {
    "compress": Command(
        CompressSettings, "Write a faster model, as a folder for its usual loader."
    ),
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
        hint = did_you_mean(arguments[0], COMMANDS, f"The commands are {', '.join(COMMANDS)}.")
        raise SettingsError(f"There is no command '{arguments[0]}'.{hint}")
    known, unknown = _build_parser().parse_known_args(arguments)
    given = vars(known)
    options = COMMANDS[command := given.pop("command")].options
    if unknown:
        word = unknown[0].partition("=")[0]
        hint = did_you_mean(word, map(flag, [*options, *RUN_OPTIONS]))
        raise SettingsError(f"{command} does not take '{word}'.{hint}")
    if command == "compress" and "model" in given:
        if "net" in given:
            raise SettingsError("Give the model or --net, and not both.")
        given["net"] = given.pop("model")
    for name in filter(options.get, given):
        given[name] = options[name].parse(given[name] if options[name].nargs else [given[name]])
    return command, split_networks(given) if command == "train" else given


@cache
def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="gnnprune", description="Make a trained network smaller and faster.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        own = commands.add_parser(name, help=command.summary, description=command.summary)
        own.argument_default, own.allow_abbrev = argparse.SUPPRESS, False
        helps = ChainMap(*map(_docstrings, command.settings.__mro__[:-1]))
        if name == "compress":
            own.add_argument("model", nargs="?", help="a hub id, a folder, or as for --net")
        for option in command.options.values():
            _add_option(own, option, helps[option.name])
        own.add_argument("--out", metavar="DIR", help="default: a new folder under ./runs")
        if command.keeps_a_run:
            config = "options in YAML, such as a run's settings.yaml"
            resume = "continue the run in DIR or --out, or else the newest unfinished one"
            own.add_argument("--config", metavar="FILE", help=config)
            own.add_argument("--resume", nargs="?", const=True, metavar="DIR", help=resume)
    return parser


def _add_option(parser: argparse.ArgumentParser, option: Setting, help: str) -> None:
    metavar = option.metavar or (option.valid and option.valid.metavar)
    form: dict[str, Any] = {"nargs": option.nargs, "metavar": metavar}
    if option.kind is bool:
        form = {"action": "store_true"}
    elif option.default not in (None, ()):
        parts = option.default if isinstance(option.default, tuple) else [option.default]
        help += f" (default: {','.join(map(str, parts))})"
    name = option.name if option.name == "files" else flag(option.name)
    parser.add_argument(name, *option.aliases, help=help, **form)


@cache
def _docstrings(settings: type) -> dict[str, str]:
    """Of a class's own fields. Braces in them name constants of its module."""
    [definition] = cast(Any, ast.parse(inspect.getsource(settings))).body
    constants = vars(inspect.getmodule(settings))
    return {
        ast.unparse(field.target): ast.literal_eval(below.value).format_map(constants)
        for field, below in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }
