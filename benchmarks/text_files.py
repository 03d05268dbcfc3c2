"""What the benchmarks on text share: ONNX Runtime's own quantizers, and running any file."""

import logging
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import onnxscript.optimizer
import torch
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.quantization.onnx_model import ONNXModel
from torch import Tensor, nn

from graphs.ir.tracing.flat import quiet_tracing

Inputs = Mapping[str, Tensor]
# Importing the quantizers turns on every library's log.
logging.disable(logging.WARNING)


def export_original(model: nn.Module, example: Inputs, path: Path) -> None:
    """By torch's own exporter, with products of the one kind that the runtime's quantizers take."""
    with tempfile.TemporaryDirectory() as folder:
        plain, free = Path(folder, path.name), dict.fromkeys((0, 1), torch.export.Dim.AUTO)
        shapes = dict.fromkeys(example, free)
        with quiet_tracing():
            torch.onnx.export(
                model, (), plain, kwargs=dict(example), dynamic_shapes=shapes, verbose=False
            )
        editor = ONNXModel(onnx.load(plain))
    editor.replace_gemm_with_matmul()
    editor.clean_initializers()
    del editor.model.graph.value_info[:]
    onnx.save(editor.model, path)


def dynamic_peers(original: Path) -> dict[str, Path]:
    """The one line, and the same with the settings that the runtime advises without VNNI."""
    plain, tuned = (original.with_name(f"{name}.onnx") for name in ("dynamic", "dynamic-tuned"))
    quantize_dynamic(original, plain)
    quantize_dynamic(original, tuned, per_channel=True, reduce_range=True)
    return {"`quantize_dynamic`": plain, "... `per_channel`, `reduce_range`": tuned}


def four_bit_peers(original: Path, block: int) -> dict[str, Path]:
    """By default it multiplies in float, and leaves a tied table in float too. To round that, the
    output layer first needs a copy of its own."""
    untied = onnxscript.optimizer.optimize(
        onnx.load(original), input_size_limit=2**31, output_size_limit=2**31
    )
    variants = {
        "`MatMulNBitsQuantizer`": (onnx.load(original), None, ("MatMul",)),
        "... with int8 inputs": (onnx.load(original), 4, ("MatMul",)),
        "... and the output layer and table": (untied, 4, ("MatMul", "Gather")),
    }
    files: dict[str, Path] = {}
    for name, (model, level, kinds) in variants.items():
        peer = MatMulNBitsQuantizer(
            model, block_size=block, accuracy_level=level, op_types_to_quantize=kinds
        )
        peer.process()
        files[name] = original.with_name(f"nbits-{len(files)}.onnx")
        onnx.save(peer.model.model, files[name])
    return files


def outputs(path: Path, samples: Sequence[Inputs]) -> Iterator[Tensor]:
    """The file's first output for each."""
    session = _session(path)
    return (torch.from_numpy(session.run(None, _feed(sample))[0]) for sample in samples)


def milliseconds(files: Sequence[Path], samples: Sequence[Inputs], rounds: int = 5) -> list[float]:
    """Each file's mean time for a sample on one thread: the median of rounds taken in turns."""
    sessions, feeds = [_session(path) for path in files], [_feed(sample) for sample in samples]
    times: list[list[float]] = [[] for _ in files]
    for _ in range(rounds):
        for session, seen in zip(sessions, times, strict=True):
            session.run(None, feeds[0])
            start = time.perf_counter()
            for feed in feeds:
                session.run(None, feed)
            seen.append(1000 * (time.perf_counter() - start) / len(feeds))
    return [statistics.median(seen) for seen in times]


def print_table(
    title: str,
    files: Mapping[str, Path],
    qualities: Sequence[str],
    timed: Mapping[str, Sequence[Inputs]],
) -> None:
    """Each of `timed` is a column's title, and its samples."""
    print(f"| | {title} | {' | '.join(timed)} | MB |\n{'|---' * (3 + len(timed))}|")
    times = zip(*(milliseconds(list(files.values()), x) for x in timed.values()), strict=True)
    for (name, path), quality, own in zip(files.items(), qualities, times, strict=True):
        cells = [name, quality, *(f"{ms:.1f}" for ms in own), f"{path.stat().st_size / 1e6:.1f}"]
        print(f"| {' | '.join(cells)} |", flush=True)


def _session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def _feed(sample: Inputs) -> dict[str, Any]:
    return {name: tensor.numpy() for name, tensor in sample.items()}
