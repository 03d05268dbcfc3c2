"""A Hugging Face classifier, tagger or encoder: cut and then 8 bits, beside `quantize_dynamic`.

The model and the collator are the stock ones, and every other setting is the default. It calibrates
on SST-2's `train.tsv`, and runs the files on `dev.tsv`, one sentence at a time. Files that `--out`
holds already are only measured again.
"""

import argparse
import csv
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers
from text_files import dynamic_peers, export_original, outputs, print_table
from torch import Tensor
from torch.utils.data import DataLoader

import gnnprune

_CLASSES = {
    "classifier": "AutoModelForSequenceClassification",
    "tagger": "AutoModelForTokenClassification",
    "encoder": "AutoModel",
}
_TITLES = {
    "classifier": "Accuracy",
    "tagger": "Tags that agree, all / entities",
    "encoder": "Mean cosine / same nearest neighbour",
}
_TIMED_EVERY = 12


def read_sentences(path: Path) -> tuple[list[str], Tensor]:
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    return [row["sentence"] for row in rows], torch.tensor([int(row["label"]) for row in rows])


def read_prose(path: Path, most: int) -> list[str]:
    """Sentences with their capitals, which a cased tagger needs to find any name."""
    lines = (line for line in path.read_text(encoding="utf-8").splitlines() if "=" not in line)
    sentences = [part.strip() + " ." for line in lines for part in line.split(" . ")]
    usable = [x for x in sentences if "<unk>" not in x and 5 <= len(x.split()) <= 40]
    return usable[:: max(1, len(usable) // most)][:most]


def quality(kind: str, new: Sequence[Tensor], old: Sequence[Tensor], labels: Tensor | None) -> str:
    if kind == "classifier":
        assert labels is not None
        return f"{100 * (torch.cat(list(new)).argmax(1) == labels).float().mean():.2f}"
    if kind == "tagger":
        ours, theirs = (torch.cat([x[0].argmax(1) for x in side]) for side in (new, old))
        same, named = (ours == theirs).float(), (ours != 0) | (theirs != 0)
        return f"{100 * same.mean():.2f} / {100 * same[named].mean():.2f}"
    ours, theirs = (
        torch.nn.functional.normalize(torch.cat([x.mean(1) for x in side])) for side in (new, old)
    )
    nearest = [(x @ x.T).fill_diagonal_(-1).argmax(1) for x in (ours, theirs)]
    same = (nearest[0] == nearest[1]).float()
    return f"{(ours * theirs).sum(1).mean():.4f} / {100 * same.mean():.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=_CLASSES)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("data", type=Path, help="SST-2's folder, or for a tagger WikiText-2's")
    parser.add_argument("--max-macs", type=float, default=0.5)
    parser.add_argument("--calibration", type=int, default=1024)
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args()

    model = getattr(transformers, _CLASSES[given.kind]).from_pretrained(given.model).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
    if given.kind == "tagger":
        train, test = (
            read_prose(given.data / "valid.txt", 4000),
            read_prose(given.data / "test.txt", 400),
        )
        labels = None
    else:
        train, (test, labels) = (
            read_sentences(given.data / "train.tsv")[0],
            read_sentences(given.data / "dev.tsv"),
        )
    collator = transformers.DataCollatorWithPadding(tokenizer)
    loader = DataLoader([tokenizer(text) for text in train], 32, collate_fn=collator)  # type: ignore[arg-type, var-annotated]
    samples = [dict(tokenizer(text, return_tensors="pt")) for text in test]

    original, ours = given.out / "original.onnx", given.out / "ours.onnx"
    if not ours.exists():
        start = time.perf_counter()
        small = gnnprune.prune(
            model, loader, max_macs=given.max_macs, calibration=given.calibration
        )
        print(small, f"\nPruned in {time.perf_counter() - start:.0f} s", flush=True)
        small.save(given.out / "pruned")
        tiny = gnnprune.quantize(small, loader, precisions=(8,), calibration=given.calibration)
        tiny.export_onnx(ours)
        print(f"Exported after {time.perf_counter() - start:.0f} s", flush=True)
    if not original.exists():
        export_original(model, samples[0], original)
    files = {"Original": original, **dynamic_peers(original)}
    files[f"Ours: {given.max_macs:.0%} of the MACs, then 8 bits"] = ours
    found = [list(outputs(path, samples)) for path in files.values()]
    qualities = [quality(given.kind, own, found[0], labels) for own in found]
    print_table(_TITLES[given.kind], files, qualities, {"ms": samples[::_TIMED_EVERY]})


if __name__ == "__main__":
    main()
