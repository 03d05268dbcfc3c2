"""Where the quantizers sit. The simulation and the ONNX file share this one placement."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from graphs import Op, Program, Ref, substitute, weight_layout
from quant.rounding import dequantize, quantize


@dataclass(frozen=True)
class Plan:
    """The bits of each quantized weight, and the values that are rounded to 8 bits, by name."""

    weight_bits: Mapping[str, int]
    activations: tuple[str, ...]


def weight_axes(program: Program) -> dict[str, int]:
    """The stored weights of convolutions and linear layers, each with its axis of filters."""
    axes: dict[str, int] = {}
    for op in program.ops:
        layout = weight_layout(op, program)
        if layout and op.args[1].name in program.tensors:
            axes.setdefault(op.args[1].name, layout.filter_axis)
    return axes


def activations_to_quantize(program: Program) -> tuple[str, ...]:
    """The inputs and outputs of weighted layers and of residual additions.

    A runtime fuses an operator into an integer kernel only if its output is quantized too. An
    output is taken after its ReLU, and the network's own outputs stay in float.
    """
    names = []
    for op in program.ops:
        if weight_layout(op, program):
            names.append(op.args[0].name)
        elif _is_residual(op, program):
            names += op.reads
        else:
            continue
        follower = program.only_user(op.name)
        names.append(follower.name if follower and follower.kind == "relu" else op.name)
    return tuple(
        name
        for name in dict.fromkeys(names)
        if name in program.activations and name not in program.output_names
    )


def _is_residual(op: Op, program: Program) -> bool:
    if op.kind != "add" or len(op.reads) != 2 or not program.activations.issuperset(op.reads):
        return False
    left, right = program.example(op.args[:2])
    tensors = hasattr(left, "shape") and hasattr(right, "shape")
    return (
        tensors
        and left.shape == right.shape
        and left.is_floating_point()
        and right.is_floating_point()
    )


def place_quantizers(program: Program, plan: Plan) -> Program:
    """The operators of the quantized network. Its tensors are the caller's to add.

    A weight `w` is read from `w:codes` and `w:scale`. An activation `a` is rounded with `a:scale`
    and `a:zero_point`, and its users read `a:quantized`.
    """
    axes, rounded = weight_axes(program), set(plan.activations)
    examples = {**program.examples, **{f"{n}:quantized": program.examples[n] for n in rounded}}

    def rounding(name: str) -> list[Op]:
        args = (Ref(name), Ref(f"{name}:scale"), Ref(f"{name}:zero_point"))
        return [Op(f"{name}:quantized", "quantize", quantize, args)] if name in rounded else []

    def redirect(ref: Ref) -> Ref:
        return Ref(f"{ref.name}:quantized") if ref.name in rounded else ref

    ops = [op for name in program.inputs for op in rounding(name)]
    pending = set(plan.weight_bits)
    for op in program.ops:
        for name in [name for name in dict.fromkeys(op.reads) if name in pending]:
            pending.remove(name)
            args = (Ref(f"{name}:codes"), Ref(f"{name}:scale"), axes[name])
            ops.append(Op(name, "dequantize", dequantize, args))
        args, kwargs = substitute((op.args, dict(op.kwargs)), redirect)
        ops += [replace(op, args=args, kwargs=kwargs), *rounding(op.name)]
    tensors = {name: t for name, t in program.tensors.items() if name not in plan.weight_bits}
    return replace(program, ops=tuple(ops), tensors=tensors, examples=examples)
