"""Budgets, choosing channels from scores, gates, surgery, refit and retraining."""

from pruning.analysis import Analysis, analyse
from pruning.budget import Budget, Cost, UnreachableBudget
from pruning.choice import check_reachable, choose, cut_to_limit
from pruning.patches import input_rows, random_places
from pruning.pipeline import Cut, LayerCut, prune_to
from pruning.protection import LayerRatios
from pruning.refitting import refit
from pruning.retraining import retrain, seconds_per_epoch
from pruning.scorers import BASELINE_SCORERS, Scorer
from pruning.surgery import cut, replace_tensors

__all__ = [
    "BASELINE_SCORERS",
    "Analysis",
    "Budget",
    "Cost",
    "Cut",
    "LayerCut",
    "LayerRatios",
    "Scorer",
    "UnreachableBudget",
    "analyse",
    "check_reachable",
    "choose",
    "cut",
    "cut_to_limit",
    "input_rows",
    "prune_to",
    "random_places",
    "refit",
    "replace_tensors",
    "retrain",
    "seconds_per_epoch",
]
