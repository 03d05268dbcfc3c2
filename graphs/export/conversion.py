"""From a module to an ONNX model in memory, and from that to files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnxscript import ir
from torch import nn

from graphs.export.operators import OPSET, exportable
from graphs.ir.module import UNSPELLABLE, ProgramModule
from graphs.ir.signature import Signature
from graphs.ir.tracing.capture import capture
from graphs.ir.tracing.flat import FlatNetwork, quiet_tracing
from trainloop.batches import Batch, tensors_in
from trainloop.errors import InputError, explain
from trainloop.graph_inputs import OpenGraph
from trainloop.modules import clone, feed_copy, named_tensors

# A protocol buffer holds less than 2 GiB, and the graph needs some of that.
LARGEST_INLINE_BYTES = 2_000_000_000
_FEWEST_PACKED = 512


def convert(network: nn.Module, signature: Signature, name: str) -> ir.Model:
    """`network` is in fp32 and eval mode, on the CPU. `name` is for messages."""
    example = signature.example.to(torch.device("cpu"))
    with torch.no_grad():
        output = feed_copy(clone(network, share_tensors=True), example)
    if isinstance(network, ProgramModule):
        network = ProgramModule(network.for_runtime())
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
        with quiet_tracing():
            exported = torch.onnx.export(
                FlatNetwork(network, signature, example, exportable),
                tuple(example.inputs),
                dynamic_shapes=(free,),
                input_names=inputs,
                output_names=[f"{n}_out" if n in inputs else n for n in _output_names(output)],
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise InputError(f"{name} cannot be exported to ONNX: {explain(error)}") from error
    assert exported is not None
    _clear_exporters_notes(exported.model.graph)
    _separate_zero_points(exported.model.graph)
    _pack_narrow_weights(exported.model.graph)
    return exported.model


def save(model: ir.Model, path: Path) -> None:
    """Weights that are too large for one file go into `<name>.data` beside it."""
    stored = (value.const_value for value in model.graph.initializers.values())
    is_large = sum(tensor.nbytes for tensor in stored if tensor is not None) > LARGEST_INLINE_BYTES
    ir.save(model, path, "protobuf", f"{path.name}.data" if is_large else None)


def input_names(example: Batch) -> list[str]:
    """A tensor that is passed by keyword keeps that name, and so does a lone graph's attribute."""
    if len(example.args) == 1 and isinstance(graph := example.args[0], OpenGraph):
        return _by_key({"_".join(k): x for k, x in graph.attributes.items()} | example.kwargs)
    return _numbered("input", example.args) + _by_key(example.kwargs)


def _output_names(output: Any) -> list[str]:
    """So does one that is returned under a key or in a field."""
    if isinstance(output, tuple) and hasattr(output, "_asdict"):
        output = output._asdict()
    return _by_key(output) if isinstance(output, Mapping) else _numbered("output", output)


def _by_key(values: Mapping[Any, Any]) -> list[str]:
    return [name for key, value in values.items() for name in _numbered(str(key), value)]


def _numbered(stem: str, value: Any) -> list[str]:
    count = len(tensors_in(value))
    return [stem] if count == 1 else [f"{stem}_{index}" for index in range(count)]


def _clear_exporters_notes(graph: ir.Graph) -> None:
    """They can be a sixth of a small file, and name the folders of the exporting machine."""
    graph.metadata_props.clear()
    values = [*graph.inputs, *graph.initializers.values()]
    for node in graph.all_nodes():
        node.metadata_props.clear()
        values += node.outputs
    for value in values:
        value.metadata_props.clear()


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
