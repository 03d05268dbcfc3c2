"""From a finished search to its result, and to a run's folder with its figures on test data."""

from dataclasses import replace
from pathlib import Path

from gnnprune.pipeline.measure_stage import MeasureStage, stage_of
from gnnprune.pipeline.search.candidates import file_of
from gnnprune.pipeline.search.searching import Searcher
from gnnprune.reports.record import BudgetRun, Record, folder_name
from gnnprune.reports.search import FLOAT, Search
from gnnprune.results.networks import RESULT_FILES, Compressed, Result, open_result
from gnnprune.results.saved import ONNX_FILE, RECIPE_FILE
from mlbase.io.files import read_json
from mlbase.io.writing import copy_files, remove_files
from mlbase.quality.meter import QualityMeter
from pruning.core.budget import Budget


def chosen_result(searcher: Searcher, search: Search) -> Compressed:
    """An earlier process has saved it, if this one did not make it."""
    driver, folder = searcher.maker.driver, file_of(searcher.maker.folder, search.chosen).parent
    made: Result = searcher.best.result if searcher.best else open_result(folder, driver.original)
    unrounded = searcher.best.source if searcher.best and driver.rules.portable else None
    parts = (made.model, made.signature, made.origin, search, made, unrounded)
    return Compressed(*parts, quality=made.quality)


def with_outcome(
    record: Record,
    search: Search,
    searcher: Searcher,
    measuring: MeasureStage,
    test: QualityMeter,
    folder: Path,
) -> Record:
    """The test data sees only the one file that was chosen."""
    budget, best, judge = Budget("drop", search.max_drop), search.best, searcher.maker.judge
    name, file = folder_name(budget), file_of(searcher.maker.folder, search.chosen)
    own, other = ("quantized", "pruned") if best.bits < FLOAT else ("pruned", "quantized")
    copy_files(file.parent, target := folder / name / own, RESULT_FILES)
    result = chosen_result(searcher, search)
    if judge.generating:
        # A run's file reads whole sequences.
        result.export_onnx(target / ONNX_FILE)
        record = replace(record, timing=f"{record.timing}; on the CPU, for one token with a cache")
    # An interrupted run has left its best so far.
    remove_files(folder / name / other, RESULT_FILES)
    cut = read_json(target / RECIPE_FILE).get("pruning", {})
    channels = cut.get("channels", [record.original.channels])[-1]
    stage = stage_of(judge.quality(file, test), measuring.costs(result.model), channels)
    original, chosen = (
        replace(own, cpu_ms=timing.median, cpu_ms_spread=timing.spread)
        for own, timing in zip((record.original, stage), judge.timings(file), strict=True)
    )
    kind = "retrained" if best.retrained and best.bits == FLOAT else target.name
    run = BudgetRun(budget, name, {kind: chosen}, search=search)
    return replace(record, original=original, runs=(run,)).with_scorer(record.scorer)
