"""Finding a scorer by name, checking the default against its prior, and training a scorer."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

import gnn
from gnnprune import bundled
from gnnprune.settings import ScorerSettings, did_you_mean
from pruning import BASELINE_SCORERS, Analysis, Budget, Scorer, TrialCuts
from trainloop import EpochObserver, InputError, Schedule, seeded

_BUNDLED = {"gnn": bundled.SCORER, "bundled": bundled.SCORER, "gnn-weights": bundled.WEIGHTS_SCORER}
_FEWEST_TRIED, _MOST_TRIED, _TRIED_SHARE = 16, 256, 4
_USUAL_KEPT = 0.5


@dataclass(frozen=True)
class OnTrial:
    """A scorer of curves that gives way to `residual` where a real cut shows that ahead."""

    scorer: gnn.GNNScorer

    def __call__(self, analysis: Analysis, price: Tensor) -> Tensor:
        return self.scorer(analysis, price)


def trial_depth(budget: Budget) -> float:
    """The fraction that its trial keeps. Budgets that are near each other share one."""
    return _USUAL_KEPT if budget.is_measured else min(max(round(budget.kept_fraction, 1), 0.1), 0.9)


def after_trial(analysis: Analysis, scores: Tensor, budget: Budget) -> tuple[Tensor, str]:
    """The GNN's `scores`, or else the prior's and the reason for that."""
    prior = BASELINE_SCORERS["residual"](analysis, analysis.price(budget.kind))
    samples = sum(map(len, analysis.sample))
    obstacles = {
        "it follows your loss=": analysis.loss,
        "no trial cut is possible at a fixed batch size": analysis.program.fixed_batch,
        f"a trial cut needs {_FEWEST_TRIED} samples": samples < _FEWEST_TRIED,
    }
    if not (reason := next((why for why, holds in obstacles.items() if holds), "")):
        trial = TrialCuts.on(analysis, min(_MOST_TRIED, samples // _TRIED_SHARE))
        kind = budget.priced_by if budget.is_measured else budget.kind
        ours, priors = (trial.distance_by(x, kind, trial_depth(budget)) for x in (scores, prior))
        if ours <= priors:
            return scores, ""
        reason = f"it left a distance of {priors:.3g} on a trial cut, and the GNN {ours:.3g}"
    return prior, f"The scores are `residual`'s, since {reason}."


def forecast_of(
    scorer: Scorer, analysis: Analysis, scores: Tensor, kind: str
) -> gnn.Forecast | None:
    """None unless the scorer predicts curves of damage."""
    network = _unwrapped(scorer)
    has_curves = isinstance(network, gnn.GNNScorer) and network.features == "curves"
    return gnn.Forecast(analysis, scores, kind) if has_curves else None


def find_scorer(scorer: str | Path | Scorer, *, is_default: bool = False) -> Scorer:
    """The default is `OnTrial`. A file or a function is used as it is, unless it `is_default`."""
    if callable(scorer):
        return scorer
    name = str(scorer).lower()
    if name in BASELINE_SCORERS:
        return BASELINE_SCORERS[name]
    if name not in _BUNDLED and not Path(scorer).is_file():
        names = [*_BUNDLED, *BASELINE_SCORERS]
        hint = did_you_mean(name, names)
        raise InputError(
            f"The scorer '{scorer}' is not a file, nor one of {', '.join(names)}.{hint}"
        )
    found = gnn.GNNScorer.load(_BUNDLED.get(name, scorer))
    is_tried = found.features == "curves" and (is_default or name in _BUNDLED)
    return OnTrial(found) if is_tried else found


def _unwrapped(scorer: Scorer) -> Scorer:
    return scorer.scorer if isinstance(scorer, OnTrial) else scorer


def starting_scorer(settings: ScorerSettings, seed: int) -> gnn.GNNScorer:
    features, edges, init = settings.features, not settings.no_edges, settings.init
    if init is None and edges and features in (None, "curves"):
        init = "bundled"
    elif features == "full" and str(init).lower() in ("gnn", "bundled"):
        message = "The bundled scorer reads no full features, so these start from `residual`."
        warnings.warn(message, stacklevel=2)
        init = None
    if init is None:
        with seeded(seed):
            return gnn.GNNScorer.untrained(features or "curves", edges=edges)
    scorer = _unwrapped(find_scorer(init))
    if not isinstance(scorer, gnn.GNNScorer):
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
) -> gnn.GNNScorer:
    recipe = gnn.LossRecipe(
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
    strength = gnn.train_scorer(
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
