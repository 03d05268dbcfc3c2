"""A causal language model on WikiText-2: calibrated on `valid.txt`, and judged on `test.txt`.

`prune` gives the rise in perplexity after a cut with no retraining, and the peak memory. `bits`
gives the 4-bit file beside ONNX Runtime's `MatMulNBitsQuantizer`. Files that `--out` holds already
are only measured again.
"""

import argparse
import math
import resource
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from text_files import Inputs, export_original, four_bit_peers, outputs, print_table
from torch import Tensor, nn
from torch.nn import functional as F

import gnnprune
from gnnprune.settings.quantization import QuantizationSettings

_WINDOW = 128


def windows(tokenizer: Any, path: Path, most: int | None = None) -> list[Inputs]:
    """The whole text cut into windows, or `most` of them, evenly spread."""
    ids = torch.tensor(tokenizer(path.read_text(encoding="utf-8"), verbose=False).input_ids)
    rows = ids[: len(ids) // _WINDOW * _WINDOW].view(-1, 1, _WINDOW)
    chosen = torch.linspace(0, len(rows) - 1, min(most or len(rows), len(rows))).long()
    return [{"input_ids": row} for row in rows[chosen]]


def perplexity(logits: Iterable[Tensor], samples: list[Inputs]) -> float:
    pairs = zip(logits, samples, strict=True)
    losses = (F.cross_entropy(x[0, :-1], sample["input_ids"][0, 1:]) for x, sample in pairs)
    return math.exp(sum(map(float, losses)) / len(samples))


def cut(model: nn.Module, train: list[Inputs], test: list[Inputs], given: Any) -> None:
    start = time.perf_counter()
    small = gnnprune.prune(model, train, max_macs=given.max_macs, calibration=given.calibration)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(
        small, f"\nPruned in {time.perf_counter() - start:.0f} s, within {peak:.1f} GB", flush=True
    )
    with torch.no_grad():
        before, after = (
            perplexity((m(**x).logits for x in test), test) for m in (model, small.model)
        )
    print(f"Perplexity {before:.2f} to {after:.2f}: a rise of {after / before - 1:.1%}")


def bits(model: nn.Module, train: list[Inputs], test: list[Inputs], given: Any) -> None:
    original, ours = given.out / "original.onnx", given.out / "ours.onnx"
    if not ours.exists():
        tiny = gnnprune.quantize(model, train, precisions=(4,), calibration=given.calibration)
        tiny.export_onnx(ours)
    if not original.exists():
        export_original(model, test[0], original)
    peers = four_bit_peers(original, QuantizationSettings.block_size)
    files = {"Original": original, **peers, "Ours, 4 bits": ours}
    qualities = [f"{perplexity(outputs(path, test), test):.2f}" for path in files.values()]
    timed = {
        f"ms for {length}": [{"input_ids": x["input_ids"][:, :length]} for x in test[:2]]
        for length in (1, 16, _WINDOW)
    }
    print_table("Perplexity", files, qualities, timed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("prune", "bits"))
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("data", type=Path, help="WikiText-2's folder")
    parser.add_argument("--max-macs", type=float, default=0.8)
    parser.add_argument("--calibration", type=int, default=128, help="windows of 128 tokens")
    parser.add_argument("--test-windows", type=int, help="default: all")
    parser.add_argument("--out", type=Path, default=Path("runs/language-model"))
    given = parser.parse_args()

    model = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
    train = windows(tokenizer, given.data / "valid.txt")
    test = windows(tokenizer, given.data / "test.txt", given.test_windows)
    (cut if given.what == "prune" else bits)(model.eval(), train, test, given)


if __name__ == "__main__":
    main()
