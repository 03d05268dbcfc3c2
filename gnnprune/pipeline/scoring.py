"""Finding a scorer by name, and training one."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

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
from pruning.methods.channels.analysis import Analysis
from pruning.search.scorers import BASELINE_SCORERS, Scorer

_BUNDLED = {"gnn": bundled.SCORER, "bundled": bundled.SCORER, "gnn-weights": bundled.WEIGHTS_SCORER}


@dataclass(frozen=True)
class NamedScorer:
    """Results and reports go by its `name`."""

    name: str
    scorer: Scorer

    def __call__(self, analysis: Analysis, price: Tensor) -> Tensor:
        return self.scorer(analysis, price)


def find_scorer(scorer: str | Path | Scorer) -> NamedScorer:
    if isinstance(scorer, GNNScorer):
        return NamedScorer("a trained GNN", scorer)
    if callable(scorer):
        return NamedScorer(getattr(scorer, "__name__", type(scorer).__name__), scorer)
    name = str(scorer).lower()
    if name in BASELINE_SCORERS:
        return NamedScorer(name, BASELINE_SCORERS[name])
    if name in _BUNDLED:
        return NamedScorer(name, GNNScorer.load(_BUNDLED[name]))
    if not Path(scorer).is_file():
        names = [*_BUNDLED, *BASELINE_SCORERS]
        hint = did_you_mean(name, names)
        raise InputError(
            f"The scorer '{scorer}' is not a file, nor one of {', '.join(names)}.{hint}"
        )
    return NamedScorer(Path(scorer).name, GNNScorer.load(scorer))


def starting_scorer(settings: ScorerSettings, seed: int) -> GNNScorer:
    features, edges, init = settings.features, not settings.no_edges, settings.init
    if init is None and edges and features == "curves":
        init = "bundled"
    elif features == "full" and str(init).lower() in ("gnn", "bundled"):
        message = "The bundled scorer reads no full features, so these start from `measured`."
        warnings.warn(message, stacklevel=2)
        init = None
    if init is None:
        with seeded(seed):
            return GNNScorer.untrained(features or "full", edges=edges)
    scorer = find_scorer(init).scorer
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
    return train_scorer(
        scorer,
        analyses,
        recipe,
        schedule,
        steps=settings.steps,
        checkpoint=checkpoint,
        on_epoch=on_epoch,
    )
