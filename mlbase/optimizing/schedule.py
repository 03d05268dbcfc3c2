"""Optimizers and learning rates."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from torch import nn, optim

from mlbase.errors import InputError
from mlbase.optimizing.soap import Soap

_STEP_POINTS = (0.3, 0.6, 0.8)
_STEP_FACTOR = 0.2
_WARM_UP = 0.15

MakesOptimizer = Callable[[Iterable[nn.Parameter], float], optim.Optimizer]
"""From the parameters and the rate."""
_OPTIMIZERS: dict[str, MakesOptimizer] = {
    "adam": optim.Adam,
    "sgd": partial(optim.SGD, momentum=0.9, weight_decay=5e-4, nesterov=True),
    "soap": Soap,
}


@dataclass(frozen=True)
class Schedule:
    """How long and how fast to train.

    `steps` multiplies the rate by 0.2 at 30%, 60% and 80% of the epochs. `one-cycle` rises to `lr`
    over the first 15% of the steps, then falls to zero along a cosine. It rises no faster
    than over `least_warm_up` steps, so a very short run stays below `lr`. Gradients are clipped to
    `largest_gradient`, by their joint norm. With `seconds`, training takes that long, in however
    many epochs.
    """

    epochs: int
    lr: float
    optimizer: Literal["adam", "sgd", "soap"] | MakesOptimizer = "sgd"
    decay: Literal["constant", "steps", "one-cycle"] = "one-cycle"
    mixed_precision: bool = False
    least_warm_up: int = 0
    largest_gradient: float | None = None
    seconds: float | None = None

    def __post_init__(self) -> None:
        if self.epochs < 1:
            raise InputError(f"Training needs at least 1 epoch, not {self.epochs}.")
        if not 0 < self.lr < math.inf:
            raise InputError(f"The learning rate must be above 0, not {self.lr}.")
        if self.seconds is not None and not (
            isinstance(self.seconds, int | float) and 0 < self.seconds < math.inf
        ):
            raise InputError(f"A time limit is a number of seconds above 0, not {self.seconds!r}.")

    def build_optimizer(self, parameters: Iterable[nn.Parameter]) -> optim.Optimizer:
        build = _OPTIMIZERS[self.optimizer] if isinstance(self.optimizer, str) else self.optimizer
        return build(parameters, self.lr)

    def rate(self, epoch: int, progress: float, steps: int = 0) -> float:
        """The learning rate in this epoch, when a fraction `progress` of all `steps` is done."""
        if self.decay == "constant":
            return self.lr
        if self.decay == "steps":
            done = progress if self.seconds else epoch / self.epochs
            drops = sum(done >= point for point in _STEP_POINTS)
            return self.lr * _STEP_FACTOR**drops
        rising = progress / max(_WARM_UP, self.least_warm_up / steps if steps else 0)
        falling = (1 + math.cos(math.pi * max(0, progress - _WARM_UP) / (1 - _WARM_UP))) / 2
        return self.lr * min(rising, falling)
