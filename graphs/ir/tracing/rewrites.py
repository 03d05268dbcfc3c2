"""Calls that are traced as simpler ones, which can be counted, cut, quantized and exported."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphs.ir.tracing.recurrences import rewritten_sequences

GROUPED_PRODUCTS = ("_grouped_mm", "grouped_mm_fallback")
GROUPED_MULTIPLE = 8
"""Their kernels need rows of a multiple of 16 bytes, also in half precision."""

Rewrite = Callable[[str, Any, dict[str, Any]], Any]


def rewritten(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of the simpler calls, or None if the function `name` stays."""
    name = name.partition(".")[0]
    if name in GROUPED_PRODUCTS:
        return _grouped_product(*args, **kwargs)
    if name == "linspace":
        return _evenly_spaced(*args, **kwargs)
    if name == "histc":
        return _histogram(*args, **kwargs)
    reductions: dict[str, Any] = {"scatter_reduce": _scatter_mean, "index_reduce": _index_reduce}
    if (rewrite := reductions.get(name.rstrip("_"))) is None:
        return rewritten_sequences(name, args)
    result = rewrite(*args, **kwargs)
    return args[0].copy_(result) if result is not None and name.endswith("_") else result


def _grouped_product(
    x: Tensor, weights: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Tensor | None:
    """Rows (M, K), sorted by expert, times a matrix (K, N) for each. A group ends at `offs`."""
    if offs is None or bias is not None or out_dtype or (x.ndim, weights.ndim) != (2, 3):
        return None
    rows = torch.arange(x.shape[0], device=x.device)
    expert_of = (rows[:, None] >= offs[:-1]).long().sum(1)
    parts = [
        x.index_select(0, (expert_of == expert).nonzero()[:, 0]) @ weights[expert]
        for expert in range(weights.shape[0])
    ]
    # This tells the trace that they have M rows in all.
    return torch.cat(parts).index_select(0, rows)


def _evenly_spaced(start: Any, end: Any, steps: Any, **options: Any) -> Tensor | None:
    """torch's own fixes the number of steps, and so the size that it was read from."""
    if not isinstance(steps, torch.SymInt):
        return None
    places = torch.arange(steps, dtype=torch.float32, device=options.get("device"))
    values = start + places * (end - start) / places[-1].clamp_min(1)
    return values.to(options.get("dtype") or torch.float32)


def _histogram(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor | None:
    if not min < max:
        return None
    values = input.reshape(-1, 1)
    bin_of = ((values - min) * bins / (max - min)).floor().clamp(max=bins - 1)
    hits = (bin_of == torch.arange(bins, device=input.device)) & (values <= max)
    return hits.to(input.dtype).sum(0, dtype=input.dtype)


def _scatter_mean(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor | None:
    """ONNX has no such reduction, and the exporter writes another."""
    if reduce != "mean":
        return None
    zeros = torch.zeros_like(input)
    counts = zeros.scatter_add(dim, index, torch.ones_like(src))
    totals = (input if include_self else zeros).scatter_add(dim, index, src)
    rounding = None if input.is_floating_point() else "floor"
    means = totals.div(counts + 1 if include_self else counts.clamp_min(1), rounding_mode=rounding)
    return means if include_self else torch.where(counts > 0, means, input)


def _index_reduce(
    input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **options: Any
) -> Tensor:
    shape = [-1 if axis == dim % source.ndim else 1 for axis in range(source.ndim)]
    args: Any = (dim, index.long().view(shape).expand_as(source), source, reduce)
    means = _scatter_mean(input, *args, **options)
    return input.scatter_reduce(*args, **options) if means is None else means
