"""MACs as a module really spends them, counted at its kernels and without any capture."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from mlbase.batches import Batch
from mlbase.devices import seeded
from mlbase.modules import clone, feed_copy


def _attention(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> int:
    return query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _recurrence(x: Tensor, weights: Iterable[Tensor]) -> int:
    return x.shape[:-1].numel() * sum(weight.numel() for weight in weights if weight.ndim == 2)


def _grouped(x: Tensor, weights: Tensor, *_: Any) -> int:
    return x.numel() * weights.shape[-1]


# The kernels that torch's own counter has no formula for.
_FORMULAS: dict[str, Callable[..., int]] = {
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "mkldnn_rnn_layer": lambda x, first, second, *_: _recurrence(x, (first, second)),
    "_cudnn_rnn": lambda x, weights, *_: _recurrence(x, weights),
    "_grouped_mm": _grouped,
    "grouped_mm_fallback": _grouped,
    "_trilinear": lambda x, weight, *_: x.shape[:-1].numel() * weight.numel(),
}


class _Kernels(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.macs = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, kernel = func(*args, **(kwargs or {})), func.overloadpacket
        if kernel.__name__ in _FORMULAS:
            self.macs += _FORMULAS[kernel.__name__](*args)
        elif kernel in flop_registry:
            self.macs += flop_registry[kernel](*args, **(kwargs or {}), out_val=result) // 2
        return result


class NoFastPaths(TorchFunctionMode):
    """Attention's fast path hides its products, and gives zeros at padding. It stands aside for
    any mode of this thread."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


@torch.no_grad()
def real_macs(model: nn.Module, batch: Batch) -> int:
    """For the whole batch."""
    stand_in = clone(model, share_tensors=True)
    with seeded(0), NoFastPaths(), _Kernels() as kernels:
        feed_copy(stand_in, batch)
    return kernels.macs
