"""`evaluate.py`: check the input, sweep the budgets or search, and report."""

import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from energy.hardware_files import find_hardware
from gnn.scorer import GNNScorer
from gnnprune.commands.quantized_training import quantized_training
from gnnprune.commands.terminal import say
from gnnprune.opening.inputs import open_inputs
from gnnprune.pipeline.driver import Driver
from gnnprune.pipeline.measure_stage import MeasureStage
from gnnprune.pipeline.prune_stage import CutRules, Deployment, PruneStage
from gnnprune.pipeline.scoring import find_scorer
from gnnprune.pipeline.search.candidates import CandidateMaker
from gnnprune.pipeline.search.outcome import with_outcome
from gnnprune.pipeline.search.searching import Searcher
from gnnprune.pipeline.sweep import Sweep
from gnnprune.portable.planner import check_portable
from gnnprune.portable.stock import PRETRAINED_FILES
from gnnprune.reports.breakdown import BREAKDOWN_FILE
from gnnprune.reports.curves import CURVES_FILE, write_sweep
from gnnprune.reports.page import REPORT_FILE, write_report
from gnnprune.reports.record import RESULTS_FILE, Record, folder_name
from gnnprune.reports.search import Search
from gnnprune.reports.table import closing_table
from gnnprune.results.networks import RESULT_FILES
from gnnprune.runs.config import command_line, local_paths
from gnnprune.runs.folders import SCORER_FILE, Run, canonical, find_earlier, hold_run
from gnnprune.runs.inheritance import with_training_run
from gnnprune.settings.evaluation import ALL_METHODS, SGD_SETTINGS, EvaluateSettings
from graphs.runtime.latency import LatencyTable
from graphs.runtime.timing import Bench
from mlbase.errors import InputError
from mlbase.quality.meter import QualityMeter, Validation
from mlbase.ranks import agreed, alone, is_leader, led
from pruning.core.budget import Budget, UnreachableBudget
from pruning.search.planning import WidthRules
from quant.bits.sensitivity_files import sensitivity_file

_REPORT_SHARE = 0.02
_DEMO_NOTE = """
This was the demo, on a Fashion-MNIST sample. For CIFAR-10:
  python train.py --net WRN_40_2 --data cifar10
  python evaluate.py --data cifar10 --prune 0.5"""


def run(given: Mapping[str, Any], out: str | None, resume: bool) -> None:
    given, started = canonical(given), time.monotonic()
    earlier = find_earlier("evaluate", given, out, resume)
    if earlier and earlier.finished:
        say(f"{earlier.folder} has finished already.\n")
        say(closing_table(Record.read(earlier.folder)))
        return
    stated = earlier.settings if earlier else agreed(lambda: with_training_run(given))
    # To state SGD's rate is to ask for SGD, even at the default value.
    optimizer = {"retrain_opt": "sgd"} if stated.keys() & SGD_SETTINGS else {}
    settings = EvaluateSettings(**{**optimizer, **stated})
    if earlier and "retrain_opt" not in stated and settings.budgets[0][0] == "prune":
        # A run of format 1 has free widths in its checkpoints.
        settings = replace(settings, align=settings.align or 1)
    widths, scorer = (
        WidthRules(settings.align, settings.keep_branches),
        find_scorer(_scorer_name(settings)),
    )
    rules = CutRules(
        scorer, widths, settings.keep, settings.max_layer_ratio, portable=settings.portable
    )
    hardware = find_hardware(settings.hardware)
    table_file = settings.latency_table
    table = LatencyTable.read(table_file, settings.latency_batch) if table_file else None
    methods = settings.methods or (ALL_METHODS if settings.max_drop else rules.methods)
    rules = rules.using(methods, settings.budgets[0][0], table)
    rules = replace(rules, seconds=settings.time_limit) if settings.max_drop else rules
    inputs = open_inputs(settings).check_trained()
    budgets = [Budget(*budget) for budget in settings.budgets]
    if settings.portable:
        check_portable(inputs.model, budgets)
    inputs = inputs.with_validation() if settings.max_drop else inputs
    # The search times its files in ONNX Runtime.
    runtime = "onnxruntime" if settings.max_drop else settings.runtime
    bench, test = (
        Bench.for_model(
            inputs.model,
            runtime,
            table.batch if table and settings.max_drop else settings.latency_batch,
        ),
        Validation(inputs.test.own_share(), "test"),
    )
    deployment = Deployment(
        bench, table, hardware, settings.quantization if settings.max_drop else settings
    )
    driver = Driver(
        inputs.model,
        inputs.calibration(),
        inputs.validation or test,
        rules,
        deployment,
        inputs.origin,
    )
    analysis = driver.analysis
    if not settings.max_drop:
        analysis.check_prunable()
    if analysis.program.parts:
        raise InputError(
            f"{analysis.program.why_parts}. So it has no ONNX file to time. "
            "gnnprune.prune, in Python, prunes such a network in parts."
        )
    if settings.precisions and (settings.overrides or settings.ip_budget == "bops"):
        # Mistakes in these show only beside the layers, and must not wait for the pruning.
        driver.rounding().planner.sizes.room(settings.target or 1.0)
    refusals = {} if settings.max_drop else _refusals(driver.pruning, budgets)
    measuring = MeasureStage(analysis, hardware, settings.latency_batch)
    train = inputs.train.for_training(settings.batch_size)

    with hold_run("evaluate", settings, out, earlier, _outputs(settings, budgets)) as this:
        say(f"{settings.net} on {inputs.describe_data()}")
        if settings.run:
            say(f"Using the training run {settings.run}")
        say("\n".join([f"Writing to {this.folder}", *refusals.values()]))
        sources = {"network": str(settings.net), "weights": str(inputs.weights)}
        sources |= {"data": inputs.describe_data(), "scorer": _scorer_name(settings)}
        if inputs.validation:
            folder = this.checkpoint("search").parent
            maker = CandidateMaker.start(driver, train, settings.minimize, folder, resumes=True)
            meter = replace(driver, validation=test).meter()
            record = _search(maker, measuring, meter, settings, sources, this, started)
        else:
            training = partial(quantized_training, settings, inputs, this)
            sweep = Sweep(driver, measuring, train, settings, this, training, say)
            record = sweep.run(budgets, refusals, sources)
        _report(this.folder, record, settings)
        if not any(run.stages for run in record.runs):
            raise InputError(str(record.runs[0].error))
        this.finish()
    say(f"\n{closing_table(record)}\nReport:  {this.folder / REPORT_FILE}")
    if settings.data == "demo":
        say(_DEMO_NOTE)


def _outputs(settings: EvaluateSettings, budgets: list[Budget]) -> list[str]:
    kinds = ["pruned", *["quantized"] * bool(settings.precisions or settings.max_drop)]
    files = [f"{kind}/{file}" for kind in kinds for file in RESULT_FILES]
    if not settings.max_drop:
        files += [BREAKDOWN_FILE, *map(sensitivity_file, settings.precisions[1:])]
        files += [CURVES_FILE] * bool(settings.training_epochs)
        files += [f"pretrained/{file}" for file in PRETRAINED_FILES if settings.portable]
    inner = (f"{folder_name(budget)}/{file}" for budget in budgets for file in files)
    return [RESULTS_FILE, REPORT_FILE, CURVES_FILE, *inner]


def _search(
    maker: CandidateMaker,
    measuring: MeasureStage,
    test: QualityMeter,
    settings: EvaluateSettings,
    sources: Mapping[str, str],
    this: Run,
    started: float,
) -> Record:
    """After Ctrl-C, the best so far is reported, and the run can still be resumed."""
    # Rank 0 alone judges the files, on the whole test split.
    before = time.monotonic()
    record = led(lambda: measuring.record(sources, test.of_original()))
    # Testing the choice, and reporting it, will take about as long again.
    left = settings.time_limit - (time.monotonic() - before) - _REPORT_SHARE * settings.time_limit
    asked = Search(settings.max_drop[0], settings.minimize)
    searcher = Searcher(asked, maker, left, started, say, exports=bool(maker.judge.generating))
    search = searcher.run()
    conclude = partial(with_outcome, record, search, searcher, measuring, test, this.folder)
    if not searcher.interrupted:
        (record := led(conclude)).write(this.folder)
        return record
    # Each rank stopped at another place, so they can no longer exchange anything.
    if is_leader():
        with alone():
            (record := conclude()).write(this.folder)
            _report(this.folder, record, settings)
            say(f"\n{closing_table(record)}\nReport:  {this.folder / REPORT_FILE}")
    raise KeyboardInterrupt


def _report(folder: Path, record: Record, settings: EvaluateSettings) -> None:
    if is_leader():
        write_sweep(folder, record)
        # Without a run of its own, a repeat must not take up the scorer of a newer one.
        repeated = settings if settings.run else replace(settings, scorer=_scorer_name(settings))
        scorer = find_scorer(_scorer_name(settings)).scorer
        learnt = scorer.learnt if isinstance(scorer, GNNScorer) else None
        write_report(
            folder, record, command_line("evaluate", repeated), local_paths(repeated), learnt
        )


def _scorer_name(settings: EvaluateSettings) -> str:
    if (name := settings.scorer.lower()) not in ("auto", "gnn"):
        return settings.scorer
    if settings.run:
        return str(Path(settings.run) / SCORER_FILE)
    return "bundled" if name == "gnn" else "measured"


def _refusals(pruning: PruneStage, budgets: list[Budget]) -> dict[Budget, str]:
    """Why each budget that cannot be met cannot. If that is all of them, it is an error."""
    refusals = {}
    for budget in budgets:
        try:
            pruning.check(budget)
        except UnreachableBudget as error:
            refusals[budget] = str(error)
    if len(refusals) == len(budgets):
        raise InputError(refusals[budgets[0]])
    return refusals
