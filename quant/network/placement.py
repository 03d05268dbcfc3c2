"""Where the quantizers sit. The simulation and the ONNX file share this one placement."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from graphs.ir.branches import is_residual
from graphs.ir.kinds import MATRIX_PRODUCTS
from graphs.ir.program import Op, Program, Ref, substitute
from quant.network.grids import (
    ACTIVATION_BITS,
    dequantize,
    quantize,
    quantize_blocks,
    quantize_rows,
    quantize_whole_batch,
)
from quant.network.layers import Layer, layout_of
from quant.network.quantizer import QBits

STATIC, PER_ROW, FLOAT = "static", "per-row", "float"
# Only saved models hold it, since it lets a row's answer depend on the other rows.
WHOLE_BATCH = "run-time"

Kept = Mapping[str, str]
"""The values and weights that keep more than a static 8 bits, by name: `PER_ROW` or `FLOAT`."""


@dataclass(frozen=True)
class Plan:
    """The bits of each quantized weight, and the values that are rounded to 8 bits, by name.

    An operator in `input_bits` rounds its input again to fewer bits, or reads it in float if None.
    One in `own_inputs` rounds its input for itself, while other readers get the float: with a
    `STATIC` scale, one `PER_ROW`, or in blocks of that size. The `smoothed` values are scaled
    per channel before any matrix reads them, and the `centred` operators read their input less its
    mean. The names are those of a capture with `rewrites`, after `fold_affine` if `affine`.

    A `fused` file takes ONNX Runtime's own operators even for static scales. A `symmetric` one
    has the form that TensorRT reads.
    """

    weight_bits: Mapping[str, int]
    activations: tuple[str, ...]
    input_bits: Mapping[str, int | None] = field(default_factory=dict)
    own_inputs: Mapping[str, str | int] = field(default_factory=dict)
    smoothed: tuple[str, ...] = ()
    rewrites: bool = True
    affine: bool = True
    fused: bool = False
    symmetric: bool = False
    centred: tuple[str, ...] = ()

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Plan":
        given: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in content.items()
        }
        return cls(**{"rewrites": False, "affine": False, **given})


def keeping(layer: Layer, bits: QBits, kept: Kept) -> QBits:
    """The layer's `bits`, less those of what is kept in float."""
    if any(kept.get(op.args[0].name) == FLOAT for op in layer.calls):
        bits = replace(bits, activations=None)
    return replace(bits, weights=None) if layer.weight in kept else bits


def make_plan(
    program: Program,
    layers: Sequence[Layer],
    bits: Mapping[str, QBits],
    *,
    additions: bool,
    matrix_inputs: str | None,
    kept: Kept,
) -> Plan:
    """Round the inputs and outputs of layers that have activation bits, and of `additions`.

    A runtime fuses an operator into an integer kernel only if its output is quantized too. An
    output is taken after its ReLU, and the network's own outputs stay in float. With
    `matrix_inputs`, the kind of their scales, matrices round only their own inputs, and additions
    nothing. No value that is `kept` gets a static grid.
    """
    input_bits: dict[str, int | None] = {}
    own_inputs: dict[str, str | int] = {}
    for layer in layers:
        own = bits[layer.name]
        for op in layer.calls:
            per_tensor = PER_ROW if kept.get(op.args[0].name) == PER_ROW else matrix_inputs
            scales = layer.block_at(own.weights) or (per_tensor if layer.is_matrix else None)
            if scales and own.activations == ACTIVATION_BITS and op.reads[0] in program.activations:
                own_inputs[op.name] = scales
            else:
                input_bits[op.name] = own.activations
    names = []
    for op in program.ops:
        if input_bits.get(op.name):
            names.append(op.args[0].name)
        elif additions and not matrix_inputs and is_residual(op, program):
            names += op.reads
        else:
            continue
        follower = program.only_user(op.name)
        names.append(follower.name if follower and follower.kind == "relu" else op.name)
    activations = tuple(
        name
        for name in dict.fromkeys(names)
        if name in program.activations and name not in program.output_names and name not in kept
    )
    return Plan(
        {layer.weight: width for layer in layers if (width := bits[layer.name].weights)},
        activations,
        {name: width for name, width in input_bits.items() if width != ACTIVATION_BITS},
        own_inputs,
    )


def with_smoothing(program: Program, names: Collection[str]) -> Program:
    """The matrices that read a value `v` of these read `v:smoothed`: `v` times `v:factors`."""
    ops: dict[str, Op] = {}
    examples = dict(program.examples)
    for op in program.ops:
        if op.kind in MATRIX_PRODUCTS and (source := op.args[0].name) in names:
            name, factors = f"{source}:smoothed", f"{source}:factors"
            examples[name] = examples[source]
            examples[factors] = examples[source].new_empty(examples[source].shape[-1])
            args = (Ref(source), Ref(factors))
            ops.setdefault(name, Op(name, "mul", torch.ops.aten.mul.Tensor, args, layer=op.layer))
            op = op.with_argument(0, Ref(name))
        ops[op.name] = op
    return replace(program, ops=tuple(ops.values()), examples=examples)


def with_centring(program: Program, names: Collection[str]) -> Program:
    """Each matrix `o` of these, which has no bias, reads `o:centred`: its input less `o:mean`. It
    then adds `o:bias`."""
    ops, examples = [], dict(program.examples)
    for op in program.ops:
        if op.name in names:
            name, mean, bias = (f"{op.name}:{x}" for x in ("centred", "mean", "bias"))
            examples[name] = source = examples[op.args[0].name]
            examples[mean] = source.new_empty(source.shape[-1])
            examples[bias] = source.new_empty(examples[op.name].shape[-1])
            args = (op.args[0], Ref(mean))
            ops.append(Op(name, "sub", torch.ops.aten.sub.Tensor, args, layer=op.layer))
            op = op.with_argument(0, Ref(name)).with_argument(2, Ref(bias))
        ops.append(op)
    return replace(program, ops=tuple(ops), examples=examples)


def place_quantizers(program: Program, plan: Plan) -> Program:
    """The operators of the quantized network. Its tensors are the caller's to add.

    A weight `w` is read from `w:codes` and `w:scale`. An activation `a` is rounded with `a:scale`
    and `a:zero_point`, and its users read `a:quantized`. The narrower input of an operator `o` is
    the activation `o:input`, and an operator's own input `a` is the activation `a:<its scales>`.
    """
    rounded, pending = set(plan.activations), set(plan.weight_bits)
    examples = dict(program.examples)

    def rounding(name: str, source: Ref, bits: int = ACTIVATION_BITS) -> Op:
        examples[f"{name}:quantized"] = examples[source.name]
        args = (source, Ref(f"{name}:scale"), Ref(f"{name}:zero_point"), bits)
        return Op(f"{name}:quantized", "quantize", quantize, args)

    def own_rounding(source: Ref, scales: str | int) -> Op:
        op = rounding(f"{source.name}:{scales}", source)
        if isinstance(scales, int):
            return replace(op, target=quantize_blocks, args=(source, scales))
        at_run_time = {PER_ROW: quantize_rows, WHOLE_BATCH: quantize_whole_batch}
        return op if scales == STATIC else replace(op, target=at_run_time[scales], args=(source,))

    def redirect(ref: Ref) -> Ref:
        return Ref(f"{ref.name}:quantized") if ref.name in rounded else ref

    ops = [rounding(name, Ref(name)) for name in program.inputs if name in rounded]
    for op in program.ops:
        for name in [name for name in dict.fromkeys(op.reads) if name in pending]:
            pending.remove(name)
            args = (
                Ref(f"{name}:codes"),
                Ref(f"{name}:scale"),
                layout_of(program, name).filter_axis,
            )
            ops.append(Op(name, "dequantize", dequantize, args))
        args, kwargs = substitute((op.args, dict(op.kwargs)), redirect)
        placed = replace(op, args=args, kwargs=kwargs)
        if bits := plan.input_bits.get(op.name):
            ops.append(rounding(f"{op.name}:input", args[0], bits))
            placed = placed.with_argument(0, Ref(ops[-1].name))
        elif scales := plan.own_inputs.get(op.name):
            own = own_rounding(op.args[0], scales)
            ops += [own] if all(other.name != own.name for other in ops) else []
            placed = placed.with_argument(0, Ref(own.name))
        elif op.name in plan.input_bits:
            placed = placed.with_argument(0, op.args[0])
        ops.append(placed)
        if op.name in rounded:
            ops.append(rounding(op.name, Ref(op.name)))
    tensors = {name: t for name, t in program.tensors.items() if name not in plan.weight_bits}
    return replace(program, ops=tuple(ops), tensors=tensors, examples=examples)
