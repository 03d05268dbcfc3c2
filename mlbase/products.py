"""The matrix products that calibration spends its time in."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Below this many MACs, preparing oneDNN's kernel for a new shape takes longer than it saves.
_LEAST_MACS = 2**26
_NARROWEST_HALVED = 512
# oneDNN keeps a kernel for each shape, which splits up the heap. So rows come in whole runs.
_ROWS_IN_A_RUN = 256
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x W^T + b, for x (..., d) and W (k, d).

    With AVX-512, large ones go to oneDNN. torch's default library leaves those registers unused on
    AMD's processors, and takes twice as long there.
    """
    operands = [x, weight] if bias is None else [x, weight, bias]
    if (
        weight.ndim == 2
        and x.numel() * len(weight) >= _LEAST_MACS
        and (bias is None or bias.shape == weight.shape[:1])
        and all(map(_suits_onednn, operands))
    ):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


class FastLinear(TorchFunctionMode):
    """Within it, a module's own linear layers go by `linear`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return linear(*args) if func is F.linear and not kwargs else func(*args, **(kwargs or {}))


def gram(x: Tensor) -> Tensor:
    """X^T X (..., d, d). It is symmetric, so by halves it takes little more than half the work."""

    def halved(rows: Tensor) -> Tensor:
        if rows.shape[-2] < _NARROWEST_HALVED:
            return _by_rows(rows, rows)
        top, bottom = rows.chunk(2, -2)
        corner = _by_rows(top, bottom)
        blocks = [halved(top), corner], [corner.mT, halved(bottom)]
        return torch.cat([torch.cat(row, -1) for row in blocks], -2)

    if not _suits_onednn(x):
        return halved(x.mT)
    return halved(F.pad(x, (0, 0, 0, -x.shape[-2] % _ROWS_IN_A_RUN)).mT.contiguous())


def columns(x: Tensor, indices: Tensor) -> Tensor:
    """`x[..., indices]`, several times faster."""
    rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    return rows.index_select(1, indices.to(x.device)).view(*x.shape[:-1], len(indices))


def masked_columns(x: Tensor, mask: Tensor) -> Tensor:
    return x if mask.all() else columns(x, mask.nonzero().flatten())


def _by_rows(a: Tensor, b: Tensor) -> Tensor:
    if a.shape[:-2].numel() > 1:
        return a @ b.mT
    return linear(a, b.reshape(b.shape[-2:]))


def _suits_onednn(x: Tensor) -> bool:
    is_plain = type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided
    needs_gradient = x.requires_grad and torch.is_grad_enabled()
    is_there = (
        _HAS_AVX512
        and not torch.is_autocast_enabled("cpu")
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
    )
    return is_plain and is_there and x.is_cpu and x.dtype == torch.float32 and not needs_gradient
