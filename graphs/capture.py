"""From a module to a `Program`, through `torch.export`."""

import operator
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.node import map_aggregate, map_arg

from graphs.program import Op, Program, Ref
from graphs.signature import Signature
from graphs.tracing import FlatNetwork, explain, quiet_tracing, source_line
from trainloop import InputError, device_of, float_outputs, named_tensors

aten = torch.ops.aten


def capture(model: nn.Module, signature: Signature) -> Program:
    """Capture a module that is in eval mode. The program shares its tensors with the module.

    In-place writes are rewritten as pure operators, so a cached activation never changes.
    """
    example = signature.example.to(device_of(model))
    flat = FlatNetwork(model, example)
    name = type(model).__name__
    free = tuple(dict.fromkeys(axes, Dim.DYNAMIC) for axes in signature.free_axes)
    # The user's forward, and export, may raise anything.
    try:
        with torch.no_grad():
            outputs = flat(*example.inputs)
    except Exception as error:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in example.inputs)
        raise InputError(f"{name} fails on inputs of shape {shapes}: {explain(error)}") from error
    if not float_outputs(outputs):
        raise InputError(f"{name} returns no floating-point tensor.")
    try:
        with quiet_tracing():
            exported = torch.export.export(flat, tuple(example.inputs), dynamic_shapes=(free,))
            exported = exported.run_decompositions({})
    except Exception as error:
        raise InputError(f"torch.export cannot capture {name}: {explain(error)}") from error
    return _translate(exported, flat, signature)


def _translate(exported: ExportedProgram, flat: FlatNetwork, signature: Signature) -> Program:
    refs, tensors, inputs = _placeholders(exported, flat)
    ops: list[Op] = []
    calls: Counter[str] = Counter()
    examples: dict[str, Any] = {}
    for node in exported.graph.nodes:
        if node.op == "get_attr":
            refs[node.name] = operator.attrgetter(node.target)(exported.graph_module)
        elif node.op == "call_function" and not _is_batch_norm(node):
            op = _operation(node, refs)
            op = replace(op, name=f"{op.name}:{calls[op.name]}")
            calls[f"{op.layer}:{op.kind}"] += 1
            refs[node.name] = Ref(op.name)
            ops.append(op)
        if isinstance(refs.get(node.name), Ref):
            examples[refs[node.name].name] = map_aggregate(node.meta.get("val"), _concrete)

    nodes: Any = exported.graph.output_node().args[0]
    results = zip(nodes, exported.graph_signature.output_specs, strict=True)
    returned = [result for result, spec in results if spec.kind == OutputKind.USER_OUTPUT]
    outputs = map_arg(tuple(returned), lambda node: refs[node.name])
    structure = flat.output_structure()
    return Program((), tensors, inputs, outputs, structure, examples, signature).with_ops(ops)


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


def _is_batch_norm(node: Any) -> bool:
    return getattr(node, "target", None) is aten._native_batch_norm_legit_no_training.default


def _operation(node: fx.Node, refs: dict[str, Any]) -> Op:
    target: Any = node.target
    args, kwargs = node.args, dict(node.kwargs)
    if target is operator.getitem and _is_batch_norm(args[0]):
        # Export splits batch norm into a call with three results and a pick of the first.
        *operands, momentum, eps = args[0].args  # type: ignore[union-attr]
        target, args = aten.batch_norm.default, (*operands, False, momentum, eps, True)
    elif target in (aten.view.default, aten._unsafe_view.default):
        # A view fails on the channels-last tensors that the runner feeds.
        target = aten.reshape.default
    if isinstance(target, torch._ops.OpOverload):
        omitted = [item for item in target._schema.arguments[len(args) :] if not item.kwarg_only]
        args = (*args, *(kwargs.pop(item.name, item.default_value) for item in omitted))

    stack = list(node.meta.get("nn_module_stack", {}).values())
    layer = f"{stack[-1][0]}.".removeprefix(FlatNetwork.PREFIX).rstrip(".") if stack else ""
    kind = target.__name__.split(".")[0]
    if target is aten.copy.default:
        target = _copy
    args, kwargs = map_arg((args, kwargs), lambda argument: refs[argument.name])
    source = source_line(node.meta.get("stack_trace") or "")
    return Op(f"{layer}:{kind}", kind, target, args, dict(kwargs), layer, source)


def _copy(destination: Tensor, source: Tensor, non_blocking: bool) -> Tensor:
    """What an in-place write leaves behind. ATen's own pure `copy` has no gradient."""
    return source.to(destination.dtype).expand_as(destination)


def _concrete(value: Any) -> Any:
    """A traced value at the example's sizes. A size that depends on the data is taken as 1."""
    if isinstance(value, Tensor):
        return torch.empty([_concrete(n) for n in value.shape], dtype=value.dtype, device="meta")
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return 1 if value.node.hint is None else value.node.hint
    return value
