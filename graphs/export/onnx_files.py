"""Writing a module as one ONNX file."""

from collections.abc import Mapping
from pathlib import Path

import onnx
import torch
from torch import nn

from graphs.ir.signature import Signature
from graphs.ir.tracing.flat import FlatNetwork, quiet_tracing
from trainloop import Batch, InputError, atomic, explain, feed_copy, tensors_in, working_copy

OPSET = 21


def export_onnx(
    model: nn.Module, signature: Signature, path: Path, metadata: Mapping[str, str] | None = None
) -> None:
    """Export in fp32 and eval mode, with the signature's free axes left free."""
    example = signature.example.to(torch.device("cpu"))
    network = working_copy(model).cpu()
    flat = FlatNetwork(network, signature, example)
    free = tuple(
        {axis: f"size{index}_{axis}" if axis else "batch" for axis in axes}
        for index, axes in enumerate(signature.free_axes)
    )
    with torch.no_grad():
        outputs = tensors_in(feed_copy(network, example))
    try:
        with quiet_tracing():
            exported = torch.onnx.export(
                flat,
                tuple(example.inputs),
                dynamic_shapes=(free,),
                input_names=_input_names(example),
                output_names=_numbered("output", len(outputs)),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        name = type(model).__name__
        raise InputError(f"{name} cannot be exported to ONNX: {explain(error)}") from error
    assert exported is not None
    proto = exported.model_proto
    for node in proto.graph.node:
        # Stack traces: they are bulky, and name the folders of the exporting machine.
        del node.metadata_props[:]
    _separate_zero_points(proto.graph)
    onnx.helper.set_model_props(proto, dict(metadata or {}))
    with atomic(path) as temporary:
        temporary.write_bytes(proto.SerializeToString())


def _separate_zero_points(graph: onnx.GraphProto) -> None:
    """Give each quantized weight its own zero point again, after the exporter merged equal ones.

    ONNX Runtime fails to load shared ones when `session.x64quantprecision` is on.
    """
    stored = {tensor.name: tensor for tensor in graph.initializer}
    taken = set()
    for node in graph.node:
        if node.op_type == "DequantizeLinear" and set(node.input) <= stored.keys():
            if node.input[2] in taken:
                own = graph.initializer.add()
                own.CopyFrom(stored[node.input[2]])
                own.name = node.input[2] = f"{node.output[0]}_zero_point"
            taken.add(node.input[2])


def _input_names(example: Batch) -> list[str]:
    """A tensor that is passed by keyword keeps that name."""
    names = _numbered("input", len(tensors_in(example.args)))
    for keyword, value in example.kwargs.items():
        names += _numbered(keyword, len(tensors_in(value)))
    return names


def _numbered(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}_{index}" for index in range(count)]
