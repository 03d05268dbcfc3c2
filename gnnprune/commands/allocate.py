"""`gnnprune allocate`: solve for the bits from sensitivity files, with no model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gnnprune.commands.policies import feasible_targets, sweep_policies
from gnnprune.commands.terminal import say
from gnnprune.pipeline.quantize_stage import objective_of
from gnnprune.reports.policies import POLICIES_FILE, PolicyRow, policies_table, write_policies
from gnnprune.runs.folders import check_out, new_folder
from gnnprune.settings.quantization import AllocateSettings
from mlbase.errors import InputError
from mlbase.io.unstamped import RUN_FILE
from quant.bits.objective import expected_outcome
from quant.bits.sensitivity_files import read_sensitivities


def run(given: Mapping[str, Any], out: str | None, resume: bool) -> None:
    settings = AllocateSettings(**given)
    if out and (Path(out) / RUN_FILE).exists():
        raise InputError(f"{out} already holds a run. Choose another --out.")
    check_out(out, [POLICIES_FILE])
    paths = [path for name in settings.files for path in _csv_files(Path(name))]
    found = read_sensitivities(paths, settings.precisions)
    problem = objective_of(settings).problem(found)
    targets = feasible_targets(settings, problem.room)
    rows = [
        PolicyRow(target, number, problem.compression(bits), bits, expected_outcome(found, bits))
        for target, number, bits in sweep_policies(problem, targets, settings, settings.seed)
    ]
    folder = Path(out) if out else new_folder("allocate", paths[0].stem)
    write_policies(folder, rows)
    say(f"{policies_table(rows)}\nEach layer's bits: {folder / POLICIES_FILE}")


def _csv_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if not (files := sorted(path.glob("sensitivity-*.csv"))):
        raise InputError(f"{path} holds no sensitivity-*.csv. Name the files themselves.")
    return files
