"""What `evaluate.py` takes over from a run of `train.py`."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from gnnprune.runs.folders import ORIGINAL_FILE, Run, runs_of
from gnnprune.settings.common import DEFAULT_SOURCE, Source, names_code
from gnnprune.settings.training import PER_NETWORK
from mlbase.errors import InputError


def with_training_run(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options, completed from `--run` or from the newest finished run that fits them."""
    if "run" in given:
        run = _named_run(given) if given["run"] else None
    else:
        run = _newest_fitting(given)
    if run is None:
        return {**DEFAULT_SOURCE, **given}
    if missing := names_code({"net": run.settings["net"]}, given):
        raise InputError(f"{run.folder} used your own code. Add {missing}")
    return {**_supplied_by(run), "run": str(run.folder.resolve()), **given}


def _supplied_by(run: Run) -> dict[str, Any]:
    supplied = {item.name: run.settings.get(item.name, item.default) for item in fields(Source)}
    if (run.folder / ORIGINAL_FILE).exists():
        supplied["weights"] = str((run.folder / ORIGINAL_FILE).resolve())
    return {**supplied, "keep": run.settings["keep"]}


def _named_run(given: Mapping[str, Any]) -> Run:
    run = Run.read(Path(given["run"]))
    if run.command != "train":
        raise InputError(f"--run {run.folder} was written by {run.command}, and not by train.")
    if not run.finished:
        raise InputError(
            f"--run {run.folder} has not finished. Continue it with train.py --resume."
        )
    if given.get("net", run.settings["net"]) != run.settings["net"]:
        raise InputError(
            f"--run {run.folder} is for {run.settings['net']}, not {given['net']}. To use only its "
            "scorer, give the file as --scorer."
        )
    return run


def _newest_fitting(given: Mapping[str, Any]) -> Run | None:
    stated = {name: given[name] for name in PER_NETWORK if name in given}
    finished = (run for run in runs_of("train") if run.finished)
    return next((run for run in finished if stated.items() <= _supplied_by(run).items()), None)
