"""Quick settings for the real commands, in the `home` fixture's folder."""

import json
from pathlib import Path
from types import SimpleNamespace

from gnnprune.cli import main
from gnnprune.pipeline import measure_stage
from gnnprune.results.networks import Result

ROOT = Path(__file__).parents[2]
TRAIN = "train --net lenet5 --data small.npz --train-original 12 --epochs 3 --steps 2"
TRAIN += " --calibration 96 --device cpu"
EVALUATE = "evaluate --calibration 96 --device cpu"
WEIGHTS = "runs/trained/original.safetensors"


def command(text):
    return main(text.split())


def results_in(folder):
    return json.loads((Path(folder) / "results.json").read_text())


def same_files(first, second, pattern="**/model.safetensors"):
    files = sorted(path.relative_to(first) for path in Path(first).glob(pattern))
    return files and all((first / f).read_bytes() == (second / f).read_bytes() for f in files)


def skip_exports(patch):
    """A sweep's ONNX files take most of its time. Returns the batches to time them on."""
    batches, times = [], SimpleNamespace(median=1.0, spread=0.0)

    def time(files, batch):
        batches.extend([batch] * len(files))
        return [times] * len(files)

    patch(Result, "export_onnx", lambda *_: None)
    patch(measure_stage, "Runtime", SimpleNamespace(write=lambda *_: None, time=time))
    return batches
