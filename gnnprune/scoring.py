"""Finding a scorer by name, and training one from settings."""

from pathlib import Path

import gnn
from gnnprune import bundled
from gnnprune.settings import ScorerSettings
from pruning import BASELINE_SCORERS, Analysis, Scorer
from trainloop import EpochObserver, InputError, Schedule


def find_scorer(scorer: str | Path | Scorer) -> Scorer:
    if callable(scorer):
        return scorer
    name = str(scorer).lower()
    if name in ("gnn", "bundled"):
        return gnn.GNNScorer.load(bundled.SCORER)
    if name in BASELINE_SCORERS:
        return BASELINE_SCORERS[name]
    if not Path(scorer).is_file():
        names = ", ".join(["gnn", "bundled", *BASELINE_SCORERS])
        raise InputError(f"The scorer '{scorer}' is not a file, nor one of {names}.")
    return gnn.GNNScorer.load(scorer)


def fit_scorer(
    analysis: Analysis,
    settings: ScorerSettings,
    checkpoint: Path | None = None,
    on_epoch: EpochObserver | None = None,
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
    return gnn.train_scorer(
        analysis,
        settings.features,
        recipe,
        schedule,
        steps=settings.steps,
        checkpoint=checkpoint,
        on_epoch=on_epoch,
    )
