"""The quantized program in the operators that ONNX Runtime has integer kernels for.

Static scales throughout need little of this: the runtime fuses their QuantizeLinear and
DequantizeLinear. It also rounds what stands beside those, unless it is kept from doing so.
"""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.onnx.ops import symbolic, symbolic_multi_out

from graphs.ir.branches import is_residual
from graphs.ir.generation.operators import as_bias
from graphs.ir.kinds import MATRIX_PRODUCTS
from graphs.ir.layers import weight_layout
from graphs.ir.program import Op, Program, Ref
from quant.network.grids import block_size, dequantize, in_blocks, quantize, row_steps
from quant.network.layers import LOOK_UPS, NIBBLE_BITS
from quant.network.placement import PER_ROW, STATIC, WHOLE_BATCH, Plan

# MatMulNBits then rounds its input to int8, block by block.
_INTEGER_ACCURACY = 4
# Half of int32, which leaves the rest for the products.
_LARGEST_BIAS = 2**30
# The zero point of a row's codes. The runtime's fast kernels take unsigned ones.
_MIDDLE_CODE = 128


def lower(program: Program, plan: Plan) -> Program:
    """It can be exported, and not run. A weight with blocks of scales is stored as `w:packed`."""
    ops: dict[str, Op] = {}
    tensors = _with_room_for_biases(program, plan)

    def stored(weight: Op) -> tuple[Ref, Ref, int | None]:
        """The codes, the scales, and if there are blocks the bits that a code takes."""
        codes, scale, axis = weight.args
        if tensors[scale.name].ndim == 1:
            return codes, scale, None
        width = NIBBLE_BITS if plan.weight_bits[weight.name] <= NIBBLE_BITS else 8
        if (name := f"{weight.name}:packed") not in tensors:
            rows = tensors[codes.name].movedim(axis, 0)
            tensors[name] = _pack(rows, tensors[scale.name].shape[1], width)
        return Ref(name), scale, width

    def look_up(op: Op, table: Op) -> Op:
        # TensorRT gathers only from a dequantized table. Scales on axis 1 belong to the columns.
        if plan.symmetric or table.args[2]:
            return op
        args = (op.args[1], *stored(table), program.examples[table.name].shape[1])
        if op.kind == "embedding":
            return replace(op, target=_look_up, args=args, kwargs={})
        rows = ops[f"{op.name}:rows"] = Op(f"{op.name}:rows", "embedding", _look_up, args)
        bags = (Ref(rows.name), op.args[1], op.argument("padding_idx"), *op.args[2:8])
        return replace(op, target=_bags_of_rows, args=bags)

    def product(op: Op, weight: Op) -> Op:
        (codes, scale, width), scales = stored(weight), plan.own_inputs.get(op.name)
        source, bias = program.op(op.args[0].name).args[0] if scales else op.args[0], op.args[2]
        if weight.args[2] != int(op.kind == "linear_t"):  # As above, for a weight used both ways.
            return op
        # For 8-bit blocks and a float input, that kernel would dequantize them at every call.
        if width and (scales or width == NIBBLE_BITS):
            args = (source, codes, scale, bias, width, _INTEGER_ACCURACY if scales else 0)
            return replace(op, target=_block_product, args=args)
        if not (scales and needs_the_runtime):
            return op
        rounding, name = program.op(op.args[0].name), f"{source.name}:{scales}:codes"
        ops.setdefault(name, Op(name, "quantize", _CODES[scales], rounding.args[:3]))
        return replace(op, target=_integer_product, args=(Ref(name), codes, scale, bias, op.kind))

    def attention(op: Op) -> Op:
        query, key, value, mask = op.args[:4]
        if mask and program.example(mask).dtype == torch.bool:
            name = f"{mask.name}:bias"
            mask = Ref(ops.setdefault(name, Op(name, "where", as_bias, (mask,))).name)
        args = (query, key, value, mask, op.argument("is_causal"), op.argument("scale"))
        return replace(op, target=_fused_attention, args=args, kwargs={})

    def is_rounded(value: Ref) -> bool:
        return getattr(program.producer(value.name), "kind", None) == "quantize"

    def meets_integers(weight: str) -> bool:
        products = (op for op in program.users[weight] if weight_layout(op, program))
        return any(is_rounded(op.args[0]) for op in products)

    # Any other file keeps to standard operators, which other runtimes open.
    needs_the_runtime = plan.fused or bool(set(plan.own_inputs.values()) - {STATIC})
    for op in program.ops:
        if op.name in plan.weight_bits and not (plan.symmetric or meets_integers(op.name)):
            op = replace(op, target=_widened)
        elif weight_layout(op, program) and op.args[1].name not in plan.weight_bits:
            if is_rounded(op.args[0]) and not plan.symmetric:
                name = f"{op.args[0].name}:apart"
                ops.setdefault(name, Op(name, "alias", _sum, op.args[:1]))
                op = op.with_argument(0, Ref(name))
        elif op.kind in LOOK_UPS and op.args[0].name in plan.weight_bits:
            op = look_up(op, program.op(op.args[0].name))
        elif op.kind in MATRIX_PRODUCTS and op.args[1].name in plan.weight_bits:
            op = product(op, program.op(op.args[1].name))
        elif needs_the_runtime and _is_plain_attention(op, program):
            op = attention(op)
        elif needs_the_runtime and _feeds_a_norm(op, program):
            op = replace(op, target=_sum, args=op.args[:2], kwargs={})
        ops[op.name] = op
    return replace(program, tensors=tensors).with_ops(ops.values())


def _with_room_for_biases(program: Program, plan: Plan) -> dict[str, Tensor]:
    """The tensors. A runtime holds a bias as an int32, in steps of the input's scale times the
    weights'. A filter that is all but zero would overflow that, so it gets a coarser scale."""
    tensors = dict(program.tensors)
    for op in program.ops:
        if not (weight_layout(op, program) and op.args[1].name in plan.weight_bits and op.args[2]):
            continue
        rounding = program.producer(op.args[0].name)
        codes, scale, axis = program.op(op.args[1].name).args
        bias, old = tensors.get(op.args[2].name), tensors[scale.name]
        if (
            rounding
            and rounding.target is quantize
            and bias is not None
            and bias.shape == old.shape
        ):
            new = old.maximum(bias.abs() / tensors[rounding.args[1].name] / _LARGEST_BIAS)
            if not torch.equal(new, old):
                rounded = dequantize(tensors[codes.name], old / new, axis).round().to(torch.int8)
                tensors |= {scale.name: new, codes.name: rounded}
    return tensors


def _pack(rows: Tensor, blocks: int, width: int) -> Tensor:
    """Codes (k, d) as unsigned bytes (k, blocks, bytes). The low nibble comes first."""
    codes = in_blocks(rows, block_size(rows.shape[1], blocks))
    unsigned = codes.to(torch.int16).add_(2 ** (width - 1)).to(torch.uint8)
    return unsigned if width == 8 else unsigned[..., ::2] | unsigned[..., 1::2] << NIBBLE_BITS


def _look_up(ids: Tensor, codes: Tensor, scale: Tensor, width: int | None, columns: int) -> Tensor:
    """Only the rows that are asked for become floats."""

    def rows_of(table: Tensor) -> Tensor:
        shape = (*ids.shape, *table.shape[1:])
        return symbolic("Gather", (table, ids), dtype=table.dtype, shape=shape)

    rows = rows_of(codes).float()
    if width == NIBBLE_BITS:
        high = (rows / 2**width).floor()
        rows = torch.stack([rows - high * 2**width, high], -1).flatten(-2)
    if width is None:
        return rows * rows_of(scale).unsqueeze(-1)
    return ((rows - 2 ** (width - 1)) * rows_of(scale).unsqueeze(-1)).flatten(-2)[..., :columns]


def _bags_of_rows(rows: Tensor, ids: Tensor, padding: int | None, *options: Any) -> Any:
    """`embedding_bag` over the rows (n, C) that the ids (n,) looked up."""
    places = torch.arange(ids.shape[0], device=ids.device)
    if padding is not None:
        # Every padding id reads one more row, which goes first.
        rows, places = F.pad(rows, (0, 0, 1, 0)), (places + 1).masked_fill(ids == padding, 0)
    first = None if padding is None else 0
    return torch.ops.aten.embedding_bag.padding_idx(rows, places, *options, first)


def _widened(codes: Tensor, scale: Tensor, axis: int) -> Tensor:
    """A weight that multiplies floats. With no zero point, the export makes it a constant that the
    runtime computes as it loads."""
    if scale.ndim == 2:
        return dequantize(codes, scale, axis)
    attributes: dict[str, Any] = {"axis": axis}
    return symbolic(
        "DequantizeLinear", (codes, scale), attributes, dtype=scale.dtype, shape=codes.shape
    )


def _static_codes(x: Tensor, step: Tensor, zero_point: Tensor) -> Any:
    codes = symbolic("QuantizeLinear", (x, step, zero_point), dtype=torch.uint8, shape=x.shape)
    return codes, step, zero_point


def _row_codes(x: Tensor) -> Any:
    steps, middle = row_steps(x), torch.tensor(_MIDDLE_CODE, dtype=torch.uint8)
    return _static_codes(x / steps, torch.tensor(1.0), middle)[0], steps, middle


def _batch_codes(x: Tensor) -> Any:
    dtypes = (torch.uint8, x.dtype, torch.uint8)
    return symbolic_multi_out(
        "DynamicQuantizeLinear", (x,), dtypes=dtypes, shapes=(x.shape, (), ())
    )


_CODES: dict[str | int, Callable[..., Any]] = {
    STATIC: _static_codes,
    PER_ROW: _row_codes,
    WHOLE_BATCH: _batch_codes,
}


def _contributed(name: str, operands: Any, attributes: dict[str, Any], width: int) -> Tensor:
    """An operator of ONNX Runtime's own, which gives `width` floats for each row of its input."""
    name, shape = f"com.microsoft::{name}", (*operands[0].shape[:-1], width)
    return symbolic(name, operands, attributes, dtype=torch.float32, shape=shape, version=1)


def _integer_product(
    rounded: Any, codes: Tensor, scale: Tensor, bias: Tensor | None, kind: str
) -> Tensor:
    """The kernel takes one step for its whole input and a vector as its bias. Others follow it."""
    x, step, zero_point = rounded
    if bias is not None and (step.ndim or bias.shape != scale.shape):
        return _integer_product(rounded, codes, scale, None, kind) + bias
    if step.ndim:
        return _integer_product((x, torch.tensor(1.0), zero_point), codes, scale, None, kind) * step
    operands = (x, codes if kind == "linear_t" else codes.t(), step, scale, zero_point, None, bias)
    return _contributed("MatMulIntegerToFloat", operands, {}, len(scale))


def _block_product(
    x: Tensor, packed: Tensor, scale: Tensor, bias: Tensor | None, width: int, accuracy: int
) -> Tensor:
    attributes: dict[str, Any] = {
        "K": operator.index(x.shape[-1]),
        "N": len(packed),
        "bits": width,
        "block_size": packed.shape[2] * 8 // width,
        "accuracy_level": accuracy,
    }
    product = _contributed("MatMulNBits", (x, packed, scale), attributes, len(packed))
    return product if bias is None else product + bias


def _is_plain_attention(op: Op, program: Program) -> bool:
    """Over (N, heads, T, d), with as many heads of keys as of queries."""
    if op.kind != "scaled_dot_product_attention" or op.argument("dropout_p"):
        return False
    query, key, value = (x.shape for x in program.example(op.args[:3]))
    # The two disagree on where the diagonal lies, unless the mask is square.
    aligned = not op.argument("is_causal") or query[-2] == key[-2]
    return len(query) == 4 and query[:2] == key[:2] and key == value and aligned


def _fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    causal: bool,
    scale: float | None,
) -> Tensor:
    """The runtime cancels these transposes against those that made the heads."""
    heads = operator.index(query.shape[1])
    operands: list[Any] = [x.transpose(1, 2).flatten(2) for x in (query, key, value)]
    if bias is not None:
        bias = bias[(None,) * (4 - bias.ndim)].expand(-1, -1, query.shape[2], key.shape[2])
        operands += [None, None, bias]
    attributes: dict[str, Any] = {"num_heads": heads, "unidirectional": int(causal)} | (
        {"scale": scale} if scale else {}
    )
    output = _contributed("MultiHeadAttention", operands, attributes, operands[0].shape[-1])
    return output.unflatten(2, (heads, -1)).transpose(1, 2)


def _feeds_a_norm(op: Op, program: Program) -> bool:
    normed = any(user.kind == "layer_norm" for user in program.users[op.name])
    return normed and is_residual(op, program)


def _sum(*terms: Tensor) -> Tensor:
    """An operator that the runtime fuses with none. Of one term, it keeps the runtime from rounding
    the float weights of a layer between two quantizers. Of two, it stands for an Add, which would
    go into SkipLayerNormalization, whose CPU kernel takes four times as long as the two apart."""
    shape = torch.broadcast_shapes(*(term.shape for term in terms))
    return symbolic("Sum", terms, dtype=terms[0].dtype, shape=shape)
