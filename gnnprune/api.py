"""The Python API. No function here changes the model that it is given.

`data` is any iterable of batches. A batch is `inputs` or `(inputs, target)`, and `inputs` is a
tensor, a tuple of tensors or a mapping of keyword arguments. `unpack` converts any other form.
`task` overrides what the outputs and labels show the model to be for. `progress` turns the bars on
or off. By default they show in a terminal or a notebook.

A Hugging Face model may be given as its hub id or folder, a `SentenceTransformer` or a
`CrossEncoder`. With its tokenizer, or with a `tokenizer`, the data may be texts, pairs, rows with
labels, a data set or a file. With its processor, it may be a folder of images.

A result's `quality` is measured on `validation`, which has the form of `data`, or else on samples
that are set aside from `data`. A `metric` replaces the task's measure: a function of
`(output, target)`, or an object with `update`, `compute` and `reset`. Without `higher_is_better`,
a damaged network shows its direction. A later stage keeps these three, unless given others.
"""

import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, overload

from torch import nn

from energy.counts import FLOAT_BITS, METERING_SAMPLES
from energy.hardware import HardwareModel
from energy.hardware_files import find_hardware
from gnn.scorer import GNNScorer
from gnnprune.arguments import (
    bits_asked,
    check_keywords,
    check_search,
    entered,
    kind_of_budget,
    rereadable,
    task_of,
)
from gnnprune.opening.given import Given, open_given
from gnnprune.pipeline.driver import Driver
from gnnprune.pipeline.prune_stage import CutRules, Deployment
from gnnprune.pipeline.quality import (
    QualityRequest,
    warn_of_large_loss,
    without_items,
)
from gnnprune.pipeline.retrain_stage import without_samples
from gnnprune.pipeline.sample import INSPECTED_SAMPLES, Sample
from gnnprune.pipeline.scoring import find_scorer, fit_scorer
from gnnprune.pipeline.search.candidates import CandidateMaker
from gnnprune.pipeline.search.outcome import chosen_result
from gnnprune.pipeline.search.searching import Searcher
from gnnprune.pipeline.search.terms import search_terms
from gnnprune.portable.planner import check_portable
from gnnprune.reports.search import Search
from gnnprune.results.inspection import Inspection
from gnnprune.results.networks import Compressed, Opened, Pruned, Quantized, Result, float_module
from gnnprune.results.profiling import Profile, count_costs, with_times
from gnnprune.settings.common import DEFAULT_CALIBRATION
from gnnprune.settings.evaluation import ALL_METHODS, DEFAULT_TIME_LIMIT, default_precisions
from gnnprune.settings.quantization import QuantizationSettings
from gnnprune.settings.training import ScorerSettings
from graphs.ir.signature import Signature
from graphs.ir.tracing.parts import task_of_parts
from graphs.runtime.latency import LatencyTable, write_kit
from graphs.runtime.timing import Bench, RuntimeName
from mlbase.batches import Unpack
from mlbase.data.readers import unpack_for
from mlbase.data.sampling import draw_sample
from mlbase.data.streams import in_memory, within
from mlbase.errors import InputError
from mlbase.modules import match_state, working_copy
from mlbase.quality.user_metrics import Metric, measure_metric
from mlbase.tasks.task import Task
from mlbase.tasks.user_loss import Loss
from pruning.core.budget import KINDS, Budget
from pruning.core.methods import CHANNELS
from pruning.core.set_aside import SET_ASIDE_TO_CHOOSE
from pruning.methods.channels.protection import LayerRatios
from pruning.recovery.training.retraining import retraining_schedule
from pruning.search.planning import WidthRules
from pruning.search.scorers import Scorer
from quant.bits.energy_limit import EnergyLimit
from quant.network.overrides import read_overrides
from quant.network.quantizer import Quantizer
from quant.rounding.training import Training

Fractions = float | Sequence[float] | None
"""One budget, or several."""
Model = nn.Module | str | Path
Data = Iterable[Any] | Path


def compress(
    model: Model,
    data: Data,
    *,
    max_drop: float = 1.0,
    validation: Data | None = None,
    tokenizer: Any = None,
    minimize: str = "latency",
    time_limit: float = DEFAULT_TIME_LIMIT,
    methods: str | Sequence[str] = ALL_METHODS,
    metric: Metric | None = None,
    higher_is_better: bool | None = None,
    latency_batch: int = 1,
    latency_table: str | Path | None = None,
    hardware: str | Path | HardwareModel | None = None,
    symmetric: bool = False,
    portable: bool = False,
    scorer: str | Path | Scorer = "measured",
    keep: Sequence[str] = (),
    max_layer_ratio: LayerRatios = None,
    unpack: Unpack | None = None,
    calibration: int = DEFAULT_CALIBRATION,
    seed: int = 0,
    task: str | Task | None = None,
    progress: bool | None = None,
) -> Compressed:
    """The ONNX file with the least `latency`, `size` or `energy` that loses at most `max_drop`,
    with a margin for the luck of the validation samples. Or the original, if there is none.

    `max_drop` is in points for a measure in percent, and in percent of the original's value for
    any other. After `time_limit` seconds, or on Ctrl-C, it returns the best so far. `symmetric` is
    as in `quantize`, and the other options are as in `prune`.
    """
    started = time.monotonic()
    check_search(max_drop, minimize, time_limit, hardware, latency_table, portable=portable)
    given = _given(model, data, validation, tokenizer, task, unpack)
    request, model = QualityRequest(given.validation, metric, higher_is_better), given.model
    rules = CutRules(find_scorer(scorer), WidthRules(), keep, max_layer_ratio, portable=portable)
    with entered(progress), tempfile.TemporaryDirectory() as folder:
        rules, deployment = search_terms(
            model,
            rules,
            methods,
            time_limit=time_limit,
            latency_batch=latency_batch,
            latency_table=latency_table,
            hardware=hardware,
            symmetric=symmetric,
        )
        unpack = unpack_for(model, unpack or (task.unpack if isinstance(task, Task) else None))
        given = replace(given, data=(data := in_memory(given.data, unpack)))
        drawn, judged = given.draw(request, calibration, unpack, seed, SET_ASIDE_TO_CHOOSE)
        if judged.source == "fitted":
            raise InputError(
                "The data has too few samples to set some aside and choose on. Give validation=."
            )
        driver, asked = (
            Driver(model, drawn, judged, rules, deployment, given.origin),
            Search(float(max_drop), minimize),
        )
        maker = CandidateMaker.start(driver, without_items(data, judged), minimize, Path(folder))
        searcher = Searcher(asked, maker, time_limit, started)
        search = searcher.run()
    for note in search.notes:
        warnings.warn(note, stacklevel=2)
    assert searcher.best
    match_state(searcher.best.source.model, model)
    return chosen_result(searcher, search)


@overload
def prune(
    model: Model,
    data: Data,
    *,
    ratio: float | None = ...,
    max_macs: float | None = ...,
    max_params: float | None = ...,
    max_latency: float | None = ...,
    max_energy: float | None = ...,
    **options: Any,
) -> Pruned: ...
@overload
def prune(model: Model, data: Data, **options: Any) -> list[Pruned]: ...
def prune(
    model: Model,
    data: Data,
    *,
    ratio: Fractions = None,
    max_macs: Fractions = None,
    max_params: Fractions = None,
    max_latency: Fractions = None,
    max_energy: Fractions = None,
    methods: str | Sequence[str] = CHANNELS,
    align: int | None = None,
    keep_branches: bool = False,
    portable: bool = False,
    runtime: RuntimeName | None = None,
    latency_batch: int = 1,
    latency_table: str | Path | None = None,
    hardware: str | Path | HardwareModel | None = None,
    precisions: Sequence[int] = (),
    scorer: str | Path | Scorer = "measured",
    refit: bool = True,
    keep: Sequence[str] = (),
    max_layer_ratio: LayerRatios = None,
    loss: Loss | None = None,
    metric: Metric | None = None,
    unpack: Unpack | None = None,
    calibration: int = DEFAULT_CALIBRATION,
    seed: int = 0,
    task: str | Task | None = None,
    progress: bool | None = None,
    validation: Data | None = None,
    tokenizer: Any = None,
    higher_is_better: bool | None = None,
    **unknown: Any,
) -> Pruned | list[Pruned]:
    """Remove `ratio` of the channels, or keep at most a fraction of the MACs, the parameters, the
    measured time or the estimated energy. A list of fractions gives a list of results, from one
    analysis and one set of scores.

    `methods` share the budget: any of `channels`, `factors`, `tokens` and `resolution`, each of
    which must apply, or `all` for those that do.

    Time is measured in `runtime` at `latency_batch`, or comes from a kit's `latency_table`. The
    float network meets `max_energy` on `hardware`, unless there are `precisions`: then channels
    and bits are chosen together, and `quantize` completes the work. Cut widths are multiples of
    `align`. Without it, those under `ratio` or time are ones that run well. Under `align`, time or
    energy, residual branches may go, unless told to `keep_branches`.
    A `portable` cut is one that a `transformers` config states, for `save_pretrained`.

    `scorer` is `measured`, `gnn` (the bundled one), `gnn-weights` (which reads no samples),
    `residual`, `fisher`, `l2`, `random`, a scorer file or the result of `train_scorer`.
    Layers whose whole name matches a
    regex in `keep` keep their output channels, and none loses more than `max_layer_ratio`: a
    fraction, or one for each regex.
    `loss(output, target)` replaces the distance in scoring.
    """
    fractions = {"ratio": ratio, "max_macs": max_macs, "max_params": max_params}
    fractions |= {"max_latency": max_latency, "max_energy": max_energy}
    if "max_drop" in unknown:
        raise InputError("prune does not search. Call gnnprune.compress(model, data, max_drop=).")
    check_keywords(prune, unknown, ())
    kind, asked = kind_of_budget(
        fractions, latency_table=latency_table, precisions=precisions, hardware=hardware
    )
    if (runtime or latency_batch != 1) and not KINDS[kind].is_measured:
        message = f"runtime= and latency_batch= have no effect with {KINDS[kind].keyword}=."
        warnings.warn(message, stacklevel=2)
    budgets = [Budget(kind, x) for x in (asked if isinstance(asked, list | tuple) else [asked])]
    widths = WidthRules(align, keep_branches)
    rules = CutRules(find_scorer(scorer), widths, keep, max_layer_ratio, loss, refit, portable)
    given = _given(model, data, validation, tokenizer, task, unpack)
    model, request = given.model, QualityRequest(given.validation, metric, higher_is_better)
    with entered(progress):
        if portable:
            check_portable(model, budgets)
        table = LatencyTable.read(latency_table, latency_batch) if latency_table else None
        rules = rules.using(methods, kind, table)
        later = tuple(precisions) if kind == "energy" else default_precisions(kind)
        deployment = Deployment(
            Bench.for_model(model, runtime, latency_batch),
            table,
            find_hardware(hardware),
            QuantizationSettings(later, 1.0),
        )
        drawn, judged = given.draw(request, calibration, unpack, seed)
        driver = Driver(model, drawn, judged, rules, deployment, given.origin)
        parts, with_metric = (
            driver.analysis.check_prunable().program.parts,
            _metric_adder(driver, metric),
        )
        for budget in budgets:
            driver.pruning.check(budget)
        driver.check_validation(parts)

        results = {}
        # The tightest goes first: if only a clock shows it out of reach, no other work is lost.
        for budget in sorted(set(budgets), key=lambda budget: budget.kept_fraction):
            results[budget] = result = with_metric(driver.prune(budget))
            warn_of_large_loss(result.quality, "Retrain it, cut less")
            match_state(result.model, model)
    return [results[b] for b in budgets] if isinstance(asked, list | tuple) else results[budgets[0]]


def train_scorer(
    model: nn.Module,
    data: Iterable[Any],
    *,
    keep: Sequence[str] = (),
    loss: Loss | None = None,
    unpack: Unpack | None = None,
    calibration: int = DEFAULT_CALIBRATION,
    seed: int = 0,
    task: str | Task | None = None,
    progress: bool | None = None,
    **settings: Any,
) -> GNNScorer:
    """Learn a keep-score for each channel, for `prune`. It serves every budget.

    `settings` are `train.py`'s, such as `epochs=`, `opt=`, `lr=`, `use_temp=` and `use_steps=`.
    """
    with entered(progress):
        check_keywords(train_scorer, settings, (x.name for x in fields(ScorerSettings)))
        checked, model = ScorerSettings(**settings), float_module(model)
        drawn = Sample.draw(model, data, calibration, task=task, unpack=unpack, seed=seed)
        return fit_scorer(
            [CutRules(keep=keep, loss=loss).analyse(model, drawn).check_prunable()], checked
        )


def inspect(
    model: nn.Module, data: Iterable[Any], *, keep: Sequence[str] = (), unpack: Unpack | None = None
) -> Inspection:
    """The methods that apply, the coupled groups, what is pinned and why, and the graph. The
    weights may be random."""
    model = float_module(model)
    with entered():
        drawn = Sample.draw(model, data, INSPECTED_SAMPLES, task="outputs", unpack=unpack)
        return Inspection.of(CutRules(keep=keep).using(ALL_METHODS, "macs").analyse(model, drawn))


def retrain(
    result: Pruned,
    data: Data,
    *,
    epochs: int | None = None,
    time_limit: float | None = None,
    lr: float | None = None,
    loss: Loss | None = None,
    metric: Metric | None = None,
    unpack: Unpack | None = None,
    seed: int = 0,
    task: str | Task | None = None,
    progress: bool | None = None,
    validation: Data | None = None,
    tokenizer: Any = None,
    higher_is_better: bool | None = None,
) -> Pruned:
    """A new result, distilled from the original for one epoch, for `epochs`, or for `time_limit`
    seconds. It is never worse than `result` on samples that it holds out of `data`.

    The optimizer sets its own rate, unless `lr` asks for one-cycle SGD with that peak.
    `loss(output, target)` is added to the distillation loss.
    """
    if isinstance(result, Opened):
        raise InputError(
            "retrain learns from the original network, which a saved folder does not hold. Retrain "
            "before you save, or train `.model` in your own loop."
        )
    if not isinstance(result, Pruned):
        raise InputError(f"retrain takes the result of prune, not a {type(result).__name__}.")
    if epochs is not None and time_limit is not None:
        raise InputError("Give epochs= or time_limit=, and not both.")
    started = time.monotonic()
    schedule = retraining_schedule(1 if epochs is None else epochs, time_limit, lr)
    given = _given(result, data, validation, tokenizer, task, unpack)
    data = rereadable(given.data, None if time_limit else schedule.epochs)
    request = QualityRequest(given.validation, metric, higher_is_better, result.validation)
    with entered(progress):
        size = INSPECTED_SAMPLES if metric is None else DEFAULT_CALIBRATION
        task, original, parts = task_of(result, task), result.original, result.parts
        with within(time_limit):
            drawn, judged = request.draw(original, data, size, task=task, unpack=unpack, seed=seed)
        if parts:
            task_of_parts(drawn.task, loss, result.cut.why_parts)
        data, driver = without_items(data, judged), Driver(original, drawn, judged)
        checked, saved = time.monotonic(), judged.references.seconds
        driver.check_validation(parts)
        # Measuring the result will take as long again, and what kept outputs have saved.
        started -= (measuring := time.monotonic() - checked + saved)
        if time_limit and time_limit < 4 * measuring:
            warnings.warn(
                f"Measuring the quality before and after takes about {2 * measuring - saved:.3g} s "
                f"of time_limit={time_limit:g}. Give more time, or fewer validation samples.",
                stacklevel=2,
            )
        result = driver.retrain(result, data, schedule, loss=loss, started=started)
        if result.retraining and result.retraining.kept_start:
            warnings.warn(str(result.retraining), stacklevel=2)
        warn_of_large_loss(result.quality, "Retrain for longer or on more data, cut less")
        return _metric_adder(driver, metric)(result)


def quantize(
    model: Pruned | Opened | Model,
    data: Data,
    *,
    precisions: Sequence[int] | None = None,
    compression: float | None = None,
    max_energy: float | None = None,
    hardware: str | Path | HardwareModel | None = None,
    quantizer: Quantizer | None = None,
    overrides: Mapping[str, Mapping[str, Any]] | str | Path | None = None,
    unpack: Unpack | None = None,
    calibration: int = DEFAULT_CALIBRATION,
    seed: int = 0,
    task: str | Task | None = None,
    progress: bool | None = None,
    validation: Data | None = None,
    tokenizer: Any = None,
    metric: Metric | None = None,
    higher_is_better: bool | None = None,
    **settings: Any,
) -> Quantized:
    """Give each layer's weights one of `precisions`, the base one first: (8, 4) unless told.

    The weight bits stay within `compression` of their fp32 size: 0.18 unless told, and no limit
    with a single precision. A `quantizer` without `precisions` gives every layer its own bits.
    `overrides` are a quantizer's, or their YAML file. `settings` are the command line's, such as
    `ip_method=`, `no_reconstruction=`, `qat_epochs=` and `bit_sparsity=`.

    `max_energy` replaces `compression`, as a fraction of the energy before any cut. A result that
    was pruned for time or energy supplies its own precisions and budget, unless told others.
    """
    check_keywords(quantize, settings, (x.name for x in fields(QuantizationSettings)))
    given = _given(model, data, validation, tokenizer, task, unpack)
    pruned = replace(model, origin=given.origin) if isinstance(model, Pruned) else None
    data, request = (
        given.data,
        QualityRequest(
            given.validation, metric, higher_is_better, pruned.validation if pruned else None
        ),
    )
    precisions, compression, energy = bits_asked(
        pruned, precisions, compression, max_energy, hardware, quantizer
    )
    if overrides is not None:
        if quantizer:
            raise InputError("Give the overrides to the quantizer, or give no quantizer.")
        rules = overrides if isinstance(overrides, Mapping) else read_overrides(overrides)
        quantizer = Quantizer(overrides=rules)
    with entered(progress):
        # Any override may change the smallest compression, which the settings then leave open.
        source = "from Python" if quantizer else None
        checked = QuantizationSettings(precisions, compression, overrides=source, **settings)
        if checked.training_epochs:
            data = rereadable(data, checked.training_epochs)
        original = pruned.original if pruned else given.model
        given = replace(given, model=original, data=data, task=task_of(model, task))
        drawn, judged = given.draw(request, calibration, unpack, seed)
        if max_energy is not None:
            chip = find_hardware(hardware or (energy.hardware if energy else None))
            original_pj = count_costs(original, drawn.batches, chip).energy_pj
            energy = EnergyLimit(chip, original_pj, Budget("energy", max_energy).value)
        opened = model if isinstance(model, Opened) else None
        driver = Driver(original, drawn, judged, origin=given.origin)
        stage = driver.rounding(
            pruned, settings=checked, quantizer=quantizer, energy=energy, or_parts=True
        )
        driver.check_validation(stage.planner.parts)
        training = None
        if checked.training_epochs:
            data = without_items(data, judged)
            batches = without_samples(data, drawn.task, judged.reserved, seed)
            training = Training(batches, drawn.batches)
        result = driver.quantize(stage, stage.agreed_policy(), training)
        warn_of_large_loss(
            result.quality, "Give it more bits or qat_epochs=" + ", cut less" * bool(pruned)
        )
    if not opened:
        return result
    return replace(result, sizes=opened.details | result.sizes, opened_with=opened.quality)


def profile(
    model: Result | nn.Module,
    data: Iterable[Any],
    *,
    hardware: str | Path | HardwareModel | None = None,
    bits: int = FLOAT_BITS,
    runtime: RuntimeName = "onnxruntime",
    latency_batch: int = 1,
    trace: str | Path | None = None,
    unpack: Unpack | None = None,
) -> Profile:
    """Count, estimate and time one sample. `runtime` is what `cpu_ms` is measured in.

    `hardware` is `bit-aware`, `shift-add`, `asic`, a YAML file or a model. Float values count as
    `bits` wide, and as zero if they are too small for that. `trace` is a file for the profiler's.
    """
    if not isinstance(bits, int) or not 2 <= bits <= FLOAT_BITS:
        raise InputError(f"bits= is from 2 to {FLOAT_BITS}, not {bits!r}.")
    bench, chip = Bench(runtime, latency_batch), find_hardware(hardware)
    module = model.model if isinstance(model, Result) else model
    with entered():
        sample = draw_sample(data, METERING_SAMPLES, unpack=unpack_for(module, unpack))
        costs = count_costs(module, sample, chip, bits)
        return with_times(
            costs, module, Signature.of(sample), bench, Path(trace) if trace else None
        )


def export_kit(
    model: nn.Module,
    data: Iterable[Any],
    folder: str | Path,
    *,
    latency_batch: int = 1,
    unpack: Unpack | None = None,
) -> None:
    """Write a folder whose `kit.py` measures a `latency_table` on another machine, and checks
    results there against this original. It needs only NumPy and ONNX Runtime."""
    model, batch = float_module(model), Bench(batch=latency_batch).batch
    with entered():
        sample = draw_sample(data, INSPECTED_SAMPLES, unpack=unpack_for(model, unpack))
        write_kit(Path(folder), model, sample, batch)


def _given(
    model: Any, data: Any, validation: Any, tokenizer: Any, task: Any, unpack: Unpack | None
) -> Given:
    unpacks = bool(unpack or (isinstance(task, Task) and task.unpack))
    with entered():
        return open_given(model, data, validation, tokenizer, task, unpacks=unpacks)


def _metric_adder(driver: Driver, metric: Metric | None) -> Callable[[Pruned], Pruned]:
    """Gives a result the user's metric on the calibration sample, beside the original's."""
    if metric is None:
        return lambda result: result

    def measure(model: nn.Module) -> float:
        return measure_metric(working_copy(model), metric, driver.sample.batches)

    before = measure(driver.original)
    return lambda result: replace(result, metric=(before, measure(result.model)))
