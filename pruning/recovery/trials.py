"""What some edits cost, judged after a quick refit."""

from collections.abc import Sequence
from dataclasses import dataclass

from graphs.ir.program import Op
from pruning.core.calibration import Calibration
from pruning.core.edits import Edit
from pruning.core.evaluator import Evaluator
from pruning.recovery.refitting import expect_refit, refit


@dataclass(frozen=True)
class Trials:
    """Edits that are real but for the surgery. The `layers` are refitted on the samples of
    `fitted`, and the `evaluator` judges on others."""

    fitted: Calibration
    evaluator: Evaluator
    layers: Sequence[Op]

    @classmethod
    def on(cls, calibration: Calibration, samples: int, layers: Sequence[Op]) -> "Trials":
        """With at most so many samples for each purpose."""
        expect_refit(fitted := calibration.first(samples), layers)
        return cls(fitted, Evaluator(calibration.last(samples)), layers)

    def distance(self, edits: Sequence[Edit]) -> float:
        return self.evaluator.distance(refit(self.fitted, edits, self.layers))
