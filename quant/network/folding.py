"""The float program as a runtime would see it: weights computed once, batch norms folded."""

from dataclasses import replace

import torch

from graphs.ir.layers import batch_norm_scale, weight_layout
from graphs.ir.program import Op, Program, Ref, substitute
from graphs.ir.runner import Execution


@torch.no_grad()
def fold(program: Program) -> Program:
    return _with_biases(_fold_batch_norms(_freeze_weights(_drop_repeated_relus(program))))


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
    recipe = replace(program, outputs=tuple(map(Ref, derived))).with_ops(program.ops)
    device = next(iter(program.tensors.values()), torch.empty(0)).device
    values = Execution({}, device).advance(recipe).values
    frozen = program.with_tensors({name: values[name] for name in derived})
    return frozen.with_ops(op for op in program.ops if op.name not in derived)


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
