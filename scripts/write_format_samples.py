"""Write one of each saved file into a new folder under `tests/formats`, once per format version.

The tests open every version's samples, so they must never be written again.
"""

import json
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import gnnprune
from gnn.features.channels import BASIC_FEATURES
from gnn.network import GNNPrunningNet
from gnn.scorer import GNNScorer
from gnnprune.bundled import DEMO_DATA
from gnnprune.cli import main
from mlbase.devices import seeded
from mlbase.io.files import FORMAT, write_json, write_tensors
from mlbase.io.stamps import JSON_KEY
from mlbase.io.writing import write_text

TARGET = Path(__file__).resolve().parents[1] / "tests" / "formats" / f"v{FORMAT}"
COMMON = "--net lenet5 --data small.npz --image-size 16 --calibration 64 --device cpu"


def run(options: str) -> None:
    if status := main(f"{options} {COMMON}".split()):
        raise SystemExit(status)


def write_stock_model() -> None:
    config = transformers.GPT2Config(
        vocab_size=20, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    with seeded(0):
        model, ids = transformers.GPT2LMHeadModel(config), torch.randint(20, (16, 8))
    small = gnnprune.prune(model.eval(), [{"input_ids": ids}], max_macs=0.7)
    small.save(TARGET / "stock")
    outputs = {"input_ids": ids[:2], "logits": small.model(ids[:2]).logits}
    write_tensors(TARGET / "stock" / "outputs.safetensors", "sample", outputs)


def write_every_method() -> None:
    model: Any
    sizes: Any = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.ViTConfig(
        image_size=12, patch_size=2, intermediate_size=32, initializer_range=0.3, **sizes
    )
    with seeded(0):
        model, images = transformers.ViTForImageClassification(config), torch.randn(32, 3, 12, 12)
    for method in ("tokens", "resolution", "factors"):
        small = gnnprune.prune(model.eval(), [images], max_macs=0.85, methods=method)
        model = small.model
    small.save(TARGET / "methods")
    outputs = {"images": images[:2], "logits": model(images[:2]).logits}
    write_tensors(TARGET / "methods" / "outputs.safetensors", "sample", outputs)


def write_samples(work: Path) -> None:
    with np.load(DEMO_DATA) as demo:
        np.savez("small.npz", **{key: demo[key][::50] for key in demo if key != "classes"})
    with seeded(0):
        GNNScorer(GNNPrunningNet(len(BASIC_FEATURES), 4), "basic").save("scorer.safetensors")
        images = torch.randn(2, 1, 16, 16)
    scorer = "--epochs 1 --steps 1 --features basic --init scorer.safetensors"
    run(f"train --train-original 2 {scorer} --out train")
    bits = "--activation-scales run-time --block-size 16"
    run(f"evaluate --run train --prune 0.7 {bits} --out evaluate")
    outputs = {n: gnnprune.load(f"evaluate/prune-0.7/{n}")(images) for n in ("pruned", "quantized")}

    skipped = shutil.ignore_patterns("tensorboard", "*.onnx", "*.html", ".lock", "original.*")
    for name in ("train", "evaluate"):
        shutil.copytree(name, TARGET / name, ignore=skipped)
    write_tensors(TARGET / "outputs.safetensors", "sample", {"images": images, **outputs})
    write_stock_model()
    write_every_method()
    for path in [*TARGET.rglob("[!.]*.json"), *TARGET.rglob("*.yaml")]:
        # The paths of this machine go. Each file is written anew, so that its checksum fits.
        text = path.read_text().replace(f"{work}/", "")
        if path.suffix == ".json":
            write_json(path, {k: x for k, x in json.loads(text).items() if k != JSON_KEY})
        else:
            write_text(path, text)


if __name__ == "__main__":
    if TARGET.exists():
        raise SystemExit(f"{TARGET} exists. A version's samples are written only once.")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_samples(Path(folder).resolve())
