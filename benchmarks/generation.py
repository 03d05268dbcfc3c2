"""Export models that generate, for `in_loaders.py` to time beside their peers.

All is calibrated on `--text`. The speech is flite's reading of its sentences. A folder that is
there already is not made again.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from speech import MODELS, TRANSLATE, sentences, spoken

import gnnprune
from gnnprune.results.networks import Result


def smollm2(text: Path) -> Result:
    return gnnprune.quantize(MODELS["smollm2"], text, precisions=(4,))


def distilgpt2(text: Path) -> Result:
    small = gnnprune.prune(MODELS["distilgpt2"], text, max_macs=0.8)
    return gnnprune.quantize(small, text, precisions=(8,))


def t5(text: Path) -> Result:
    sources = [TRANSLATE + x for x in sentences(text, 160)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS["t5"])
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(MODELS["t5"])
    inputs = tokenizer(sources, padding=True, return_tensors="pt")
    targets = tokenizer.batch_decode(
        model.generate(**inputs, max_new_tokens=48), skip_special_tokens=True
    )
    return gnnprune.quantize(model, list(zip(sources, targets, strict=True)), precisions=(8,))


def whisper(text: Path) -> Result:
    processor = transformers.AutoProcessor.from_pretrained(MODELS["whisper"])
    processor.tokenizer.set_prefix_tokens(language="en", task="transcribe")
    batches: list[dict[str, Any]] = []
    for sentence in sentences(text, 20):
        features = processor(spoken(sentence), sampling_rate=16000, return_tensors="pt")
        labels = torch.tensor([processor.tokenizer(f" {sentence}")["input_ids"][1:]])
        batches.append({"input_features": features["input_features"], "labels": labels})
    return gnnprune.quantize(
        MODELS["whisper"], batches[4:], precisions=(8,), validation=batches[:4]
    )


def build_peer(out: Path) -> None:
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", MODELS["smollm2"]]
    options = ["-p", "int4", "-e", "cpu", "--extra_options", "hf_token=false"]
    subprocess.run([*builder, "-o", out, "-c", out.with_name("cache"), *options], check=True)


if __name__ == "__main__":
    makers: dict[str, Callable[[Path], Result]] = {
        x.__name__: x for x in (smollm2, distilgpt2, t5, whisper)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=list(makers))
    parser.add_argument("--text", type=Path, required=True, help="WikiText-2's valid.txt")
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args()
    for name in (x for x in given.models if not (given.out / x).exists()):
        start = time.monotonic()
        result = makers[name](given.text)
        print(f"{name}, made in {time.monotonic() - start:.0f} s\n{result.quality}", flush=True)
        result.save(given.out / f"{name}-saved")
        result.export(given.out / name)
        print(f"Exported after {time.monotonic() - start:.0f} s", flush=True)
    if "smollm2" in given.models and not (given.out / "builder").exists():
        build_peer(given.out / "builder")
