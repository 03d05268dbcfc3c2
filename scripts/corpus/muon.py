"""Muon (Jordan et al., 2024): momentum whose singular values are all set to about 1.

`torch.optim.Muon` takes no convolutions, and works in bfloat16, which many CPUs only emulate.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn, optim

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 4
_MOMENTUM = 0.9
_SQUARE_DECAY = 0.99
_VECTOR_RATE = 0.3
_TINY = 1e-20


def orthogonalise(matrix: Tensor) -> Tensor:
    """About U V^T, where `matrix` (M, N) is U S V^T."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    a, b, c = _NEWTON_SCHULZ
    x = matrix / matrix.norm().clamp_min(_TINY)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(optim.Optimizer):
    """Each step turns a weight by about `lr` radians and keeps its norm, so one rate suits every
    scale. Biases and the scales of norms take Adam's steps."""

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float) -> None:
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, group["lr"])

    def _update(self, parameter: Tensor, gradient: Tensor, lr: float) -> None:
        state = self.state[parameter]
        if not state:
            state["momentum"] = gradient.clone()
            if parameter.ndim < 2:
                state["square"] = gradient.square()
        ahead = gradient.lerp(state["momentum"].lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM)
        if parameter.ndim < 2:
            square = state["square"].lerp_(gradient.square(), 1 - _SQUARE_DECAY)
            parameter.addcdiv_(ahead, square.sqrt().clamp_min(_TINY), value=-_VECTOR_RATE * lr)
            return
        direction = orthogonalise(ahead.flatten(1)).view(parameter.shape)
        size = parameter.norm()
        parameter.sub_(direction * (lr * size / direction.norm().clamp_min(_TINY)))
        parameter.mul_(size / parameter.norm().clamp_min(_TINY))
