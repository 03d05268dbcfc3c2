"""The scale of scores: log(worth / price), up to a constant."""

from torch import Tensor

_WIDEST_LOGARITHM = 30


def floored(values: Tensor) -> Tensor:
    """A little above zero, which keeps dead channels' logarithms and ratios finite."""
    return values + 1e-6 * values.mean() + 1e-30


def floored_log(values: Tensor) -> Tensor:
    return floored(values).log()


def per_cost(information: Tensor, cost: Tensor) -> Tensor:
    """log(information / cost), shape (S,), centred on its median."""
    ratio = floored_log(information) - floored_log(cost)
    return ratio - ratio.median()


def worth_per_price(scores: Tensor) -> Tensor:
    """Scores are its logarithms, up to a constant."""
    centred = (scores - scores.median()).cpu().double()
    return centred.clamp(-_WIDEST_LOGARITHM, _WIDEST_LOGARITHM).exp()
