"""The damage that a scorer of `curves` foresees for a whole cut."""

from dataclasses import dataclass

from torch import Tensor

from pruning.core.scores import floored_log
from pruning.methods.channels.analysis import Analysis
from pruning.search.choice import cut_to_limit


@dataclass(frozen=True)
class Forecast:
    """From the scorer's `scores` (S,), for budgets of this `kind`."""

    analysis: Analysis
    scores: Tensor
    kind: str = "macs"

    def __call__(self, kept: float) -> float:
        """The task's distance after refit, where this fraction of the cost stays."""
        cost, price = self.analysis.cost(self.kind), self.analysis.price(self.kind)
        stays = cut_to_limit(self.scores, self.analysis.coupling, cost, kept * cost.total)
        return float((self.scores + floored_log(price))[~stays].exp().sum())
