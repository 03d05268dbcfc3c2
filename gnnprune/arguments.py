"""Checks and defaults for the Python API's arguments, and the state that each call runs in."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from inspect import signature
from typing import Any

from gnnprune.results.networks import Opened, Pruned, is_settled
from gnnprune.settings.evaluation import AIM_NAMES, ENERGY_PRECISIONS
from gnnprune.settings.options import SettingsError, did_you_mean
from gnnprune.settings.quantization import QuantizationSettings
from mlbase.devices import plain_torch
from mlbase.errors import InputError
from mlbase.progress import progress_if
from mlbase.tasks.task import Task
from pruning.core.budget import KINDS, Budget
from quant.bits.energy_limit import EnergyLimit
from quant.network.quantizer import Quantizer

_FLAG = re.compile(r"--([a-z][a-z-]*)(?: (\d[\d.,]*\d|\d))?")


def kind_of_budget(fractions: Mapping[str, Any], **options: Any) -> tuple[str, Any]:
    """The one kind that was given, and its value. `options` are the kinds' `own_keywords`."""
    kinds = {kind.keyword: name for name, kind in KINDS.items()}
    given = [(kinds[keyword], value) for keyword, value in fractions.items() if value is not None]
    if len(given) != 1 or (isinstance(given[0][1], list | tuple) and not given[0][1]):
        listed = ", ".join(f"{keyword}=" for keyword in fractions)
        raise InputError(f"Give exactly one of {listed}.")
    for keyword, kind in kinds.items():
        for option in KINDS[kind].own_keywords:
            if options.get(option) and kind != given[0][0]:
                raise InputError(f"{option}= goes with {keyword}=.")
    return given[0]


def check_search(
    max_drop: Any,
    minimize: Any,
    time_limit: Any,
    hardware: Any,
    latency_table: Any,
    *,
    portable: bool,
) -> None:
    Budget("drop", max_drop)
    if minimize not in AIM_NAMES:
        hint = did_you_mean(str(minimize), AIM_NAMES)
        raise InputError(f"minimize= is {', '.join(AIM_NAMES)}, and not {minimize!r}.{hint}")
    if not (isinstance(time_limit, int | float) and 0 < time_limit < math.inf):
        raise InputError(f"time_limit= is a number of seconds above 0, not {time_limit!r}.")
    if hardware and minimize != "energy":
        raise InputError('hardware= has a use only with minimize="energy".')
    if latency_table and minimize != "latency":
        raise InputError('latency_table= has a use only with minimize="latency".')
    if latency_table and portable:
        raise InputError("A portable cut is chosen by its MACs, and not by a latency_table=.")


def bits_asked(
    pruned: Pruned | None,
    precisions: Sequence[int] | None,
    compression: float | None,
    max_energy: float | None,
    hardware: Any,
    quantizer: Quantizer | None,
) -> tuple[tuple[int, ...], float | None, EnergyLimit | None]:
    """`quantize`'s precisions and compression, and the limit of energy that `pruned` passes on."""
    if max_energy is not None and compression is not None:
        raise InputError("Give max_energy= or compression=, and not both.")
    if hardware and max_energy is None:
        raise InputError("hardware= has a use only with max_energy=.")
    if precisions is None and not quantizer and compression is None:
        inherited = pruned.precisions if pruned and (pruned.energy or not max_energy) else ()
        precisions = inherited or (ENERGY_PRECISIONS if max_energy else None)
    energy = pruned.energy if pruned and compression is None else None
    if energy or max_energy is not None:
        compression = 1.0
    if precisions is None:
        precisions = () if quantizer else QuantizationSettings.precisions
    elif isinstance(precisions, str) or not isinstance(precisions, Iterable):
        raise InputError(f"precisions= is a tuple such as (8,) or (8, 4), not {precisions!r}.")
    elif not precisions:
        raise InputError("precisions= needs at least one bit width.")
    return tuple(precisions), compression, energy


def task_of(source: object, stated: str | Task | None) -> str | Task | None:
    """A result passes its task on."""
    known = source.task if isinstance(source, Pruned) else None
    if stated is None and known and is_settled(known):
        return replace(known, unpack=None, padding=None)
    return source.task_name if stated is None and isinstance(source, Opened) else stated


class _UnknownKeyword(TypeError, InputError):
    pass


def check_keywords(
    function: Callable[..., Any], given: Iterable[str], extra: Iterable[str]
) -> None:
    known = [*signature(function).parameters, *extra]
    if unknown := next((keyword for keyword in given if keyword not in known), None):
        hint = did_you_mean(unknown, known)
        raise _UnknownKeyword(f"{function.__name__} does not take {unknown}=.{hint}")


def rereadable(data: Iterable[Any], epochs: int | None) -> Iterable[Any]:
    """`epochs` is None under a time limit."""
    if not isinstance(data, Iterator):
        return data
    if epochs is None or epochs > 1:
        need = f"{epochs} epochs need" if epochs else "A time limit needs"
        raise InputError(
            f"{need} data that can be read again, such as a DataLoader or a list. "
            "A generator can be read only once."
        )
    # The schedule needs the number of steps before the first one.
    return list(data)


@contextmanager
def entered(progress: bool | None = None) -> Iterator[None]:
    """Settings cannot import `InputError`, which comes with torch. Callers catch only that one."""
    try:
        with plain_torch(), progress_if(progress):
            yield
    except SettingsError as error:
        raise InputError(_FLAG.sub(_as_keyword, str(error))) from None


def _as_keyword(flag: re.Match[str]) -> str:
    return f"{flag[1].replace('-', '_')}={flag[2] or ''}"
