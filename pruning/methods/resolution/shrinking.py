"""The hook that shrinks a module's images."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only


@dataclass(frozen=True)
class Shrinking:
    """Takes images (N, C, H, W) to the fractions `height` and `width`: (numerator, denominator)."""

    height: tuple[int, int]
    width: tuple[int, int]

    def __call__(self, _: nn.Module, args: Any, kwargs: Any) -> Any:
        return tree_map_only(Tensor, self._shrunk, (args, kwargs))

    def _shrunk(self, x: Tensor) -> Tensor:
        if not is_image(x):
            return x
        sides = zip(x.shape[2:], (self.height, self.width), strict=True)
        smaller = [side * new // old for side, (new, old) in sides]
        return F.interpolate(x, smaller, mode="bilinear")


def is_image(x: Tensor) -> bool:
    return x.ndim == 4 and x.is_floating_point()


def put_shrinking(model: nn.Module, shrinking: Shrinking) -> None:
    model.register_forward_pre_hook(shrinking, with_kwargs=True)


def shrinkings_in(model: nn.Module) -> list[tuple[str, Shrinking]]:
    """With the name of the module that has each."""
    hooks = ((n, x) for n, part in model.named_modules() for x in part._forward_pre_hooks.values())
    return [(name, hook) for name, hook in hooks if isinstance(hook, Shrinking)]
