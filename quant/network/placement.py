"""Where the quantizers sit. The simulation and the ONNX file share this one placement."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from graphs import Op, Program, Ref, is_residual, substitute, weight_layout
from quant.network.grids import ACTIVATION_BITS, dequantize, quantize
from quant.network.layers import Layer
from quant.network.quantizer import QBits


@dataclass(frozen=True)
class Plan:
    """The bits of each quantized weight, and the values that are rounded to 8 bits, by name.

    An operator in `input_bits` rounds its input again to fewer bits, or reads it in float if None.
    """

    weight_bits: Mapping[str, int]
    activations: tuple[str, ...]
    input_bits: Mapping[str, int | None] = field(default_factory=dict)

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Plan":
        return cls(**{k: tuple(v) if isinstance(v, list) else v for k, v in content.items()})


def make_plan(
    program: Program, layers: Sequence[Layer], bits: Mapping[str, QBits], *, additions: bool
) -> Plan:
    """Round the inputs and outputs of layers that have activation bits, and of `additions`.

    A runtime fuses an operator into an integer kernel only if its output is quantized too. An
    output is taken after its ReLU, and the network's own outputs stay in float.
    """
    input_bits = {op.name: bits[layer.name].activations for layer in layers for op in layer.calls}
    names = []
    for op in program.ops:
        if input_bits.get(op.name):
            names.append(op.args[0].name)
        elif additions and is_residual(op, program):
            names += op.reads
        else:
            continue
        follower = program.only_user(op.name)
        names.append(follower.name if follower and follower.kind == "relu" else op.name)
    activations = tuple(
        name
        for name in dict.fromkeys(names)
        if name in program.activations and name not in program.output_names
    )
    return Plan(
        {layer.weight: width for layer in layers if (width := bits[layer.name].weights)},
        activations,
        {name: width for name, width in input_bits.items() if width != ACTIVATION_BITS},
    )


def place_quantizers(program: Program, plan: Plan) -> Program:
    """The operators of the quantized network. Its tensors are the caller's to add.

    A weight `w` is read from `w:codes` and `w:scale`. An activation `a` is rounded with `a:scale`
    and `a:zero_point`, and its users read `a:quantized`. The narrower input of an operator `o` is
    the activation `o:input`.
    """
    rounded, pending = set(plan.activations), set(plan.weight_bits)
    examples = dict(program.examples)

    def rounding(name: str, source: Ref, bits: int = ACTIVATION_BITS) -> Op:
        examples[f"{name}:quantized"] = examples[source.name]
        args = (source, Ref(f"{name}:scale"), Ref(f"{name}:zero_point"), bits)
        return Op(f"{name}:quantized", "quantize", quantize, args)

    def redirect(ref: Ref) -> Ref:
        return Ref(f"{ref.name}:quantized") if ref.name in rounded else ref

    ops = [rounding(name, Ref(name)) for name in program.inputs if name in rounded]
    for op in program.ops:
        for name in [name for name in dict.fromkeys(op.reads) if name in pending]:
            pending.remove(name)
            args = (Ref(f"{name}:codes"), Ref(f"{name}:scale"), filter_axis(program, name))
            ops.append(Op(name, "dequantize", dequantize, args))
        args, kwargs = substitute((op.args, dict(op.kwargs)), redirect)
        placed = replace(op, args=args, kwargs=kwargs)
        if bits := plan.input_bits.get(op.name):
            ops.append(rounding(f"{op.name}:input", args[0], bits))
            placed = placed.with_argument(0, Ref(ops[-1].name))
        elif op.name in plan.input_bits:
            placed = placed.with_argument(0, op.args[0])
        ops.append(placed)
        if op.name in rounded:
            ops.append(rounding(op.name, Ref(op.name)))
    tensors = {name: t for name, t in program.tensors.items() if name not in plan.weight_bits}
    return replace(program, ops=tuple(ops), tensors=tensors, examples=examples)


def filter_axis(program: Program, weight: str) -> int:
    layouts = (
        weight_layout(op, program) for op in program.users[weight] if op.args[1:2] == (Ref(weight),)
    )
    return next(layout.filter_axis for layout in layouts if layout)
