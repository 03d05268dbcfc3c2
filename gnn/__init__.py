"""The graph neural network that scores channels, its loss and its training."""

from gnn.forecast import Forecast
from gnn.loss import LossRecipe, ScorerLoss, temper, temperature_at
from gnn.network import GNNPrunningNet
from gnn.scorer import GNNScorer
from gnn.training import train_scorer

__all__ = [
    "Forecast",
    "GNNPrunningNet",
    "GNNScorer",
    "LossRecipe",
    "ScorerLoss",
    "temper",
    "temperature_at",
    "train_scorer",
]
