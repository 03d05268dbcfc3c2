"""The float program as a runtime would see it: weights computed once, batch norms folded."""

from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from graphs.ir.kinds import CONVOLUTIONS
from graphs.ir.layers import batch_norm_scale, weight_layout
from graphs.ir.program import Op, Program, Ref, substitute
from graphs.ir.runner import Execution


@torch.no_grad()
def fold(program: Program) -> Program:
    return _with_biases(_fold_batch_norms(_freeze_weights(_drop_repeated_relus(program))))


@torch.no_grad()
def fold_affine(folded: Program) -> Program:
    """A convolution takes over the products and sums with a constant for each channel that follow
    it, and the last one's place and name. A detector's frozen batch norm is written so."""
    ops, tensors = {op.name: op for op in folded.ops}, dict(folded.tensors)
    for op in folded.ops:
        if op.kind not in CONVOLUTIONS or not all(folded.owns(op, x) for x in op.args[1:3]):
            continue
        (weight, bias), last = (x.name for x in op.args[1:3]), op
        while (user := folded.only_user(last.name)) and (name := _per_channel(user, op, folded)):
            constant, last = _constants(folded, [name])[name].flatten(), user
            tensors[bias] = user.target(tensors[bias], constant)
            if user.kind == "mul":
                tensors[weight] = (tensors[weight].movedim(0, -1) * constant).movedim(-1, 0)
        ops[last.name] = replace(op, name=last.name)
    return replace(folded, tensors=tensors).with_ops(ops.values())


def _per_channel(op: Op, convolution: Op, program: Program) -> str | None:
    """The constant of a plain product or sum, if it has one value for each output channel."""
    constants = [name for name in op.reads if name not in program.activations]
    if op.kind not in ("mul", "add") or op.kwargs.get("alpha", 1) != 1 or len(constants) != 1:
        return None
    constant, weight = program.examples[constants[0]], program.example(convolution.args[1])
    output, shape = program.examples[convolution.name], (len(weight), *[1] * (weight.ndim - 2))
    fits = isinstance(constant, Tensor) and constant.shape in (shape, (1, *shape))
    return (
        constants[0]
        if fits and output.ndim == weight.ndim and constant.dtype == weight.dtype
        else None
    )


def _drop_repeated_relus(program: Program) -> Program:
    """A removed branch leaves one ReLU after another, and each would get its own quantizer."""
    sources: dict[str, Ref] = {}
    ops: dict[str, Op] = {}
    for op in program.ops:
        args, kwargs = substitute(
            (op.args, dict(op.kwargs)), lambda ref: sources.get(ref.name, ref)
        )
        before = ops.get(args[0].name) if op.kind == "relu" else None
        if before and before.kind == "relu" and op.name not in program.output_names:
            sources[op.name] = args[0]
        else:
            ops[op.name] = replace(op, args=args, kwargs=kwargs)
    return program.with_ops(ops.values())


def _freeze_weights(program: Program) -> Program:
    """Store the weights and biases that forward derives from other stored tensors."""
    derived = {
        name
        for op in program.ops
        if weight_layout(op, program)
        for name in op.reads[1:]
        if name not in program.tensors and name not in program.activations
    }
    frozen = program.with_tensors(_constants(program, derived))
    return frozen.with_ops(op for op in program.ops if op.name not in derived)


def _constants(program: Program, names: Collection[str]) -> dict[str, Tensor]:
    """Values that depend on no input."""
    recipe = replace(program, outputs=tuple(map(Ref, names))).with_ops(program.ops)
    device = next(iter(program.tensors.values()), torch.empty(0)).device
    end = Execution({}, device).advance(recipe)
    return {name: end.resolve(program, Ref(name)) for name in names}


def _fold_batch_norms(program: Program) -> Program:
    """The layer takes over its batch norm's scale and shift, and the norm's place and name."""
    ops: dict[str, Op] = {op.name: op for op in program.ops}
    tensors, examples = dict(program.tensors), dict(program.examples)
    for op in program.ops:
        layout, norm = weight_layout(op, program), program.only_user(op.name)
        if not layout or not norm or layout.transposed:
            continue
        weight, bias = op.args[1:3]
        scale = batch_norm_scale(norm, program)
        same_channels = examples[op.name].ndim + layout.channel_axis == 1
        stored_bias = bias is None or bias.name in tensors
        if scale is None or not (same_channels and stored_bias and program.owns(op, weight)):
            continue
        shift = -tensors[norm.argument("running_mean").name] * scale
        if bias is not None:
            shift = shift + tensors[bias.name] * scale
        if norm.argument("bias") is not None:
            shift = shift + tensors[norm.argument("bias").name]
        filters = tensors[weight.name]
        tensors[weight.name] = filters * scale.view(-1, *[1] * (filters.ndim - 1))
        shift_name = f"{weight.name}:bias"
        tensors[shift_name], examples[shift_name] = shift, shift.to("meta")
        ops[norm.name] = replace(op.with_argument(2, Ref(shift_name)), name=norm.name)
    return replace(program, tensors=tensors, examples=examples).with_ops(ops.values())


def _with_biases(program: Program) -> Program:
    """A layer that is used once and has no bias gets one of zeros, for bias correction to fill."""
    ops, tensors, examples = [], dict(program.tensors), dict(program.examples)
    for op in program.ops:
        if (
            (layout := weight_layout(op, program))
            and op.args[2] is None
            and program.owns(op, op.args[1])
        ):
            name = f"{op.args[1].name}:bias"
            tensors[name] = tensors[op.args[1].name].new_zeros(
                examples[op.name].shape[layout.channel_axis]
            )
            examples[name], op = tensors[name].to("meta"), op.with_argument(2, Ref(name))
        ops.append(op)
    return replace(program, tensors=tensors, examples=examples).with_ops(ops)
