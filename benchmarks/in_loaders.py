"""Time and judge exported folders through the loaders that people use, beside their peers.

Run it in the venv of `tests/loaders/requirements.txt`. `--out` holds the folders, and takes the
peers'. Every model runs on one thread, and they take turns.
"""

import argparse
import json
import math
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import onnxruntime_genai as genai
import sentence_transformers
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from optimum import onnxruntime as optimum
from optimum.onnxruntime.configuration import AutoQuantizationConfig
from speech import MODELS, TRANSLATE, sentences, spoken

_PROMPT, _NEW, _PROMPTS, _ROUNDS = 256, 64, 10, 5


def one_thread() -> dict[str, Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return {"session_options": options, "provider": "CPUExecutionProvider"}


def milliseconds(calls: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            times[name].append(1000 * (time.perf_counter() - start))
    return {name: statistics.median(seen) for name, seen in times.items()}


def megabytes(folder: Path) -> float:
    return sum(x.stat().st_size for x in folder.rglob("*") if x.suffix in (".onnx", ".data")) / 1e6


def windows(name: str, text: Path) -> torch.Tensor:
    """A prompt and the tokens after it, from all over the text."""
    ids = transformers.AutoTokenizer.from_pretrained(name)(text.read_text(), verbose=False)
    whole = torch.tensor(ids["input_ids"]).unfold(0, _PROMPT + _NEW, _PROMPT + _NEW)
    return whole[:: len(whole) // _PROMPTS][:_PROMPTS]


def perplexity(model: Any, rows: torch.Tensor) -> float:
    logits = (
        model(input_ids=x[None], attention_mask=torch.ones_like(x)[None]).logits for x in rows
    )
    pairs = zip(logits, rows, strict=True)
    losses = [
        torch.nn.functional.cross_entropy(z[0, _PROMPT - 1 : -1], x[_PROMPT:]) for z, x in pairs
    ]
    return math.exp(statistics.mean(map(float, losses)))


def in_genai(out: Path, text: Path, folder: str = "smollm2") -> None:
    rows, models = windows(MODELS["smollm2"], text), {}
    for name in ("builder", folder) if folder == "smollm2" else (folder,):
        config = genai.Config(str(out / name))
        threads = {"session_options": {"intra_op_num_threads": 1}}
        config.overlay(json.dumps({"model": {"decoder": threads}}))
        models[name] = genai.Model(config)
    seen: dict[str, list[tuple[float, float, float]]] = {name: [] for name in models}
    for row in rows.numpy():
        for name, model in models.items():
            (settings := genai.GeneratorParams(model)).set_search_options(max_length=len(row) + 1)
            generator, times, loss = genai.Generator(model, settings), [], 0.0
            for start, stop in zip(
                [0, *range(_PROMPT, len(row))], range(_PROMPT, len(row)), strict=False
            ):
                before = time.perf_counter()
                generator.append_tokens(row[start:stop])
                logits = generator.get_logits()
                times.append(1000 * (time.perf_counter() - before))
                loss -= float(torch.tensor(logits).flatten().log_softmax(0)[row[stop]]) / _NEW
            seen[name].append((statistics.median(times[1:]), times[0], loss))
    original = transformers.AutoModelForCausalLM.from_pretrained(MODELS["smollm2"])
    print("| | Perplexity | ms a token | ms to the first | MB |")
    print(f"| original | {perplexity(original, rows):.2f} |")
    for name, found in seen.items():
        (step, first, _), score = np.median(found, 0), math.exp(np.mean(found, 0)[2])
        print(f"| {name} | {score:.2f} | {step:.1f} | {first:.0f} | {megabytes(out / name):.0f} |")


def optimums_own(kind: Any, name: str, out: Path, *, int8: bool) -> dict[str, Path]:
    folders = {"Optimum's float": out / f"{name}-float"}
    if not folders["Optimum's float"].exists():
        kind.from_pretrained(MODELS[name], export=True).save_pretrained(out / f"{name}-float")
    for per_channel in (False, True) if int8 else ():
        title = "Optimum's int8" + ", per channel" * per_channel
        if not (folder := folders.setdefault(title, out / f"{name}-int8-{per_channel}")).exists():
            config = AutoQuantizationConfig.avx2(False, per_channel=per_channel, reduce_range=True)
            optimum.ORTQuantizer.from_pretrained(out / f"{name}-float").quantize(config, folder, "")
    return folders | {"ours": out / name}


def distilgpt2(out: Path, text: Path) -> None:
    kind, rows = optimum.ORTModelForCausalLM, windows(MODELS["distilgpt2"], text)
    folders = optimums_own(kind, "distilgpt2", out, int8=True)
    models = {"PyTorch": transformers.AutoModelForCausalLM.from_pretrained(MODELS["distilgpt2"])}
    models |= {name: kind.from_pretrained(x, **one_thread()) for name, x in folders.items()}
    prompt = {"input_ids": rows[:1, :_PROMPT], "attention_mask": torch.ones(1, _PROMPT).long()}
    times = milliseconds(
        {
            f"{name} {n}": partial(
                x.generate, **prompt, min_new_tokens=n, max_new_tokens=n, pad_token_id=0
            )
            for name, x in models.items()
            for n in (1, _NEW + 1)
        }
    )
    print("| | Perplexity | ms a token | ms to the first | MB |")
    for name, model in models.items():
        first, size = (
            times[f"{name} 1"],
            f"{megabytes(folders[name]):.0f}" if name in folders else "",
        )
        step = (times[f"{name} {_NEW + 1}"] - first) / _NEW
        print(f"| {name} | {perplexity(model, rows):.1f} | {step:.1f} | {first:.0f} | {size} |")


def errors(found: list[str], wanted: list[str]) -> int:
    row = list(range(len(wanted) + 1))
    for word in found:
        above, row = row, [row[0] + 1]
        for place, other in enumerate(wanted):
            row.append(min(above[place + 1] + 1, row[place] + 1, above[place] + (word != other)))
    return row[-1]


def encoder_decoder(name: str, out: Path, text: Path) -> None:
    """Times are for a source of `_PROMPT` tokens, or for a sentence's audio."""
    reader, options = (
        transformers.AutoProcessor.from_pretrained(MODELS[name]),
        dict[str, Any](num_beams=1),
    )
    stock: Any
    if name == "t5":
        kind, stock = optimum.ORTModelForSeq2SeqLM, transformers.AutoModelForSeq2SeqLM
        inputs = [reader(TRANSLATE + x, return_tensors="pt") for x in sentences(text, 100)]
        long = TRANSLATE + " ".join(sentences(text, 100))
        timed = reader(long, truncation=True, max_length=_PROMPT, return_tensors="pt")
    else:
        kind, stock = optimum.ORTModelForSpeechSeq2Seq, transformers.AutoModelForSpeechSeq2Seq
        inputs = [
            reader(spoken(x), sampling_rate=16000, return_tensors="pt") for x in sentences(text, 30)
        ]
        timed, options = inputs[0], options | {"language": "en"}

    def words(model: Any) -> list[list[str]]:
        written = (model.generate(**x, **options, max_new_tokens=_NEW)[0] for x in inputs)
        return [reader.decode(x, skip_special_tokens=True).split() for x in written]

    wanted, folders = (
        words(stock.from_pretrained(MODELS[name])),
        optimums_own(kind, name, out, int8=False),
    )
    models = {title: kind.from_pretrained(x, **one_thread()) for title, x in folders.items()}
    times = milliseconds(
        {
            f"{title} {n}": partial(
                x.generate, **timed, **options, min_new_tokens=n, max_new_tokens=n
            )
            for title, x in models.items()
            for n in (1, _NEW + 1)
        }
    )
    print("| | Word error rate | ms a token | ms to the first | MB |")
    for title, model in models.items():
        rate = 100 * sum(map(errors, words(model), wanted)) / sum(map(len, wanted))
        step = (times[f"{title} {_NEW + 1}"] - (first := times[f"{title} 1"])) / _NEW
        print(
            f"| {title} | {rate:.1f} | {step:.1f} | {first:.0f} | {megabytes(folders[title]):.0f} |"
        )


def minilm(out: Path, text: Path) -> None:
    """The loss is the centred cosine's, in points."""
    kind, peer = sentence_transformers.SentenceTransformer, out / "minilm-float"
    if not peer.exists():
        plain = kind(MODELS["minilm"], backend="onnx", model_kwargs={"export": True})
        plain.save(str(peer))
        for target in ("avx2", "avx512_vnni"):
            sentence_transformers.export_dynamic_quantized_onnx_model(plain, target, str(peer))
        sentence_transformers.export_optimized_onnx_model(plain, "O3", str(peer))
        for name in ("model", "model_O3"):
            types = {"extra_options": {"DefaultTensorType": 1}}
            quantize_dynamic(
                peer / f"onnx/{name}.onnx", peer / f"onnx/{name}_dynamic.onnx", **types
            )
    files = {x.stem: x for x in sorted(peer.glob("onnx/*.onnx"))} | {
        "ours": out / "minilm/onnx/model.onnx"
    }
    models = {
        name: kind(
            str(x.parents[1]),
            backend="onnx",
            model_kwargs={"file_name": f"onnx/{x.name}", **one_thread()},
        )
        for name, x in files.items()
    }
    parts = (x.strip() for line in text.read_text().splitlines() for x in line.split(" . "))
    texts = [x for x in parts if len(x.split()) > 4][::8][:1000]
    wanted = kind(MODELS["minilm"]).encode(texts, convert_to_tensor=True)
    times = milliseconds(
        {
            f"{name} {size}": partial(x.encode, texts[:128], batch_size=size)
            for name, x in models.items()
            for size in (1, 32)
        }
    )
    print("| | Loss | ms a text, at batch 1 | at 32 | MB |")
    for name, model in models.items():
        found, centre = model.encode(texts, convert_to_tensor=True), wanted.mean(0)
        loss = 100 - 100 * torch.cosine_similarity(found - centre, wanted - centre).mean()
        cells = " | ".join(f"{times[f'{name} {size}'] / 128:.2f}" for size in (1, 32))
        print(f"| {name} | {loss:.2f} | {cells} | {files[name].stat().st_size / 1e6:.1f} |")


if __name__ == "__main__":
    runs: dict[str, Callable[[Path, Path], None]] = {
        **{"minilm": minilm, "smollm2": in_genai, "distilgpt2": distilgpt2},
        **{"searched": partial(in_genai, folder="searched")},
        **{name: partial(encoder_decoder, name) for name in ("t5", "whisper")},
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=list(runs))
    parser.add_argument("--text", type=Path, required=True, help="WikiText-2's test.txt")
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    for chosen in given.models:
        runs[chosen](given.out, given.text)
