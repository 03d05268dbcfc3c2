"""From a module to an ONNX model in memory, and from that to files."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnxscript import ir
from torch import nn

from graphs.ir.module import UNSPELLABLE, ProgramModule
from graphs.ir.signature import Signature
from graphs.ir.tracing.capture import capture
from graphs.ir.tracing.decisions import DataDependence, check_far_out
from graphs.ir.tracing.flat import FlatNetwork, quiet_tracing
from graphs.ir.tracing.limits.guards import Guards
from graphs.runtime.writing.fused import with_fused_kernels
from graphs.runtime.writing.operators import OPSET, exportable
from graphs.runtime.writing.shortcuts import exporter_shortcuts
from graphs.runtime.writing.unread import leave_out_unread, skip_undone_reshapes
from mlbase.batches import Batch, tensors_in
from mlbase.errors import InputError, explain
from mlbase.graph_inputs import OpenGraph
from mlbase.modules import clone, named_tensors

# A protocol buffer holds less than 2 GiB, and the graph needs some of that.
LARGEST_INLINE_BYTES = 2_000_000_000
HANDED_BACK = "inputs_handed_back"
_FEWEST_PACKED = 512
_PLAINLY_SHAPED = ("Conv", "QuantizeLinear", "DequantizeLinear", "Cast", "Relu")


def convert(
    network: nn.Module, signature: Signature, name: str, kept: Sequence[int] | None = None
) -> tuple[ir.Model, Guards]:
    """`network` is in fp32 and eval mode, on the CPU. `name` is for messages. The file gives all
    its outputs, or those at the places that are `kept`."""
    example = signature.example.to(torch.device("cpu"))
    outputs, handed_back = _outputs(network, example)
    if kept is not None:
        outputs, handed_back = {place: (outputs | handed_back)[place] for place in kept}, {}
    if any(isinstance(module, ProgramModule) for module in network.modules()):
        network = clone(network, share_tensors=True)
        for module in network.modules():
            if isinstance(module, ProgramModule):
                # In place, so a quantized part keeps the attributes that the code around it reads.
                vars(module).update(vars(ProgramModule(with_fused_kernels(module.for_runtime()))))
    elif any(map(UNSPELLABLE.search, named_tensors(network))):
        network = ProgramModule(capture(network, signature))
    free = tuple(
        {axis: "batch" if axis == own else f"size{index}_{axis}" for axis in axes}
        for index, (axes, own) in enumerate(
            zip(signature.free_axes, example.sample_axes, strict=True)
        )
    )
    inputs = input_names(example)
    try:
        with quiet_tracing(), exporter_shortcuts():
            flat = FlatNetwork(network, signature, example, exportable, list(outputs))
            check_far_out(network, example, flat.decisions)
            exported = torch.onnx.export(
                flat,
                tuple(example.inputs),
                dynamic_shapes=(free,),
                input_names=inputs,
                output_names=[f"{n}_out" if n in inputs else n for n in outputs.values()],
                opset_version=OPSET,
                verbose=False,
            )
    except (torch.onnx.OnnxExporterError, DataDependence) as error:
        raise InputError(f"{name} cannot be exported to ONNX: {explain(error)}") from error
    assert exported is not None
    if handed_back:
        exported.model.metadata_props[HANDED_BACK] = json.dumps(handed_back)
    _clear_exporters_notes(exported.model)
    leave_out_unread(exported.model.graph)
    skip_undone_reshapes(exported.model)
    _separate_zero_points(exported.model.graph)
    _pack_narrow_weights(exported.model.graph)
    _widen_on_loading(exported.model.graph)
    _clear_plain_shapes(exported.model.graph)
    return exported.model, flat.guards()


def save(model: ir.Model, path: Path) -> None:
    """Weights that are too large for one file go into `<name>.data` beside it."""
    stored = (value.const_value for value in model.graph.initializers.values())
    is_large = sum(tensor.nbytes for tensor in stored if tensor is not None) > LARGEST_INLINE_BYTES
    ir.save(model, path, "protobuf", f"{path.name}.data" if is_large else None)


def input_names(example: Batch) -> list[str]:
    """A tensor keeps the keyword, key or field that it is passed under. Where two have the same,
    those around it come first."""
    arguments = (_keys(value, (f"input_{index}",)) for index, value in enumerate(example.args))
    paths = [path if path[1:] else ("input",) for path in chain(*arguments)]
    paths += _keys(example.kwargs)
    owners = Counter(path[-1] for path in set(paths))
    stems = ["_".join(path) if owners[path[-1]] > 1 else path[-1] for path in paths]
    numbers = {stem: iter(range(count)) for stem, count in Counter(stems).items() if count > 1}
    return [f"{stem}_{next(numbers[stem])}" if stem in numbers else stem for stem in stems]


def _keys(value: Any, around: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """For each of `tensors_in`, the keys that lead to it."""
    if isinstance(value, OpenGraph):
        value = {"_".join(key): item for key, item in value.attributes.items()}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict) and tensors_in(value):
        yield from (x for key, item in value.items() for x in _keys(item, (*around, str(key))))
    elif isinstance(value, tuple | list):
        yield from (keys for item in value for keys in _keys(item, around))
    else:
        yield from [around] * len(tensors_in(value))


def places_of(wanted: Sequence[str | int], network: nn.Module, example: Batch) -> list[int]:
    """Among the tensors that forward returns, of outputs given by their names or their numbers in
    the whole file."""
    names = _outputs(network, example.to(torch.device("cpu")))[0]
    known: dict[Any, int] = {n: place for place, n in names.items()} | dict(enumerate(names))
    for output in wanted:
        if type(output) not in (str, int) or output not in known:
            listed = ", ".join(f"{number} is '{n}'" for number, n in enumerate(names.values()))
            raise InputError(f"There is no output {output!r}: {listed}.")
    if not (places := [known[x] for x in wanted]) or len(set(places)) < len(places):
        raise InputError(f"outputs= names at least one output, and each once, not {wanted!r}.")
    return places


@torch.no_grad()
def _outputs(network: nn.Module, example: Batch) -> tuple[dict[int, str], dict[int, str]]:
    """By their places among the tensors that forward returns, the names of the file's outputs, and
    of the inputs that are only handed back."""
    fed = example.map(torch.clone)
    pairs = zip(fed.inputs, example.inputs, input_names(example), strict=True)
    output = fed.feed(clone(network, share_tensors=True))
    unchanged = {id(own): name for own, old, name in pairs if torch.equal(own, old)}
    back = {i: unchanged[id(x)] for i, x in enumerate(tensors_in(output)) if id(x) in unchanged}
    names = dict(enumerate(_output_names(output)))
    computed = {place: name for place, name in names.items() if place not in back}
    return (computed, back) if computed else (names, {})


def _output_names(output: Any) -> list[str]:
    """A tensor that is returned under a key or in a field keeps that name."""
    if isinstance(output, tuple) and hasattr(output, "_asdict"):
        output = output._asdict()
    return _by_key(output) if isinstance(output, Mapping) else _numbered("output", output)


def _by_key(values: Mapping[Any, Any]) -> list[str]:
    return [name for key, value in values.items() for name in _numbered(str(key), value)]


def _numbered(stem: str, value: Any) -> list[str]:
    count = len(tensors_in(value))
    return [stem] if count == 1 else [f"{stem}_{index}" for index in range(count)]


def _clear_exporters_notes(model: ir.Model) -> None:
    """They can be a sixth of a small file, and name the folders of the exporting machine."""
    for root in (model.graph, *(function.graph for function in model.functions.values())):
        for graph in (root, *root.subgraphs()):
            outputs = (value for node in graph for value in node.outputs)
            for item in (graph, *graph, *graph.inputs, *graph.initializers.values(), *outputs):
                item.metadata_props.clear()


def _clear_plain_shapes(graph: ir.Graph) -> None:
    """Any runtime infers these, and they can be a sixth of a small quantized file."""
    computed = (x for node in graph if node.op_type in _PLAINLY_SHAPED for x in node.outputs)
    for value in (*computed, *graph.initializers.values()):
        if not (value.is_graph_output() or value.is_graph_input()):
            value.shape = value.type = None


def _separate_zero_points(graph: ir.Graph) -> None:
    """Give each quantized weight its own zero point again, after the exporter merged equal ones.

    ONNX Runtime fails to load shared ones when `session.x64quantprecision` is on.
    """
    taken = set()
    for node in graph:
        stored = [value for value in node.inputs if value is not None and value.is_initializer()]
        if node.op_type == "DequantizeLinear" and len(stored) == 3:
            if stored[2] in taken and stored[2].const_value is not None:
                name = f"{node.outputs[0].name}_zero_point"
                own = ir.val(name, const_value=ir.tensor(stored[2].const_value.numpy(), name=name))
                graph.register_initializer(own)
                node.replace_input_with(2, own)
            taken.add(stored[2])


def _pack_narrow_weights(graph: ir.Graph) -> None:
    """Store codes that fit 4 bits as INT4, behind a Cast. ONNX Runtime widens them as it loads, and
    so still finds its 8-bit kernels. A file with signed activations is for TensorRT, and stays."""
    rounded = (node.inputs[-1] for node in graph if node.op_type == "QuantizeLinear")
    if any(zero is not None and zero.dtype == ir.DataType.INT8 for zero in rounded):
        return
    for node in list(graph):
        codes = node.inputs[0] if node.op_type == "DequantizeLinear" else None
        if codes is None or not codes.is_initializer() or codes.const_value is None:
            continue
        values, name = codes.const_value.numpy(), f"{codes.name}:int4"
        is_narrow = values.dtype == np.int8 and -8 <= values.min() <= values.max() <= 7
        if is_narrow and values.size >= _FEWEST_PACKED:
            narrow = ir.tensor(values.astype(ir.DataType.INT4.numpy()), name=name)
            graph.register_initializer(packed := ir.val(name, const_value=narrow))
            first = min((use.node for use in codes.uses()), key=graph.index)
            graph.insert_before(first, cast := ir.node("Cast", [packed], {"to": ir.DataType.INT8}))
            codes.replace_all_uses_with(cast.outputs[0])
            del graph.initializers[str(codes.name)]


def _widen_on_loading(graph: ir.Graph) -> None:
    """Write a DequantizeLinear with no zero point, which marks a weight that multiplies floats, as
    Cast and Mul. ONNX Runtime computes those once as it loads. It would dequantize at every call,
    or take a kernel that rounds the input too."""
    for node in list(graph):
        if node.op_type == "DequantizeLinear" and len(node.inputs) == 2:
            (codes, scale), weight = node.inputs, node.outputs[0]
            assert weight.shape is not None
            others = [x for x in range(len(weight.shape)) if x != node.attributes.get_int("axis")]
            axes = ir.node("Constant", [], {"value_ints": others})
            steps = ir.node("Unsqueeze", [scale, axes.outputs[0]])
            floats = ir.node("Cast", [codes], {"to": ir.DataType.FLOAT})
            product = ir.node("Mul", [floats.outputs[0], steps.outputs[0]])
            new = [axes, steps, floats, product]
            ir.convenience.replace_nodes_and_values(
                graph, node, [node], new, [weight], product.outputs
            )
