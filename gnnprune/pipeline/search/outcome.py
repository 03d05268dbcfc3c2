"""From a finished search to a run's folder: the chosen files, and their figures on test data."""

import shutil
from dataclasses import replace
from pathlib import Path

from gnnprune.pipeline.measure_stage import MeasureStage, stage_of
from gnnprune.pipeline.search.searching import Searcher, file_of
from gnnprune.reports.record import BudgetRun, Record
from gnnprune.reports.search import FLOAT, Search
from gnnprune.results.saved import RECIPE_FILE, load
from pruning.search.budget import Budget
from trainloop.io.files import read_json


def with_outcome(
    record: Record, search: Search, searcher: Searcher, measuring: MeasureStage, folder: Path
) -> Record:
    """The test data sees only the one file that was chosen."""
    budget, best, judge = Budget("drop", search.max_drop), search.best, searcher.workshop.judge
    name, file = f"{budget.kind}-{budget.value}", file_of(searcher.folder, search.chosen)
    target = folder / name / ("quantized" if best.bits < FLOAT else "pruned")
    # An interrupted run has left its best so far.
    shutil.rmtree(folder / name, ignore_errors=True)
    shutil.copytree(file.parent, target)
    result = searcher.results.get(search.chosen)
    model = result.model if result else load(target, measuring.analysis.model)
    cut = read_json(target / RECIPE_FILE).get("pruning", {})
    channels = cut.get("channels", [record.original.channels])[-1]
    stage = stage_of(judge.quality(file, measuring.yardstick), measuring.costs(model), channels)
    original, chosen = (
        replace(own, cpu_ms=timing.median, cpu_ms_spread=timing.spread)
        for own, timing in zip((record.original, stage), judge.timings(file), strict=True)
    )
    kind = "retrained" if best.retrained and best.bits == FLOAT else target.name
    return replace(
        record, original=original, runs=(BudgetRun(budget, name, {kind: chosen}, search=search),)
    )
