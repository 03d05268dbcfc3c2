"""`gnnprune compress`: from a model's name and some samples to a folder that its loader opens.

The search works in a run's folder beside that one, which goes once the search has ended.
"""

import time
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gnnprune.commands.terminal import say
from gnnprune.deploy.card import loading_lines
from gnnprune.deploy.files import check_outputs
from gnnprune.opening.inputs import NetworkAndData, open_inputs
from gnnprune.pipeline.driver import Driver
from gnnprune.pipeline.prune_stage import CutRules
from gnnprune.pipeline.search.candidates import CandidateMaker
from gnnprune.pipeline.search.outcome import chosen_result
from gnnprune.pipeline.search.searching import Searcher
from gnnprune.pipeline.search.terms import search_terms
from gnnprune.reports.search import Search
from gnnprune.runs.folders import Run, canonical, find_earlier, hold_run, new_folder, remove_run
from gnnprune.settings.compression import CompressSettings
from gnnprune.zoo.catalog import network_named
from graphs.runtime.writing.conversion import places_of
from mlbase.errors import InputError
from mlbase.io.ownership import FOLDER_LISTING, check_replaceable
from mlbase.io.unstamped import RUN_FILE

_UNFINISHED = ".unfinished"


def run(given: Mapping[str, Any], out: str | None, resume: bool) -> None:
    started = time.monotonic()
    if out:
        check_replaceable(Path(out := out.removesuffix(_UNFINISHED)))
    given = canonical({**given, "net": network_named(given["net"])} if "net" in given else given)
    if out and resume and (Path(out) / FOLDER_LISTING).exists() and not _work_for(out).exists():
        say(f"{out} has finished already.")
        return
    earlier = _earlier(given, out, resume)
    settings = CompressSettings(**(earlier.settings if earlier else given))
    inputs = open_inputs(settings).check_trained().to_choose_on(settings.validation)
    driver = _driver(inputs, settings)
    outputs = [int(x) if x.isdecimal() else x for x in settings.outputs] or None
    check_outputs(inputs.origin.companions, outputs)
    if outputs:
        places_of(outputs, driver.original, driver.signature.example)
    if not out:
        folder = earlier.folder if earlier else new_folder("compress", str(settings.net))
        out = str(folder).removesuffix(_UNFINISHED)
    work, train = _work_for(out), inputs.train.for_training()
    maker = CandidateMaker.start(
        driver, train, settings.minimize, work / "checkpoints", resumes=True
    )

    with hold_run("compress", settings, str(work), earlier, []):
        say(f"{settings.net}, for the task '{inputs.task.name}', with {inputs.place}")
        verb = "Going on with" if earlier else "Starting"
        say(f"{verb} a search of at most {settings.time_limit:g} s")
        asked = Search(settings.max_drop, settings.minimize)
        searcher = Searcher(asked, maker, settings.time_limit, started, say, exports=True)
        best = chosen_result(searcher, searcher.run())
        best.export(out, outputs=outputs)
    say(
        f"\n{best}\n\nWrote {out}. Load it with:\n\n{loading_lines(best.companions.fetched(), out)}"
    )
    if searcher.interrupted:
        raise KeyboardInterrupt
    remove_run(work)


def _work_for(out: str) -> Path:
    return (folder := Path(out).resolve()).with_name(folder.name + _UNFINISHED)


def _earlier(given: Mapping[str, Any], out: str | None, resume: bool) -> Run | None:
    """The same command goes on where it stopped, with or without --resume."""
    work = out and str(_work_for(out))
    if work and not resume and (Path(work) / RUN_FILE).exists():
        stated = asdict(CompressSettings(**given))
        if differences := Run.read(Path(work)).differences(stated):
            raise InputError(
                f"{work} holds a search with other settings: {'; '.join(differences)}. Delete it "
                "to start anew, or choose another --out."
            )
        resume = True
    return find_earlier("compress", given, work, resume)


def _driver(inputs: NetworkAndData, settings: CompressSettings) -> Driver:
    assert inputs.validation
    rules, deployment = search_terms(
        inputs.model,
        CutRules(keep=settings.keep),
        settings.methods,
        time_limit=settings.time_limit,
        latency_batch=settings.latency_batch,
        latency_table=settings.latency_table,
        hardware=settings.hardware,
        symmetric=settings.symmetric,
    )
    sample = inputs.calibration()
    return Driver(inputs.model, sample, inputs.validation, rules, deployment, inputs.origin)
