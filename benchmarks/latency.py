"""Run `evaluate.py --max-latency`, then time its files with nothing but ONNX Runtime.

The int8 file stands beside the original under ONNX Runtime's own static quantization. Options
that this script does not know go to `evaluate.py`, and a finished run is only timed again.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import onnxruntime
from onnxruntime import quantization

from gnnprune.opening.inputs import open_inputs
from gnnprune.reports.record import Record
from gnnprune.runs.folders import Run
from gnnprune.settings.evaluation import EvaluateSettings
from graphs.ir.signature import Signature
from graphs.runtime.onnx_files import Runtime
from mlbase.batches import Batch

from cifar_pipeline import onnx_accuracy, run_command

_ROUNDS = 300


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, sample: list[Batch]) -> None:
        self.feeds = ({"input": batch.args[0].numpy()} for batch in sample)

    def get_next(self) -> dict[str, Any] | None:
        return next(self.feeds, None)


def quantize_statically(source: Path, target: Path, sample: list[Batch], **options: bool) -> None:
    """The set-up that ONNX Runtime advises for x86: unsigned activations, weights per channel."""
    quantization.quant_pre_process(source, target, skip_symbolic_shape=True)
    unsigned = quantization.QuantType.QUInt8
    reader = _Calibration(sample[:2])
    quantization.quantize_static(
        target, target, reader, per_channel=True, activation_type=unsigned, **options
    )


def median_ms(files: list[Path], batch: Batch) -> list[float]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = [onnxruntime.InferenceSession(file, options) for file in files]
    times: list[list[float]] = [[] for _ in files]
    feed = {"input": batch.args[0].numpy()}
    for _ in range(_ROUNDS):
        for session, seen in zip(sessions, times, strict=True):
            session.run(None, feed)
            start = time.perf_counter()
            session.run(None, feed)
            seen.append(1000 * (time.perf_counter() - start))
    return [statistics.median(seen) for seen in times]


def report(out: Path) -> None:
    settings, record = EvaluateSettings(**Run.read(out).settings), Record.read(out)
    inputs = open_inputs(settings)
    signature = Signature.of(sample := inputs.sample())
    with tempfile.TemporaryDirectory() as folder:
        files = {name: Path(folder) / f"{name}.onnx" for name in ("original", "static int8")}
        Runtime.write(inputs.model, signature, files["original"])
        quantize_statically(files["original"], files["static int8"], sample)
        for run in record.runs:
            for stage in sorted(run.stages.keys() - {"retrained"}):
                files[f"{run.folder} {stage}"] = out / str(run.folder) / stage / "model.onnx"
        times = median_ms([*files.values()], signature.example.resized(settings.latency_batch))
    print("| File | ms | Speed-up | Over static int8 | Accuracy |")
    for (name, file), ms in zip(files.items(), times, strict=True):
        accuracy = f"{record.original.accuracy:.2f}" if name == "original" else ""
        if file.exists():
            accuracy = f"{onnx_accuracy(file, str(settings.data)):.2f}"
        print(f"| {name} | {ms:.3f} | {times[0] / ms:.2f} | {times[1] / ms:.2f} | {accuracy} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    given, others = parser.parse_known_args()
    run_command("evaluate", *others, "--out", given.out, "--resume")
    report(given.out)
