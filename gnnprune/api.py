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
from energy import BitAwareModel, HardwareModel
from gnn import GNNScorer
from gnnprune.inspection import Inspection
from gnnprune.profiling import Profile, Runtime, count_costs, with_times
from gnnprune.quantizing import QuantizationJob
from gnnprune.results import Pruned, Quantized, Result
from gnnprune.saved import Origin
from gnnprune.scoring import find_scorer, fit_scorer
from gnnprune.settings import (
    DEFAULT_CALIBRATION,
    EvaluateSettings,
    QuantizationSettings,
    ScorerSettings,
    SettingsError,
)
from gnnprune.stages import float_module, prune_stage
from graphs import Signature
from pruning import Budget, LayerRatios, Scorer, analyse, check_reachable
from quant import Quantizer, read_overrides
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
    """Remove `ratio` of the channels, or keep at most a fraction of the MACs or parameters.

    `scorer` is `gnn` (the bundled one), `residual`, `fisher`, `l2`, `random`, a scorer file or the
    result of `train_scorer`. Layers whose whole name matches a regex in `keep` keep their output
    channels, and none loses more than `max_layer_ratio`: a fraction, or one for each regex.
    `loss(output, target)` replaces distillation in scoring. `metric(output, target)` is reported
    before and after, on the calibration sample.
    """
    asked: dict[Any, float | None] = {"prune": ratio, "macs": max_macs, "params": max_params}
    budgets = [Budget(kind, value) for kind, value in asked.items() if value is not None]
    if len(budgets) != 1:
        raise InputError("Give exactly one of ratio=, max_macs= and max_params=.")
    [budget], score, model = budgets, find_scorer(scorer), float_module(model)
    sample = draw_sample(data, calibration, seed=seed, unpack=unpack_for(model, unpack))
    analysis = analyse(
        model, sample, keep=keep, max_layer_ratio=max_layer_ratio, loss=loss, seed=seed
    ).check_prunable()
    analysis = replace(analysis, refits=refit)
    before = measure_metric(analysis.model, metric, sample) if metric else None
    check_reachable(analysis.coupling, analysis.cost(budget.kind), budget)
    scores = score(analysis, analysis.price(budget.kind))
    result = prune_stage(analysis, scores, budget, Origin(), refit=refit)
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
    """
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
    job = QuantizationJob.start(model, sample, checked, quantizer=quantizer, seed=seed)
    return job.build(job.best_policy(), batches)


def profile(
    model: Result | nn.Module,
    data: Iterable[Any],
    *,
    hardware: HardwareModel | None = None,
    runtime: Runtime = "onnxruntime",
    unpack: Unpack | None = None,
) -> Profile:
    """Count, estimate and time one sample. `runtime` is what `cpu_ms` is measured in."""
    if runtime not in ("onnxruntime", "torch"):
        raise InputError(f"The runtime is onnxruntime or torch, not '{runtime}'.")
    module = model.model if isinstance(model, Result) else model
    sample = draw_sample(data, 2, unpack=unpack_for(module, unpack))
    costs = count_costs(module, sample, hardware or BitAwareModel())
    return with_times(costs, module, Signature.of(sample), runtime)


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
