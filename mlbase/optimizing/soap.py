"""Adam in the eigenbasis of each weight's gradients (SOAP: Vyas et al., 2024), with no set rate.

A layer's inputs are strongly correlated, so plain Adam spends its steps on a few directions.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn, optim

from mlbase.products import linear

_MOMENTUM, _SQUARE_DECAY, _COVARIANCE_DECAY = 0.9, 0.99, 0.97
_WIDEST_ROTATED = 1024
_STEPS_PER_BASIS = 32
_LARGEST_STEP = 0.05
# A tensor that is nearly zero must be able to move too.
_LEAST_WEIGHT_SIZE, _LEAST_VECTOR_SIZE = 1e-3, 0.1
_TINY = 1e-30

State = dict[str, Tensor]


class Soap(optim.Optimizer):
    """A tensor with root mean square s moves by r s m / sqrt(v), with m and v Adam's moments.

    The noise of such steps adds about r/4 sum(s sqrt(v)) to the loss L. So r is Polyak's rate,
    lr L / sum(s sqrt(v)), which keeps that a fixed share of L in a network of any size or damage.
    `step` takes a closure that gives L, the part of the loss that training could remove.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float) -> None:
        super().__init__(parameters, {"lr": lr, "peak": lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        [group], loss = self.param_groups, closure()
        moved = [parameter for parameter in group["params"] if parameter.grad is not None]
        if not moved:
            return loss
        noise = sum(self._turn_gradient(parameter, loss) for parameter in moved)
        state = self.state[moved[0]]
        mean_loss = state["loss"] / (1 - _SQUARE_DECAY ** float(state["step"]))
        rate = float(mean_loss / (noise + _TINY))
        rate = group["lr"] * min(rate, _LARGEST_STEP / group["peak"])
        for parameter in moved:
            parameter.addcmul_(parameter.grad, self.state[parameter]["size"], value=-rate)
        return loss

    def _turn_gradient(self, parameter: Tensor, loss: float) -> Tensor:
        """Put m / sqrt(v) in the gradient's place, and return sum(s sqrt(v))."""
        assert parameter.grad is not None
        gradient = parameter.grad.flatten(2) if parameter.ndim > 2 else parameter.grad
        gradient = gradient.contiguous()
        state = self.state[parameter]
        if not state:
            state.update(_first_state(parameter, gradient))
        step = int(state["step"].add_(1))
        state["loss"].mul_(_SQUARE_DECAY).add_((1 - _SQUARE_DECAY) * loss)
        for axis in _rotated_axes(gradient):
            _follow_basis(state, gradient, axis, step)
            gradient = _along(axis, gradient, state[f"basis{axis}"])
        state["momentum"].lerp_(gradient, 1 - _MOMENTUM)
        state["square"].lerp_(gradient.square(), 1 - _SQUARE_DECAY)
        deviation = (state["square"] / (1 - _SQUARE_DECAY**step)).sqrt_()
        noise = state["size"] * deviation.sum()
        direction = state["momentum"] / deviation.mul_(1 - _MOMENTUM**step).add_(1e-12)
        for axis in _rotated_axes(gradient):
            direction = _along(axis, direction, state[f"basis{axis}"].T)
        parameter.grad.copy_(direction.reshape(parameter.shape))
        return noise


def _first_state(parameter: Tensor, gradient: Tensor) -> State:
    least = _LEAST_WEIGHT_SIZE if parameter.ndim > 1 else _LEAST_VECTOR_SIZE
    state = {
        "step": torch.zeros(()),
        "loss": gradient.new_zeros(()),
        "size": parameter.square().mean().sqrt().clamp_min(least),
        "momentum": torch.zeros_like(gradient),
        "square": torch.zeros_like(gradient),
    }
    for axis in _rotated_axes(gradient):
        state[f"basis{axis}"] = torch.eye(gradient.shape[axis]).to(gradient)
        state[f"covariance{axis}"] = torch.zeros_like(state[f"basis{axis}"])
    return state


def _rotated_axes(gradient: Tensor) -> list[int]:
    """Of (outputs, inputs, kernel), the last two. Rotating the outputs too gains nothing."""
    return [a for a in range(1, gradient.ndim) if 1 < gradient.shape[a] <= _WIDEST_ROTATED]


def _follow_basis(state: State, gradient: Tensor, axis: int, step: int) -> None:
    """The basis changes at steps 1, 2, 4, ... and then seldom. The moments are carried over."""
    covariance = state[f"covariance{axis}"]
    if step < _STEPS_PER_BASIS / 4 or step % 2 == 0:
        rows = gradient.movedim(axis, 0).flatten(1)
        covariance.mul_(_COVARIANCE_DECAY).add_(linear(rows, rows))
    if step.bit_count() == 1 or step % _STEPS_PER_BASIS == 0:
        scaled = covariance / covariance.trace().clamp_min(_TINY)
        # Distinct values on the diagonal let the solver converge where many channels are dead.
        scaled.diagonal().add_(torch.linspace(1e-8, 2e-8, len(scaled)).to(scaled))
        basis = torch.linalg.eigh(scaled).eigenvectors.contiguous()
        change, state[f"basis{axis}"] = state[f"basis{axis}"].T @ basis, basis
        state["momentum"] = _along(axis, state["momentum"], change).contiguous()
        state["square"] = _along(axis, state["square"], change.square()).contiguous()


def _along(axis: int, tensor: Tensor, matrix: Tensor) -> Tensor:
    return linear(tensor.movedim(axis, -1).contiguous(), matrix.T).movedim(-1, axis)
