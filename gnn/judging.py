"""Judging a scorer by a real cut and refit, on samples that its training leaves out.

Training sees the gated network before refit, and refit repairs some cuts far better than others.
"""

from torch import Tensor

from graphs.channels.coupling import spread
from mlbase.data.sampling import first_samples
from pruning.methods.channels.analysis import Analysis
from pruning.methods.channels.edits import RemoveChannels
from pruning.search.choice import cut_to_limit

_KEPT_MACS = 0.5
_MOST_JUDGED = 128


class CutJudge:
    """For one network. The cuts are judged on other samples than those for `training`."""

    def __init__(self, analysis: Analysis) -> None:
        self.analysis, samples = analysis, sum(map(len, analysis.sample))
        count = min(_MOST_JUDGED, max(1, samples // 4))
        if analysis.program.fixed_batch:
            # No batch may be cut short.
            count = len(analysis.sample[0]) * max(1, count // len(analysis.sample[0]))
        self.training = first_samples(analysis.sample, samples - count or samples)
        self._trials = analysis.trials(count)

    def distance(self, scores: Tensor) -> float:
        """What the cut by these scores (S,) leaves, at half the MACs."""
        return self._trials.distance([self._cut(scores)])

    def widths(self, scores: Tensor) -> dict[str, int]:
        """How many channels each layer that can be cut keeps in that cut."""
        kept, writers = self._cut(scores).kept, self.analysis.coupling.writers
        return {x.layer: int(spread(kept, x.sets, True).sum()) for x in writers if x.is_prunable}

    def _cut(self, scores: Tensor) -> RemoveChannels:
        coupling, cost = self.analysis.coupling, self.analysis.cost("macs")
        return RemoveChannels(
            coupling, cut_to_limit(scores, coupling, cost, _KEPT_MACS * cost.total)
        )
