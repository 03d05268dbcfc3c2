"""Budgets, choosing channels from scores, gates, surgery, refit and retraining."""

from pruning.recovery.held_out import (
    Without,
    all_fingerprints,
    among,
    choose_held_out,
    fingerprints,
)
from pruning.recovery.normal_equations import NormalEquations
from pruning.recovery.patches import input_rows, most_rows, random_places
from pruning.recovery.refitting import refit
from pruning.recovery.training.judge import Judge, Verdict
from pruning.recovery.training.retraining import retrain, retraining_schedule, seconds_per_epoch
from pruning.removal.branches import interior_sets
from pruning.removal.layers import LayerRemoval, find_layer_removals
from pruning.removal.protection import LayerRatios
from pruning.removal.surgery import cut, replace_tensors
from pruning.search.analysis import Analysis, analyse
from pruning.search.budget import Budget, Cost, UnreachableBudget
from pruning.search.budget_kinds import (
    ChannelBudget,
    DropBudget,
    EnergyBudget,
    LatencyBudget,
    MacBudget,
    ParameterBudget,
)
from pruning.search.choice import Choice, check_scores, choose, cut_to_limit, unreachable
from pruning.search.cutting import LayerCut, PruningReport, TrialCuts, prune_by
from pruning.search.damage import with_measured_damage
from pruning.search.instruments import Instruments
from pruning.search.measured import energy_terms
from pruning.search.planning import Planner, WidthRules, prune_to
from pruning.search.scorers import BASELINE_SCORERS, Scorer
from pruning.stubs import Stub, put_stubs, stubs_in

# `gnnprune/former_names.py` lists these.
Cut, Shape = PruningReport, WidthRules

__all__ = [
    "BASELINE_SCORERS",
    "Analysis",
    "Budget",
    "ChannelBudget",
    "Choice",
    "Cost",
    "Cut",
    "DropBudget",
    "EnergyBudget",
    "Instruments",
    "Judge",
    "LatencyBudget",
    "LayerCut",
    "LayerRatios",
    "LayerRemoval",
    "MacBudget",
    "NormalEquations",
    "ParameterBudget",
    "Planner",
    "PruningReport",
    "Scorer",
    "Shape",
    "Stub",
    "TrialCuts",
    "UnreachableBudget",
    "Verdict",
    "WidthRules",
    "Without",
    "all_fingerprints",
    "among",
    "analyse",
    "check_scores",
    "choose",
    "choose_held_out",
    "cut",
    "cut_to_limit",
    "energy_terms",
    "find_layer_removals",
    "fingerprints",
    "input_rows",
    "interior_sets",
    "most_rows",
    "prune_by",
    "prune_to",
    "put_stubs",
    "random_places",
    "refit",
    "replace_tensors",
    "retrain",
    "retraining_schedule",
    "seconds_per_epoch",
    "stubs_in",
    "unreachable",
    "with_measured_damage",
]
