"""The operators that a saved program may name. Each only computes a value from its arguments.

Left out on purpose are those that read or write files (`from_file`, `save`), show memory that
nobody wrote (`empty`, `as_strided`, `resize_`), skip their bounds checks (`_unsafe_index`), or
write in place; and every operator of another library.
"""

import math
import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from graphs.ir import kinds
from graphs.ir.contractions import PRODUCTS
from graphs.ir.tracing.recurrences import Recurrence
from graphs.ir.tracing.spelling import copy_into, linear_t

_FILLS = ("zeros", "ones", "full", "rand", "randn")
_ATEN = {
    *(*kinds.CONVOLUTIONS, *kinds.TRANSPOSED_CONVOLUTIONS, *PRODUCTS, *kinds.ACTIVATIONS),
    *(*kinds.NORMS, *kinds.SOFTMAXES, *kinds.POOLS, *kinds.REDUCTIONS, *kinds.RESIZES),
    *(*kinds.RESHAPES, *kinds.COPIES, *kinds.REARRANGEMENTS, *kinds.UNTAGGED_POINTWISE),
    *(f"{pool}_with_indices" for pool in kinds.POOLS),
    *(f"{kind}_cell" for kind in kinds.RECURRENCES),
    *(form.format(fill) for fill in _FILLS for form in ("{}", "{}_like", "new_{}")),
    *("linear", "bilinear", "outer", "embedding", "embedding_bag", "scaled_dot_product_attention"),
    *("glu", "_weight_norm", "cosine_similarity", "linalg_norm", "grid_sampler", "one_hot"),
    *("arange", "linspace", "eye", "scalar_tensor", "meshgrid", "tril", "triu", "diagonal"),
    *("argmax", "argmin", "prod", "all", "any", "cumsum", "cumprod", "diff", "bucketize"),
    *("sort", "argsort", "topk", "nonzero", "masked_select", "masked_scatter", "isin"),
    *("index", "index_put", "index_select", "index_add", "index_copy", "gather"),
    *("scatter", "scatter_add", "scatter_reduce", "narrow", "flip", "repeat_interleave", "tile"),
    *("concat", "concatenate", "tensor_split", "movedim", "numpy_T", "mT", "view_as"),
    *(
        "max_unpool2d",
        "max_unpool3d",
        "unfold",
        "im2col",
        "col2im",
        "native_channel_shuffle",
        "__invert__",
        "__xor__",
    ),
    *("view_as_real", "view_as_complex", "polar", "fft_rfft", "fft_irfft", "fft_fft", "fft_ifft"),
    *("sym_size", "sym_numel", "item", "_local_scalar_dense"),
}
_ON_SIZES = (
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.truediv, operator.mod),
    *(operator.pow, operator.neg, operator.and_, operator.or_, operator.eq, operator.ne),
    *(operator.lt, operator.le, operator.gt, operator.ge, math.floor, math.ceil, math.trunc, round),
    *(torch.sym_max, torch.sym_min, torch.sym_int, torch.sym_float, torch.sym_not, torch.sym_ite),
)
_WITH_ZEROS: dict[Any, Any] = {
    torch.ops.aten.empty_like.default: torch.ops.aten.zeros_like.default,
    torch.ops.aten.new_empty.default: torch.ops.aten.new_zeros.default,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in _ON_SIZES},
    **{kind: Recurrence(kind) for kind in kinds.RECURRENCES},
    **{"getitem": operator.getitem, "copy": copy_into, "linear_t": linear_t},
}


def operator_named(name: str) -> Callable[..., Any] | None:
    """A function by its kind, or ATen's by `kind.overload`. None if it is not on the list."""
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    kind, _, overload = name.partition(".")
    if not overload or (kind if overload == "default" else name) not in _kernels():
        return None
    found = getattr(getattr(torch.ops.aten, kind), overload)
    is_listed = kind in _ATEN or torch.Tag.pointwise in found.tags
    return found if is_listed and not found._schema.is_mutable else None


def name_of(function: Callable[..., Any]) -> str | None:
    """The reverse of `operator_named`. Zeros stand for values that are left unset."""
    function = _WITH_ZEROS.get(function, function)
    own = (name for name, listed in _FUNCTIONS.items() if listed == function)
    name = next(own, getattr(function, "__name__", ""))
    return name if operator_named(name) == function else None


@cache
def _kernels() -> set[str]:
    """`torch.ops.aten` also has TorchScript's builtins, which are no kernels."""
    names = torch._C._dispatch_get_all_op_names()
    return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}
