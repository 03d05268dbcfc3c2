"""Finding a scorer by name, checking it against its prior, and training a scorer."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from gnn.forecast import Forecast
from gnn.loss import LossRecipe
from gnn.scorer import GNNScorer
from gnn.training import train_scorer
from gnnprune import bundled
from gnnprune.settings.options import did_you_mean
from gnnprune.settings.training import ScorerSettings
from mlbase.devices import seeded
from mlbase.errors import InputError
from mlbase.loop import EpochObserver
from mlbase.optimizing.schedule import Schedule
from pruning.core.budget import Budget
from pruning.methods.channels.analysis import Analysis
from pruning.methods.channels.cutting import TrialCuts
from pruning.search.scorers import BASELINE_SCORERS, Scorer

_BUNDLED = {"gnn": bundled.SCORER, "bundled": bundled.SCORER, "gnn-weights": bundled.WEIGHTS_SCORER}
_FEWEST_TRIED, _MOST_TRIED, _TRIED_SHARE = 16, 128, 4
_USUAL_KEPT = 0.5


@dataclass(frozen=True)
class OnTrial:
    """A scorer that gives way to its `priors`, from `BASELINE_SCORERS`, where a real cut shows one
    of them ahead."""

    name: str
    scorer: Scorer
    priors: tuple[str, ...] = ("residual",)

    def __call__(self, analysis: Analysis, price: Tensor) -> Tensor:
        return self.scorer(analysis, price)


@dataclass(frozen=True)
class Tried:
    """The `scores` to cut by. If the scorer gave way, they are a `prior`'s, for a `reason`."""

    scores: Tensor
    prior: str = ""
    reason: str = ""


def contenders(scorer: Scorer, analysis: Analysis, price: Tensor) -> dict[str, Tensor]:
    """By name: the scorer's own scores, and then those of its priors that differ."""
    if not isinstance(scorer, OnTrial):
        return {"": scorer(analysis, price)}
    found = {scorer.name: scorer(analysis, price)}
    for name in scorer.priors:
        scores = BASELINE_SCORERS[name](analysis, price)
        if not any(torch.equal(scores, other) for other in found.values()):
            found[name] = scores
    return found


def trial_depth(budget: Budget) -> float | None:
    """The fraction that its trial keeps, or None if nothing is cut. Near budgets share one."""
    if budget.kept_fraction == 1:
        return None
    return _USUAL_KEPT if budget.is_measured else min(max(round(budget.kept_fraction, 1), 0.1), 0.9)


def after_trial(analysis: Analysis, scores: Mapping[str, Tensor], budget: Budget) -> Tried:
    """The best of the `contenders`' scores."""
    first, *priors = scores
    if not priors or (kept := trial_depth(budget)) is None:
        return Tried(scores[first])
    samples, best = sum(map(len, analysis.sample)), priors[0]
    obstacles = {
        "it follows your loss=": analysis.loss,
        "no trial cut is possible at a fixed batch size": analysis.program.fixed_batch,
        f"a trial cut needs {_FEWEST_TRIED} samples": samples < _FEWEST_TRIED,
    }
    if not (reason := next((why for why, holds in obstacles.items() if holds), "")):
        trial = TrialCuts.on(analysis, min(_MOST_TRIED, samples // _TRIED_SHARE))
        kind = budget.priced_by if budget.is_measured else budget.kind
        left = {name: trial.distance_by(x, kind, kept) for name, x in scores.items()}
        best = min(left, key=left.__getitem__)
        reason = f"it left a distance of {left[best]:.3g} on a trial cut, against {left[first]:.3g}"
    if best == first:
        return Tried(scores[first])
    return Tried(scores[best], best, f"The scores are `{best}`'s, since {reason}.")


def forecast_of(scorer: Scorer, analysis: Analysis, kind: str) -> Forecast | None:
    """By the scorer's own curves. For `measured`, by the bundled ones, which cost no more."""
    if (network := _unwrapped(scorer)) is BASELINE_SCORERS["measured"]:
        network = GNNScorer.load(bundled.SCORER)
    if not (isinstance(network, GNNScorer) and network.features == "curves"):
        return None
    return Forecast(analysis, network(analysis, analysis.price(kind)), kind)


def find_scorer(scorer: str | Path | Scorer, *, priors: tuple[str, ...] = ()) -> Scorer:
    """`measured` and the bundled curves are `OnTrial`. A file is too, if it is given `priors` and
    corrects `residual`. A function is used as it is."""
    if callable(scorer):
        return scorer
    name = str(scorer).lower()
    if name in BASELINE_SCORERS:
        baseline = BASELINE_SCORERS[name]
        return OnTrial(name, baseline) if name == "measured" else baseline
    if name not in _BUNDLED and not Path(scorer).is_file():
        names = [*_BUNDLED, *BASELINE_SCORERS]
        hint = did_you_mean(name, names)
        raise InputError(
            f"The scorer '{scorer}' is not a file, nor one of {', '.join(names)}.{hint}"
        )
    found = GNNScorer.load(_BUNDLED.get(name, scorer))
    priors = ("residual",) if name in _BUNDLED else priors
    return (
        OnTrial("gnn", found, priors) if priors and found.features in ("curves", "full") else found
    )


def _unwrapped(scorer: Scorer) -> Scorer:
    return scorer.scorer if isinstance(scorer, OnTrial) else scorer


def starting_scorer(settings: ScorerSettings, seed: int) -> GNNScorer:
    features, edges, init = settings.features, not settings.no_edges, settings.init
    if init is None and edges and features in (None, "curves"):
        init = "bundled"
    elif features == "full" and str(init).lower() in ("gnn", "bundled"):
        message = "The bundled scorer reads no full features, so these start from `residual`."
        warnings.warn(message, stacklevel=2)
        init = None
    if init is None:
        with seeded(seed):
            return GNNScorer.untrained(features or "curves", edges=edges)
    scorer = _unwrapped(find_scorer(init))
    if not isinstance(scorer, GNNScorer):
        raise InputError(f"--init takes bundled or a scorer file, not '{init}'.")
    if (scorer.features, scorer.edges) != (features or scorer.features, edges):
        raise InputError(f"--init {init} was trained with other --features or --no-edges.")
    return scorer


def fit_scorer(
    analyses: Sequence[Analysis],
    settings: ScorerSettings,
    checkpoint: Path | None = None,
    on_epoch: EpochObserver | None = None,
    on_strength: Callable[[float], None] | None = None,
) -> GNNScorer:
    recipe = LossRecipe(
        settings.gates,
        settings.sparsity,
        settings.data_term,
        settings.gamma1,
        settings.gamma2,
        settings.use_temp,
        settings.use_steps,
    )
    schedule = Schedule(
        settings.epochs, settings.lr, settings.opt, "steps" if settings.opt == "sgd" else "constant"
    )
    scorer = starting_scorer(settings, analyses[0].seed)
    strength = train_scorer(
        scorer,
        analyses,
        recipe,
        schedule,
        steps=settings.steps,
        checkpoint=checkpoint,
        on_epoch=on_epoch,
    )
    if on_strength and scorer.features != "basic":
        on_strength(strength)
    return scorer
