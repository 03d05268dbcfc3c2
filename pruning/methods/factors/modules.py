"""What takes a factored layer's place in the user's module."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from mlbase.errors import InputError
from mlbase.modules import own_attributes

_CONVOLUTIONS: dict[int, Any] = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
FACTORABLE = (nn.Linear, *_CONVOLUTIONS.values())


class Factors(nn.Sequential):
    """A convolution as 1x1, depthwise and 1x1, or a matrix as two thin ones, with no activation
    between them. It keeps the layer's plain attributes, which the code around it may read."""


def _blank(layer: Any, rank: int) -> Factors:
    """Its weights are left unset."""
    options = {"device": layer.weight.device, "dtype": layer.weight.dtype}
    outputs, inputs, *kernel = layer.weight.shape
    kind = _CONVOLUTIONS[len(kernel)] if kernel else nn.Linear

    def stage(*sizes: Any, bias: bool = False, **others: Any) -> nn.Module:
        return nn.utils.skip_init(kind, *sizes, bias=bias, **others, **options)

    point = (1,) * bool(kernel)
    geometry = (kernel, layer.stride, layer.padding, layer.dilation) if kernel else ()
    if max(kernel, default=1) > 1:
        front = [stage(inputs, rank, *point), stage(rank, rank, *geometry, groups=rank)]
    else:
        front = [stage(inputs, rank, *geometry)]
    factors = Factors(*front, stage(rank, outputs, *point, bias=layer.bias is not None))
    vars(factors).update(own_attributes(layer))
    return factors.train(layer.training).requires_grad_(layer.weight.requires_grad)


def put_factors(model: nn.Module, ranks: Iterable[tuple[str, int]]) -> None:
    """In place, by the layers' names."""
    for name, rank in ranks:
        if not isinstance(layer := model.get_submodule(name), FACTORABLE):
            raise InputError(f"{name} is a {type(layer).__name__}, which has no factors.")
        model.set_submodule(name, _blank(layer, rank))


def factors_in(model: nn.Module) -> list[str]:
    """A layer comes before any of its own factors that were factored again."""
    return [name for name, part in model.named_modules() if isinstance(part, Factors)]
