"""Budgets, choosing channels from scores, gates, surgery, refit and retraining."""

from pruning.analysis import Analysis, analyse
from pruning.budget import Budget, Cost, UnreachableBudget
from pruning.choice import Choice, choose, cut_to_limit
from pruning.measured import energy_terms
from pruning.patches import input_rows, most_rows, random_places
from pruning.pipeline import Cut, LayerCut, prune_by
from pruning.planning import Planner, Shape, prune_to
from pruning.protection import LayerRatios
from pruning.refitting import refit
from pruning.retraining import retrain, seconds_per_epoch
from pruning.scorers import BASELINE_SCORERS, Scorer
from pruning.stubs import Stub, put_stubs, stubs_in
from pruning.surgery import cut, replace_tensors

__all__ = [
    "BASELINE_SCORERS",
    "Analysis",
    "Budget",
    "Choice",
    "Cost",
    "Cut",
    "LayerCut",
    "LayerRatios",
    "Planner",
    "Scorer",
    "Shape",
    "Stub",
    "UnreachableBudget",
    "analyse",
    "choose",
    "cut",
    "cut_to_limit",
    "energy_terms",
    "input_rows",
    "most_rows",
    "prune_by",
    "prune_to",
    "put_stubs",
    "random_places",
    "refit",
    "replace_tensors",
    "retrain",
    "seconds_per_epoch",
    "stubs_in",
]
