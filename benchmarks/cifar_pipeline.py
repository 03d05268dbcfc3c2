"""Run both commands on a CIFAR-10 checkpoint, and score the exported files in ONNX Runtime."""

import argparse
import json
from pathlib import Path

import onnxruntime
import torch

from gnnprune.cli import main
from gnnprune.data.images import Preprocessing
from gnnprune.data.sources import open_dataset
from gnnprune.reports.record import Record
from gnnprune.reports.text import align


def onnx_accuracy(path: Path, data: str) -> float:
    """Percent correct on the test split, preprocessed as the file's own metadata says."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options)
    stored = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    _, test = open_dataset(data, Path("data")).batches(Preprocessing(**stored))
    correct = sum(
        (session.run(None, {"input": b.args[0].numpy()})[0].argmax(1) == b.target.numpy()).sum()
        for b in test
    )
    return 100 * float(correct) / len(test.rows)


def run_command(*arguments: object) -> None:
    if status := main([str(argument) for argument in arguments]):
        raise SystemExit(status)


def benchmark(net: str, weights: str, data: str, out: Path) -> str:
    run_command("train", "--net", net, "--weights", weights, "--data", data, "--out", out / "train")
    rows = [["scorer and stage", "MACs", "PyTorch", "ONNX Runtime", "speed-up"]]
    for scorer in ("gnn", "fisher"):
        budget = ("--max-macs", 0.5, "--retrain-epochs", 0, "--scorer", scorer)
        run_command("evaluate", "--run", out / "train", *budget, "--out", out / scorer)
        record = Record.read(out / scorer)
        [run], original = record.runs, record.original
        for name, stage in run.stages.items():
            exported = onnx_accuracy(out / scorer / str(run.folder) / name / "model.onnx", data)
            assert original.cpu_ms and stage.cpu_ms
            figures = (stage.macs / original.macs, stage.accuracy, exported)
            speed = original.cpu_ms / stage.cpu_ms
            rows.append([f"{scorer} {name}", *(f"{x:.2f}" for x in (*figures, speed))])
    return align(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--net", default="ResNet20")
    parser.add_argument("--weights", required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--out", type=Path, required=True)
    print(benchmark(**vars(parser.parse_args())))
