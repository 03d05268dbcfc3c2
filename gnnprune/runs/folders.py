"""Run folders: making one, finding an earlier one, and resuming it."""

import json
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, fields, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from gnnprune.data.sources import canonical_name
from gnnprune.runs.config import CONFIG_FILE, write_config
from gnnprune.runs.input_files import INPUTS_FILE, check_inputs
from gnnprune.settings.common import Common, names_code
from gnnprune.settings.options import flag
from gnnprune.zoo.catalog import canonical_network
from mlbase.errors import InputError
from mlbase.io.files import read_json, reading, write_json
from mlbase.io.ownership import check_writable
from mlbase.io.unstamped import RUN_FILE
from mlbase.io.writing import remove_leftovers, remove_tree
from mlbase.ranks import agreed

RUNS = Path("runs")
SCORER_FILE = "scorer.safetensors"
ORIGINAL_FILE = "original.safetensors"
_LOCK_FILE = ".lock"
# A run takes these up as its own when it finds them, so a new one must find none.
_OWN_ENTRIES = (
    *(RUN_FILE, CONFIG_FILE, SCORER_FILE, ORIGINAL_FILE, INPUTS_FILE, "tensorboard", "checkpoints"),
    *("results.json", "results.tsv", "report.html", "sensitivity-*bit.csv"),
)
_PATHS = ("weights", "data_dir", "run", "overrides", "model", "latency_table")
_NAMES_OR_PATHS = ("scorer", "init", "hardware")


@dataclass(frozen=True)
class Run:
    """A folder, and what its run file says. `finished` is a time, or None."""

    folder: Path
    command: str
    settings: dict[str, Any]
    started: float
    finished: float | None = None

    @classmethod
    def read(cls, folder: Path) -> "Run":
        if not (folder / RUN_FILE).is_file():
            raise InputError(f"{folder} is not a run's folder: it has no {RUN_FILE}.")
        content = read_json(folder / RUN_FILE)
        with reading(folder / RUN_FILE):
            return cls(folder, *(content[item.name] for item in fields(cls)[1:]))

    def write(self) -> None:
        write_json(self.folder / RUN_FILE, {k: v for k, v in vars(self).items() if k != "folder"})

    def finish(self) -> None:
        replace(self, finished=time.time()).write()

    def checkpoint(self, name: str) -> Path:
        return self.folder / "checkpoints" / f"{name}.safetensors"

    def differences(self, given: Mapping[str, Any]) -> list[str]:
        return [
            f"{flag(name)} is {self.settings.get(name)} there and {value} here"
            for name, value in json.loads(json.dumps(given)).items()
            if value != self.settings.get(name)
        ]


def canonical(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options with one spelling for names, and paths that hold from any working directory."""

    def spelled(name: str, value: Any) -> Any:
        if name in _PATHS or (name in _NAMES_OR_PATHS and Path(value).is_file()):
            return str(Path(value).expanduser().resolve())
        if name == "others":
            return [canonical(other) for other in value]
        rule = {"net": canonical_network, "data": canonical_name, "validation": canonical_name}.get(
            name
        )
        return rule(value) if rule else value

    return {name: value and spelled(name, value) for name, value in given.items()}


def check_out(out: str | None, names: Sequence[str]) -> None:
    """For a command that keeps no run. It may write again over its own files."""
    if out:
        check_writable(Path(out), names)


def _check_unused(out: str | None) -> None:
    if not out:
        return
    if (folder := Path(out)).is_file():
        raise InputError(f"--out {out} is a file, and must be a folder.")
    # In any letter case, which some disks ignore.
    held = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    if taken := [x for name in _OWN_ENTRIES for x in held if fnmatch(x.lower(), name)]:
        advice = "Add --resume, or choose" if RUN_FILE in taken else "Choose"
        raise InputError(f"{out} already holds {taken[0]}. {advice} another --out.")


def find_earlier(
    command: str, given: Mapping[str, Any], out: str | None, resume: bool
) -> Run | None:
    """The run to resume, or None if a new one is to start."""

    def find() -> Run | None:
        # A run that was stopped before it wrote anything starts again from the same options.
        never_started = out is not None and given and not (Path(out) / RUN_FILE).exists()
        if resume and not never_started:
            return _run_to_resume(command, given, out)
        _check_unused(out)
        return None

    return agreed(find)


@contextmanager
def hold_run(
    command: str, settings: Common, out: str | None, earlier: Run | None, outputs: Sequence[str]
) -> Iterator[Run]:
    """The earlier run, or a new one. No other process can take its folder until the block ends.

    `outputs` are the files that it will write there, so that a user's own is found before the work.
    """
    with ExitStack() as stack:

        def claim() -> Run:
            named = earlier.folder if earlier else out
            folder = Path(named or new_folder(command, str(settings.net)))
            check_writable(folder, [_LOCK_FILE, RUN_FILE, *outputs])
            folder.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(folder / _LOCK_FILE, timeout=0))
            except Timeout:
                raise InputError(f"{folder} is in use by a run that is still going.") from None
            if not earlier:
                _check_unused(str(folder))
                (run := Run(folder, command, asdict(settings), time.time())).write()
            check_inputs(folder, asdict(settings))
            written = {folder, *((folder / name).parent for name in outputs)}
            for inner in (*written, *folder.glob("checkpoints/**/")):
                remove_leftovers(inner)
            # People edit this file, and the run never reads it.
            if not (folder / CONFIG_FILE).exists():
                write_config(folder, command, asdict(settings))
            return earlier or run

        yield agreed(claim)


def remove_run(folder: Path) -> None:
    """Once it has let go of it. Any file of the user's stays."""
    remove_tree(folder, _LOCK_FILE)


def new_folder(command: str, net: str) -> Path:
    label = re.sub(r"[^\w.-]", "_", re.split("[:/]", net)[-1])
    stem = f"{command}-{label}-{time.strftime('%Y%m%d-%H%M%S')}"
    folder, attempt = RUNS / stem, 1
    while True:
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            return folder
        folder = RUNS / f"{stem}-{(attempt := attempt + 1)}"


def runs_of(command: str) -> list[Run]:
    """The runs under `./runs`, newest first."""
    runs = [Run.read(path.parent) for path in RUNS.glob(f"*/{RUN_FILE}")]
    ours = [run for run in runs if run.command == command]
    return sorted(ours, key=lambda run: run.finished or run.started, reverse=True)


def _run_to_resume(command: str, given: Mapping[str, Any], out: str | None) -> Run:
    """Options that are given again must be the run's own."""
    if out:
        run = Run.read(Path(out))
    else:
        unfinished = [run for run in runs_of(command) if not run.finished]
        if not unfinished:
            raise InputError(f"--resume found no unfinished {command} run under {RUNS}/.")
        run = next((run for run in unfinished if not run.differences(given)), unfinished[0])
    if run.command != command:
        raise InputError(f"{run.folder} is a run of {run.command}, not of {command}.")
    if differences := run.differences(given):
        raise InputError(
            f"{run.folder} cannot resume with other settings: {'; '.join(differences)}."
        )
    if missing := names_code(run.settings, given):
        raise InputError(f"{run.folder} ran code from your files. To do so again, add {missing}")
    return run
