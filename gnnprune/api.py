"""The Python API. No function here changes the model that it is given.

`data` is any iterable of batches. A batch is `inputs` or `(inputs, target)`, and `inputs` is a
tensor, a tuple of tensors or a mapping of keyword arguments. `unpack` converts any other form.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

import pruning
from energy import BitAwareModel, HardwareModel
from gnn import GNNScorer
from gnnprune.profiling import Profile, Runtime, count_costs, with_times
from gnnprune.results import Pruned, Quantized, Result
from gnnprune.saved import Origin
from gnnprune.scoring import find_scorer, fit_scorer
from gnnprune.settings import (
    DEFAULT_CALIBRATION,
    EvaluateSettings,
    ScorerSettings,
    SettingsError,
    check_quantization,
)
from gnnprune.stages import float_module, prune_stage, quantize_stage
from graphs import Signature
from pruning import Budget, Scorer, analyse, check_reachable
from trainloop import Batches, InputError, Schedule, Unpack, draw_sample, match_state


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
    unpack: Unpack | None = None,
    calibration: int = DEFAULT_CALIBRATION,
    seed: int = 0,
) -> Pruned:
    """Remove `ratio` of the channels, or keep at most a fraction of the MACs or parameters.

    `scorer` is `gnn` (the bundled one), `fisher`, `l2`, `random`, a scorer file or the result of
    `train_scorer`. Layers whose whole name matches a regex in `keep` keep their output channels.
    """
    asked: dict[Any, float | None] = {"prune": ratio, "macs": max_macs, "params": max_params}
    budgets = [Budget(kind, value) for kind, value in asked.items() if value is not None]
    if len(budgets) != 1:
        raise InputError("Give exactly one of ratio=, max_macs= and max_params=.")
    [budget], score, model = budgets, find_scorer(scorer), float_module(model)
    sample = draw_sample(data, calibration, seed=seed, unpack=unpack)
    analysis = analyse(model, sample, keep=keep, seed=seed)
    check_reachable(analysis.coupling, analysis.cost(budget.kind), budget)
    scores = score(analysis, analysis.price(budget.kind))
    result = prune_stage(analysis, scores, budget, Origin(), refit=refit)
    match_state(result.model, model)
    return result


def train_scorer(
    model: nn.Module,
    data: Iterable[Any],
    *,
    keep: Sequence[str] = (),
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
    sample = draw_sample(data, calibration, seed=seed, unpack=unpack)
    return fit_scorer(analyse(model, sample, keep=keep, seed=seed), checked)


def retrain(
    result: Pruned,
    data: Iterable[Any],
    *,
    epochs: int = EvaluateSettings.retrain_epochs,
    lr: float = EvaluateSettings.retrain_lr,
    unpack: Unpack | None = None,
    seed: int = 0,
) -> Pruned:
    """A new result, retrained on all of `data` with one-cycle SGD, distilling from the original."""
    if not isinstance(result, Pruned):
        raise InputError(f"retrain takes the result of prune, not a {type(result).__name__}.")
    schedule = Schedule(epochs, lr)
    if isinstance(data, Iterator):
        if epochs > 1:
            raise InputError(
                f"{epochs} epochs need data that can be read again, such as a DataLoader or a "
                "list. A generator can be read only once."
            )
        # The schedule needs the number of steps before the first one.
        data = list(data)
    batches = Batches(data, unpack)
    example = result.signature.example
    model = pruning.retrain(result.model, result.original, batches, example, schedule, seed=seed)
    return replace(result, model=model)


def quantize(
    model: Pruned | nn.Module,
    data: Iterable[Any],
    *,
    precisions: Sequence[int] = EvaluateSettings.precisions,
    compression: float | None = None,
    unpack: Unpack | None = None,
    calibration: int = DEFAULT_CALIBRATION,
    seed: int = 0,
) -> Quantized:
    """Give each layer's weights one of `precisions`, the base one first. Activations get 8 bits.

    The weight bits stay within `compression` of their fp32 size: 0.18 unless told, and no limit
    with a single precision.
    """
    with _as_input_error():
        compression = check_quantization(precisions, compression)
    sample = draw_sample(data, calibration, seed=seed, unpack=unpack)
    return quantize_stage(model, sample, precisions, compression)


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
    sample = draw_sample(data, 2, unpack=unpack)
    costs = count_costs(module, sample, hardware or BitAwareModel())
    return with_times(costs, module, Signature.of(sample), runtime)


@contextmanager
def _as_input_error() -> Iterator[None]:
    """Settings cannot import `InputError`, which comes with torch. Callers catch only that one."""
    try:
        yield
    except SettingsError as error:
        raise InputError(str(error)) from None
