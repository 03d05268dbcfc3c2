"""From a module to a `Program`, through `torch.export`."""

import operator
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from torch.fx.node import map_aggregate, map_arg

from graphs.ir.calls import CallRecord, Result, record_calls
from graphs.ir.program import Op, Program, Ref
from graphs.ir.signature import Signature
from graphs.ir.tracing.flat import TAG, FlatNetwork, quiet_tracing
from graphs.ir.tracing.purity import is_plain
from graphs.ir.tracing.spelling import (
    canonical_call,
    is_batch_norm,
    is_identity,
    with_plain_weights,
)
from trainloop import (
    Batch,
    InputError,
    clone,
    device_of,
    explain,
    feed_copy,
    integer_attributes,
    named_tensors,
    run_or_explain,
    short_source,
)

LARGEST_GRAPH = 50_000


class NotCapturable(InputError):
    """The module runs, but `torch.export` cannot follow it."""


def capture(model: nn.Module, signature: Signature) -> Program:
    """Capture a module that is in eval mode. The program shares its tensors with the module.

    In-place writes are rewritten as pure operators, so a cached activation never changes.
    """
    example = signature.example.to(device_of(model))
    record = _run_eagerly(model, example)
    if len(record.calls) > LARGEST_GRAPH:
        raise InputError(
            f"{type(model).__name__} makes {len(record.calls):,} calls to torch, and the most that "
            f"we capture is {LARGEST_GRAPH:,}."
        )
    # Whatever forward caches while it is traced stays on this stand-in.
    flat = FlatNetwork(clone(model, share_tensors=True), signature, example)
    free = tuple(dict.fromkeys(axes, Dim.AUTO) for axes in signature.free_axes)
    try:
        with quiet_tracing():
            exported = torch.export.export(flat, tuple(example.inputs), dynamic_shapes=(free,))
            if not is_plain(exported.graph):
                exported = exported.run_decompositions({})
    except Exception as error:  # The user's forward, and export, may raise anything.
        name = type(model).__name__
        raise NotCapturable(f"torch.export cannot capture {name}: {explain(error)}") from error
    program = _translate(exported, flat, signature, record)
    fixed = _fixed_axes(exported, signature)
    if fixed - {0}:
        raise NotCapturable(
            f"torch.export cannot capture {type(model).__name__}: its forward fixes the size of "
            f"axis {max(fixed)} of an input, which varies between batches"
        )
    program = replace(program, attributes=integer_attributes(model), fixed_batch=bool(fixed))
    return with_plain_weights(program)


def _fixed_axes(exported: ExportedProgram, signature: Signature) -> set[int]:
    """The free axes that the trace took for constants, as it must when Python loops over one."""
    names = exported.graph_signature.user_inputs
    inputs = [node.meta["val"] for node in exported.graph.nodes if node.name in names]
    return {
        axis
        for value, axes in zip(inputs, signature.free_axes, strict=True)
        for axis in axes
        if is_concrete_int(value.shape[axis])
    }


def _run_eagerly(model: nn.Module, example: Batch) -> CallRecord:
    run_or_explain(clone(model, share_tensors=True), example.map(torch.clone))
    try:
        return record_calls(model, lambda module: feed_copy(module, example))
    except Exception:
        # It has just run, so forward insists on exact `int`s. Sizes of unknown origin are taken
        # to follow a cut, and trial cuts report the ones that do not.
        return CallRecord({})


def _translate(
    exported: ExportedProgram, flat: FlatNetwork, signature: Signature, record: CallRecord
) -> Program:
    refs, tensors, inputs = _placeholders(exported, flat)
    ops: list[Op] = []
    calls: Counter[str] = Counter()
    examples: dict[str, Any] = {}
    results: dict[tuple[Hashable, tuple[int, ...]], list[str]] = defaultdict(list)
    for node in exported.graph.nodes:
        key = node.meta.get("custom", {}).get(TAG)
        if node.op == "get_attr":
            refs[node.name] = operator.attrgetter(node.target)(exported.graph_module)
        elif is_identity(node):
            refs[node.name] = refs[node.args[0].name]
        elif node.op == "call_function" and not is_batch_norm(node):
            op = _operation(node, refs, short_source(*key[:2]) if key else "")
            op = replace(op, name=f"{op.name}:{calls[op.name]}", call=record.calls.get(key))
            calls[f"{op.layer}:{op.kind}"] += 1
            refs[node.name] = Ref(op.name)
            ops.append(op)
        if isinstance(ref := refs.get(node.name), Ref):
            examples[ref.name] = example = map_aggregate(node.meta.get("val"), _concrete)
            if isinstance(example, Tensor):
                results[key, tuple(example.shape)].append(ref.name)

    nodes: Any = exported.graph.output_node().args[0]
    specs = zip(nodes, exported.graph_signature.output_specs, strict=True)
    returned = [result for result, spec in specs if spec.kind == OutputKind.USER_OUTPUT]
    outputs = map_arg(tuple(returned), lambda node: refs[node.name])
    program = Program((), tensors, inputs, outputs, flat.output_structure(), examples, signature)
    program = program.with_ops(ops)

    measured: dict[Hashable, str] = {name: name for name in program.tensors}
    for (key, shape), names in results.items():
        for later, name in enumerate(reversed(names)):
            if program.users[name] or name in program.output_names:
                measured[Result(key, shape, later)] = name
    return replace(program, measured=measured, equalities=tuple(record.log.equalities))


def _placeholders(
    exported: ExportedProgram, flat: FlatNetwork
) -> tuple[dict[str, Any], dict[str, Tensor], tuple[str, ...]]:
    """A reference for each placeholder, the stored tensors by name, and the inputs' names."""
    first_names = {id(tensor): name for name, tensor in named_tensors(flat.network).items()}
    refs: dict[str, Any] = {}
    tensors: dict[str, Tensor] = {}
    inputs: list[str] = []
    for spec in exported.graph_signature.input_specs:
        if spec.kind == InputKind.USER_INPUT:
            name = f"input:{len(inputs)}"
            inputs.append(name)
        elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
            tensor = operator.attrgetter(str(spec.target))(flat)
            name = first_names[id(tensor)]
            tensors[name] = tensor.detach()
        else:
            name = f"constant:{str(spec.target).removeprefix(flat.PREFIX)}"
            tensors[name] = exported.constants[str(spec.target)].detach()
        refs[spec.arg.name] = Ref(name)
    return refs, tensors, tuple(inputs)


def _operation(node: fx.Node, refs: dict[str, Any], source: str) -> Op:
    kind, target, args, kwargs = canonical_call(node)
    stack = list(node.meta.get("nn_module_stack", {}).values())
    layer = f"{stack[-1][0]}.".removeprefix(FlatNetwork.PREFIX).rstrip(".") if stack else ""
    args, kwargs = map_arg((args, kwargs), lambda argument: refs[argument.name])
    return Op(f"{layer}:{kind}", kind, target, args, dict(kwargs), layer, source)


def _concrete(value: Any) -> Any:
    """A traced value at the example's sizes. A size that depends on the data is taken as 1."""
    if isinstance(value, Tensor):
        return torch.empty([_concrete(n) for n in value.shape], dtype=value.dtype, device="meta")
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return 1 if value.node.hint is None else value.node.hint
    return value
