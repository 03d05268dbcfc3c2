"""The Python API. No function here changes the model that it is given.

`data` is any iterable of batches. A batch is `inputs` or `(inputs, target)`, and `inputs` is a
tensor, a tuple of tensors or a mapping of keyword arguments. `unpack` converts any other form.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

import pruning
from energy import (
    FLOAT_BITS,
    METERING_SAMPLES,
    Bench,
    HardwareModel,
    LatencyTable,
    Runtime,
    find_hardware,
    write_kit,
)
from gnn import GNNScorer
from gnnprune.pipeline.prune_stage import Deployment, PruneStage, check_reachable
from gnnprune.pipeline.quantize_stage import QuantizeStage
from gnnprune.pipeline.scoring import find_scorer, fit_scorer
from gnnprune.results.inspection import Inspection
from gnnprune.results.networks import Pruned, Quantized, Result, float_module
from gnnprune.results.profiling import Profile, count_costs, with_times
from gnnprune.results.saved import Origin
from gnnprune.settings import (
    DEFAULT_CALIBRATION,
    ENERGY_PRECISIONS,
    LATENCY_PRECISIONS,
    EvaluateSettings,
    QuantizationSettings,
    ScorerSettings,
    SettingsError,
)
from graphs import Signature
from pruning import Budget, LayerRatios, Planner, Scorer, WidthRules, analyse
from quant import EnergyLimit, Quantizer, Training, read_overrides
from trainloop import (
    Batches,
    InputError,
    Loss,
    Metric,
    Schedule,
    Unpack,
    draw_sample,
    match_state,
    measure_metric,
    unpack_for,
    working_copy,
)

# Enough to see which axes vary between batches.
_INSPECTED_SAMPLES = 128


def prune(
    model: nn.Module,
    data: Iterable[Any],
    *,
    ratio: float | None = None,
    max_macs: float | None = None,
    max_params: float | None = None,
    max_latency: float | None = None,
    max_energy: float | None = None,
    align: int | None = None,
    keep_branches: bool = False,
    runtime: Runtime | None = None,
    latency_batch: int = 1,
    latency_table: str | Path | None = None,
    hardware: str | Path | HardwareModel | None = None,
    precisions: Sequence[int] = (),
    scorer: str | Path | Scorer = "gnn",
    refit: bool = True,
    keep: Sequence[str] = (),
    max_layer_ratio: LayerRatios = None,
    loss: Loss | None = None,
    metric: Metric | None = None,
    unpack: Unpack | None = None,
    calibration: int = DEFAULT_CALIBRATION,
    seed: int = 0,
) -> Pruned:
    """Remove `ratio` of the channels, or keep at most a fraction of the MACs, the parameters, the
    measured time or the estimated energy.

    Time is measured in `runtime` at `latency_batch`, or comes from a kit's `latency_table`. The
    float network meets `max_energy` on `hardware`, unless there are `precisions`: then channels
    and bits are chosen together, and `quantize` completes the work. Cut widths are multiples of
    `align`. Under that, time or energy, residual branches may go, unless told to `keep_branches`.

    `scorer` is `gnn` (the bundled one), `residual`, `fisher`, `l2`, `random`, a scorer file or the
    result of `train_scorer`. Layers whose whole name matches a regex in `keep` keep their output
    channels, and none loses more than `max_layer_ratio`: a fraction, or one for each regex.
    `loss(output, target)` replaces distillation in scoring. `metric(output, target)` is reported
    before and after, on the calibration sample.
    """
    asked: dict[Any, float | None] = {"prune": ratio, "macs": max_macs, "params": max_params}
    asked |= {"latency": max_latency, "energy": max_energy}
    budgets = [Budget(kind, value) for kind, value in asked.items() if value is not None]
    if len(budgets) != 1:
        raise InputError(
            "Give exactly one of ratio=, max_macs=, max_params=, max_latency= and max_energy=."
        )
    if (latency_table and not max_latency) or (precisions and not max_energy):
        raise InputError("latency_table= goes with max_latency=, and precisions= with max_energy=.")
    [budget], score, model = budgets, find_scorer(scorer), float_module(model)
    with _as_input_error():
        later = QuantizationSettings(LATENCY_PRECISIONS if max_latency else tuple(precisions), 1.0)
    table = LatencyTable.read(latency_table) if latency_table else None
    bench, shape = Bench.for_model(model, runtime, latency_batch), WidthRules(align, keep_branches)
    target = Deployment(bench, table, find_hardware(hardware), later)
    sample = draw_sample(data, calibration, seed=seed, unpack=unpack_for(model, unpack))
    analysis = analyse(
        model, sample, keep=keep, max_layer_ratio=max_layer_ratio, loss=loss, seed=seed
    ).check_prunable()
    analysis = replace(analysis, refits=refit)
    before = measure_metric(analysis.model, metric, sample) if metric else None
    check_reachable(analysis, budget, shape, target)
    planner = Planner(analysis, score(analysis, analysis.price(budget.kind)), shape)
    result = PruneStage(planner, budget, target, refit).run(Origin())
    if metric and before is not None:
        result = replace(result, metric=(before, measure_metric(result.model, metric, sample)))
    match_state(result.model, model)
    return result


def train_scorer(
    model: nn.Module,
    data: Iterable[Any],
    *,
    keep: Sequence[str] = (),
    loss: Loss | None = None,
    unpack: Unpack | None = None,
    calibration: int = DEFAULT_CALIBRATION,
    seed: int = 0,
    **settings: Any,
) -> GNNScorer:
    """Train a scorer for `prune` on a calibration sample. It serves every budget.

    `settings` are `train.py`'s, such as `epochs=`, `opt=`, `lr=`, `use_temp=` and `use_steps=`.
    """
    with _as_input_error():
        checked, model = ScorerSettings(**settings), float_module(model)
    sample = draw_sample(data, calibration, seed=seed, unpack=unpack_for(model, unpack))
    analysis = analyse(model, sample, keep=keep, loss=loss, seed=seed).check_prunable()
    return fit_scorer([analysis], checked)


def inspect(
    model: nn.Module, data: Iterable[Any], *, keep: Sequence[str] = (), unpack: Unpack | None = None
) -> Inspection:
    """The coupled groups, what is pinned and why, and the graph. The weights may be random."""
    model = float_module(model)
    sample = draw_sample(data, _INSPECTED_SAMPLES, unpack=unpack_for(model, unpack))
    return Inspection.of(analyse(model, sample, keep=keep))


def retrain(
    result: Pruned,
    data: Iterable[Any],
    *,
    epochs: int = EvaluateSettings.retrain_epochs,
    lr: float = EvaluateSettings.retrain_lr,
    loss: Loss | None = None,
    metric: Metric | None = None,
    unpack: Unpack | None = None,
    seed: int = 0,
) -> Pruned:
    """A new result, retrained on all of `data` with one-cycle SGD, distilling from the original.

    `loss(output, target)` is added to the distillation loss. `metric` is as in `prune`.
    """
    if not isinstance(result, Pruned):
        raise InputError(f"retrain takes the result of prune, not a {type(result).__name__}.")
    if loss and result.parts:
        raise InputError(f"loss= needs a network that is captured whole. {result.cut.why_parts}")
    schedule = Schedule(epochs, lr)
    data = _rereadable(data, epochs)
    unpack = unpack_for(result.model, unpack)
    model = pruning.retrain(
        result.model,
        result.original,
        Batches(data, unpack),
        result.signature.example,
        schedule,
        parts=result.parts,
        taps=result.cut.taps,
        loss=loss,
        seed=seed,
    )
    if metric is None:
        return replace(result, model=model, metric=None)
    sample = draw_sample(data, DEFAULT_CALIBRATION, seed=seed, unpack=unpack)
    before, after = (
        measure_metric(working_copy(m), metric, sample) for m in (result.original, model)
    )
    return replace(result, model=model, metric=(before, after))


def quantize(
    model: Pruned | nn.Module,
    data: Iterable[Any],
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
    pruned = model if isinstance(model, Pruned) else None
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
    elif not precisions:
        raise InputError("precisions= needs at least one bit width.")
    if overrides is not None:
        if quantizer:
            raise InputError("Give the overrides to the quantizer, or give no quantizer.")
        rules = overrides if isinstance(overrides, Mapping) else read_overrides(overrides)
        quantizer = Quantizer(overrides=rules)
    with _as_input_error():
        # Any override may change the smallest compression, which the settings then leave open.
        source = "from Python" if quantizer else None
        checked = QuantizationSettings(tuple(precisions), compression, overrides=source, **settings)
    batches = None
    if checked.training_epochs:
        data = _rereadable(data, checked.training_epochs)
        batches = Batches(data, unpack)
    sample = draw_sample(data, calibration, seed=seed, unpack=unpack)
    if max_energy is not None:
        chip = find_hardware(hardware or (energy.hardware if energy else None))
        original = count_costs(pruned.original if pruned else float_module(model), sample, chip)
        energy = EnergyLimit(chip, original.energy_pj, Budget("energy", max_energy).value)
    job = QuantizeStage.start(model, sample, checked, quantizer=quantizer, energy=energy, seed=seed)
    return job.build(job.best_policy(), None if batches is None else Training(batches, sample))


def profile(
    model: Result | nn.Module,
    data: Iterable[Any],
    *,
    hardware: str | Path | HardwareModel | None = None,
    bits: int = FLOAT_BITS,
    runtime: Runtime = "onnxruntime",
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
    sample = draw_sample(data, METERING_SAMPLES, unpack=unpack_for(module, unpack))
    costs = count_costs(module, sample, chip, bits)
    return with_times(costs, module, Signature.of(sample), bench, Path(trace) if trace else None)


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
    write_kit(Path(folder), model, draw_sample(data, _INSPECTED_SAMPLES, unpack=unpack), batch)


def _rereadable(data: Iterable[Any], epochs: int) -> Iterable[Any]:
    if not isinstance(data, Iterator):
        return data
    if epochs > 1:
        raise InputError(
            f"{epochs} epochs need data that can be read again, such as a DataLoader or a list. "
            "A generator can be read only once."
        )
    # The schedule needs the number of steps before the first one.
    return list(data)


@contextmanager
def _as_input_error() -> Iterator[None]:
    """Settings cannot import `InputError`, which comes with torch. Callers catch only that one."""
    try:
        yield
    except SettingsError as error:
        raise InputError(str(error)) from None
