"""From a model to its 8-bit file with the defaults: the time, the peak memory and the KL.

It needs only the API and the zoo's ResNet, so PYTHONPATH can point it at an earlier release.
"""

import argparse
import json
import resource
import time
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import onnxruntime
import torch
import transformers
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import gnnprune
from gnnprune.zoo.resnet import CifarResNet

_DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

Case = tuple[nn.Module, DataLoader[Any], list[tuple[dict[str, Tensor], Tensor]]]
"""A model, its training data, and test batches as the file's inputs and their labels."""


def distilbert(sst2: Path) -> Case:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(_DISTILBERT)
    tokenizer = transformers.AutoTokenizer.from_pretrained(_DISTILBERT)

    def loader(name: str) -> DataLoader[Any]:
        rows = datasets.Dataset.from_csv(str(sst2 / name), sep="\t", quoting=3)
        items: Any = [
            {**tokenizer(row["sentence"], return_token_type_ids=False), "labels": row["label"]}
            for row in rows
        ]
        if name == "dev.tsv":
            # With little padding, the comparison takes half the time.
            items.sort(key=lambda item: len(item["input_ids"]))
        return DataLoader(items, 32, collate_fn=transformers.DataCollatorWithPadding(tokenizer))

    test = [
        (dict(inputs), labels) for inputs in loader("dev.tsv") for labels in [inputs.pop("labels")]
    ]
    return model, loader("train.tsv"), test


def resnet56(cifar10: Path, weights: Path) -> Case:
    model, stored = CifarResNet(9), torch.load(weights, map_location="cpu")["state_dict"]
    model.load_state_dict({name.removeprefix("module."): x for name, x in stored.items()})
    arrays = np.load(cifar10)

    def images(split: str, step: int) -> TensorDataset:
        pixels = torch.from_numpy(arrays[f"x_{split}"][::step] / np.float32(255))
        pixels = (pixels - torch.tensor(_MEAN)) / torch.tensor(_DEVIATION)
        labels = torch.from_numpy(arrays[f"y_{split}"][::step]).long()
        return TensorDataset(pixels.permute(0, 3, 1, 2).contiguous(), labels)

    test = [({"input": x}, y) for x, y in DataLoader(images("test", 4), 50)]
    return model, DataLoader(images("train", 10), 64), test


@torch.no_grad()
def compare(case: Case, file: Path) -> dict[str, float]:
    """The file's mean KL from the original, and both accuracies, on the test batches."""
    model, _, test = case
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session, rows = onnxruntime.InferenceSession(file, options), []
    for inputs, labels in test:
        output = model(*inputs.values()) if "input" in inputs else model(**inputs).logits
        logits = session.run(None, {name: x.numpy() for name, x in inputs.items()})[0]
        old, new = output.log_softmax(1), torch.from_numpy(logits).log_softmax(1)
        hits = (100.0 * (x.argmax(1) == labels) for x in (old, new))
        rows.append(torch.stack([(old.exp() * (old - new)).sum(1), *hits]))
    return dict(
        zip(("kl", "original", "accuracy"), torch.cat(rows, 1).mean(1).tolist(), strict=True)
    )


def measure(case: Case, budgets: list[float], seed: int, file: Path) -> dict[str, float]:
    """The first of the `budgets` goes on to the file. With none, the original does."""
    (model, data, _), times = case, [time.perf_counter()]
    small = gnnprune.prune(model, data, max_macs=budgets, seed=seed)[0] if budgets else model
    times.append(time.perf_counter())
    tiny = gnnprune.quantize(small, data, precisions=(8,), seed=seed)
    times.append(time.perf_counter())
    tiny.export_onnx(file)
    times.append(time.perf_counter())
    seconds = dict(zip(("prune", "quantize", "export"), np.diff(times).tolist(), strict=True))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return {**seconds, "seconds": times[-1] - times[0], "peak_gb": peak, **compare(case, file)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="SST-2's folder, or CIFAR-10 as an .npz file")
    parser.add_argument(
        "--resnet56", type=Path, help="its checkpoint, to run in DistilBERT's place"
    )
    parser.add_argument("--max-macs", type=float, nargs="*", default=[0.5])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--file", type=Path, required=True)
    given = parser.parse_args()
    chosen = resnet56(given.data, given.resnet56) if given.resnet56 else distilbert(given.data)
    chosen[0].eval()
    print(json.dumps(measure(chosen, given.max_macs, given.seed, given.file)))
