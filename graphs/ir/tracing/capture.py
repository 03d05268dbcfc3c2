"""From a module to a `Program`, through `torch.export`."""

import operator
import warnings
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, is_concrete_int
from torch.fx.node import map_aggregate, map_arg
from torch.utils._pytree import tree_leaves

from graphs.ir.calls import Call, CallRecord, EarlierResult, Place, record_calls
from graphs.ir.program import Op, Program, Ref
from graphs.ir.signature import Signature
from graphs.ir.tracing.agreement import agrees, lifelike
from graphs.ir.tracing.decisions import probes
from graphs.ir.tracing.flat import TAG, FlatNetwork, quiet_tracing
from graphs.ir.tracing.limits.guards import Guards
from graphs.ir.tracing.purity import is_plain
from graphs.ir.tracing.rewrites import GROUPED_MULTIPLE, GROUPED_PRODUCTS, rewritten
from graphs.ir.tracing.spelling import (
    canonical_call,
    is_batch_norm,
    is_identity,
    with_plain_weights,
)
from mlbase.batches import Batch
from mlbase.errors import InputError, explain, short_source
from mlbase.modules import clone, device_of, feed_copy, integer_attributes, named_tensors
from mlbase.tasks.evidence import run_or_explain

LARGEST_GRAPH = 50_000
# Stands for a size that depends on the data. It must not look like an axis that broadcasts.
_UNKNOWN_SIZE = 7


class NotCapturable(InputError):
    """The module runs, but `torch.export` cannot follow it."""


def capture(model: nn.Module, signature: Signature, *, rewrites: bool = True) -> Program:
    """Capture a module that is in eval mode. The program shares its parameters with the module.

    In-place writes are rewritten as pure operators, so a cached activation never changes. Without
    `rewrites`, the operators are those that files from before `rewrites.py` refer to.
    """
    return capture_with_guards(model, signature, rewrites=rewrites)[0]


def capture_with_guards(
    model: nn.Module, signature: Signature, *, rewrites: bool = True
) -> tuple[Program, Guards]:
    example = lifelike(model, signature.example).to(device_of(model))
    run_or_explain(clone(model, share_tensors=True), example.map(torch.clone))
    flat = FlatNetwork(model, signature, example, rewritten if rewrites else None)
    record = _record(model, example, flat.decisions.forced)
    if len(record.calls) > LARGEST_GRAPH:
        raise InputError(
            f"{type(model).__name__} makes {len(record.calls):,} calls to torch, and the most that "
            f"we capture is {LARGEST_GRAPH:,}."
        )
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
    if lengths := [axis for _, axis in fixed.intersection(signature.other_free_axes)]:
        raise NotCapturable(
            f"torch.export cannot capture {type(model).__name__}: its forward fixes the size of "
            f"axis {max(lengths)} of an input, which varies between batches"
        )
    program = replace(program, attributes=integer_attributes(model), fixed_batch=bool(fixed))
    program = with_plain_weights(replace(program, has_assumed=flat.has_assumed()))
    return checked_on(list(probes(example)), model, program), flat.guards()


def checked_on(batches: Sequence[Batch], model: nn.Module, program: Program) -> Program:
    """The program, unless these batches refute what its trace assumed of the data."""
    if unmet := next(filter(None, map(program.signature.unmet, batches)), None):
        raise NotCapturable(
            f"{type(model).__name__} cannot be captured whole: its forward takes one path where "
            f"{unmet} and another elsewhere, and the data has both"
        )
    if program.has_assumed and any(agrees(model, program, batch) is False for batch in batches):
        raise NotCapturable(
            f"torch.export cannot capture {type(model).__name__}: its forward takes a path that "
            "depends on the data"
        )
    return program


def _fixed_axes(exported: ExportedProgram, signature: Signature) -> set[tuple[int, int]]:
    """The free axes that the trace took for constants, as it must when Python loops over one."""
    names = exported.graph_signature.user_inputs
    inputs = [node.meta["val"] for node in exported.graph.nodes if node.name in names]
    return {
        (index, axis)
        for index, (value, axes) in enumerate(zip(inputs, signature.free_axes, strict=True))
        for axis in axes
        if is_concrete_int(value.shape[axis])
    }


def _record(model: nn.Module, example: Batch, forced: Mapping[Place, bool]) -> CallRecord:
    try:
        return record_calls(model, lambda module: feed_copy(module, example), forced)
    except Exception as error:  # It has just run, so forward insists on exact `int`s.
        warnings.warn(
            f"The sizes in the forward of {type(model).__name__} cannot be followed, so fewer of "
            f"its channels may be cut: {explain(error)}",
            stacklevel=2,
        )
        # Sizes of unknown origin are taken to follow a cut. Trial cuts report those that do not.
        return CallRecord({}, forced)


def _translate(
    exported: ExportedProgram, flat: FlatNetwork, signature: Signature, record: CallRecord
) -> Program:
    refs, tensors, inputs = _placeholders(exported, flat)
    ops: list[Op] = []
    calls: Counter[str] = Counter()
    examples: dict[str, Any] = {}
    results: dict[tuple[Hashable, tuple[int, ...]], list[str]] = defaultdict(list)
    varying, hints = set(), _hints(exported)
    keys = [node.meta.get("custom", {}).get(TAG) for node in exported.graph.nodes]
    for node, key in zip(exported.graph.nodes, record.own_keys(keys), strict=True):
        if node.op == "get_attr":
            refs[node.name] = operator.attrgetter(node.target)(exported.graph_module)
        elif is_identity(node):
            refs[node.name] = refs[node.args[0].name]
        elif node.op == "call_function" and not is_batch_norm(node):
            op = _operation(node, refs, short_source(*key[:2]) if key else "")
            op = replace(op, name=f"{op.name}:{calls[op.name]}", call=record.calls.get(key))
            if key and key[2].startswith(GROUPED_PRODUCTS):
                op = replace(op, multiple=GROUPED_MULTIPLE)
            calls[f"{op.layer}:{op.kind}"] += 1
            refs[node.name] = Ref(op.name)
            ops.append(op)
        if isinstance(ref := refs.get(node.name), Ref):
            value = node.meta.get("val")
            examples[ref.name] = example = map_aggregate(value, partial(_concrete, hints=hints))
            if any(map(_depends_on_data, tree_leaves(value))):
                varying.add(ref.name)
            if isinstance(example, Tensor):
                shape = _as_recorded(value, example, record.calls.get(key))
                results[key, shape].append(ref.name)
                if shape != example.shape and ops[-1].name == ref.name and (call := ops[-1].call):
                    ops[-1] = replace(ops[-1], call=call.at_shape(tuple(example.shape), shape))

    nodes: Any = exported.graph.output_node().args[0]
    specs = zip(nodes, exported.graph_signature.output_specs, strict=True)
    returned = [result for result, spec in specs if spec.kind == OutputKind.USER_OUTPUT]
    outputs = map_arg(tuple(returned), lambda node: refs[node.name])
    program = Program((), tensors, inputs, outputs, flat.output_structure(), examples, signature)
    program = replace(program, varying=frozenset(varying)).with_ops(ops)

    measured: dict[Hashable, str] = {name: name for name in program.tensors}
    for (key, shape), names in results.items():
        for later, name in enumerate(reversed(names)):
            if program.users[name] or name in program.output_names:
                measured[EarlierResult(key, shape, later)] = name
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


def _hints(exported: ExportedProgram) -> dict[Any, Any]:
    """The example's size for the symbol of each free axis."""
    values = (node.meta.get("val") for node in exported.graph.find_nodes(op="placeholder"))
    sizes: Any = (size for value in values if isinstance(value, Tensor) for size in value.shape)
    return {size.node.expr: size.node.hint for size in sizes if isinstance(size, torch.SymInt)}


def _depends_on_data(value: Any) -> bool:
    sizes = value.shape if isinstance(value, Tensor) else [value]
    return any(isinstance(size, torch.SymInt) and free_unbacked_symbols(size) for size in sizes)


def _as_recorded(value: Tensor, example: Tensor, call: Call | None) -> tuple[int, ...]:
    """The example's shape, with the real run's number for each size that depends on the data."""
    real = call.shape if call and len(call.shape) == example.ndim else example.shape
    sizes = zip(value.shape, real, example.shape, strict=True)
    return tuple(seen if _depends_on_data(size) else own for size, seen, own in sizes)


def _concrete(value: Any, hints: Mapping[Any, int]) -> Any:
    """A traced value at the example's sizes."""
    if isinstance(value, Tensor):
        shape = [_concrete(size, hints) for size in value.shape]
        return torch.empty(shape, dtype=value.dtype, device="meta")
    if isinstance(value, torch.SymInt) and value.node.hint is None:
        number = value.node.expr.subs(hints)
        return int(number.subs(dict.fromkeys(number.free_symbols, _UNKNOWN_SIZE)))
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return 1 if value.node.hint is None else value.node.hint
    return value
