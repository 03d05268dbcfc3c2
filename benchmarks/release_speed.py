"""The time of `gnnprune.prune` on a text classifier, and the accuracy that it leaves.

It uses nothing but the API, so that PYTHONPATH can point it at an earlier release.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
from torch.utils.data import DataLoader

import gnnprune

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path, help="a folder with train.tsv and dev.tsv")
    given = parser.parse_args()
    model = transformers.AutoModelForSequenceClassification.from_pretrained(given.model).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)

    def loader(name: str) -> DataLoader[Any]:
        rows = datasets.Dataset.from_csv(str(given.data / name), sep="\t", quoting=3)
        items: Any = [{**tokenizer(row["sentence"]), "labels": row["label"]} for row in rows]
        return DataLoader(items, 32, collate_fn=transformers.DataCollatorWithPadding(tokenizer))

    prune, train, start = gnnprune.prune, loader("train.tsv"), time.perf_counter()
    small = prune(model, train, max_macs=0.5).model
    seconds = time.perf_counter() - start
    with torch.no_grad():
        hits = torch.cat([small(**x).logits.argmax(1) == x["labels"] for x in loader("dev.tsv")])
    print(f"{seconds:.0f} s, {100 * hits.float().mean():.2f}%")
