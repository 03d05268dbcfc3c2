"""Finding a scorer by name, and training one from settings."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

import gnn
from gnnprune import bundled
from gnnprune.settings import ScorerSettings, did_you_mean
from pruning import BASELINE_SCORERS, Analysis, Scorer, with_measured_damage
from trainloop import EpochObserver, InputError, Schedule, seeded


def find_scorer(scorer: str | Path | Scorer) -> Scorer:
    if callable(scorer):
        return scorer
    name = str(scorer).lower()
    if name in ("gnn", "bundled"):
        return gnn.GNNScorer.load(bundled.SCORER)
    if name in BASELINE_SCORERS:
        return BASELINE_SCORERS[name]
    if not Path(scorer).is_file():
        names = ["gnn", "bundled", *BASELINE_SCORERS]
        hint = did_you_mean(name, names)
        raise InputError(
            f"The scorer '{scorer}' is not a file, nor one of {', '.join(names)}.{hint}"
        )
    return gnn.GNNScorer.load(scorer)


def keep_scores(scorer: Scorer, analysis: Analysis, price: Tensor) -> Tensor:
    """Scores that estimate the loss after refit are then set by the loss that is measured."""
    scores = scorer(analysis, price)
    has_prior = isinstance(scorer, gnn.GNNScorer) and scorer.features == "full"
    if has_prior or scorer is BASELINE_SCORERS["residual"]:
        return with_measured_damage(analysis, scores, price)
    return scores


def starting_scorer(settings: ScorerSettings, seed: int) -> gnn.GNNScorer:
    if settings.init is None:
        with seeded(seed):
            return gnn.GNNScorer.untrained(settings.features, edges=not settings.no_edges)
    scorer = find_scorer(settings.init)
    if not isinstance(scorer, gnn.GNNScorer):
        raise InputError(f"--init takes bundled or a scorer file, not '{settings.init}'.")
    if (scorer.features, scorer.edges) != (settings.features, not settings.no_edges):
        raise InputError(f"--init {settings.init} was trained with other --features or --no-edges.")
    return scorer


def fit_scorer(
    analyses: Sequence[Analysis],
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
    scorer = starting_scorer(settings, analyses[0].seed)
    gnn.train_scorer(
        scorer,
        analyses,
        recipe,
        schedule,
        steps=settings.steps,
        checkpoint=checkpoint,
        on_epoch=on_epoch,
    )
    return scorer
