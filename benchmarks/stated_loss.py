"""Whether a result's stated drop is its file's, as other code measures it.

    python benchmarks/stated_loss.py reader wikitext-2 --out runs/reader
    python benchmarks/stated_loss.py reranker wikitext-2 --out runs/reranker
    python benchmarks/stated_loss.py detector imagenet-sample.npz --out runs/detector

Each model is cut, takes 8 bits and is exported. The original's answers are the labels. The second
figure is from the file in ONNX Runtime: by SQuAD's F1 over words, scikit-learn's nDCG, or
pycocotools' average precision after the model's own post-processing.
"""

import argparse
import io
import random
import re
import string
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnxruntime
import torch
import transformers
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn.metrics import ndcg_score

import gnnprune

Batches = list[dict[str, torch.Tensor]]
Outputs = list[list[torch.Tensor]]
DOCUMENTS = 16


@dataclass(frozen=True)
class Case:
    """`score(new, old)` is in percent, from each network's outputs for the `validation` batches."""

    model: torch.nn.Module
    data: Batches
    validation: Batches
    score: Callable[[Outputs, Outputs], float]


def paragraphs(path: Path) -> list[list[str]]:
    """Each as its sentences."""
    lines = path.read_text(encoding="utf-8").replace(" <unk>", "").splitlines()
    found = ([x for x in line.strip().split(" . ") if 8 <= len(x.split()) <= 30] for line in lines)
    return [sentences for sentences in found if len(sentences) >= 2]


def encoded(tokenizer: Any, pairs: list[tuple[str, str]]) -> list[Any]:
    groups = (zip(*pairs[i : i + DOCUMENTS], strict=True) for i in range(0, len(pairs), DOCUMENTS))
    return [tokenizer(list(a), list(b), padding=True, return_tensors="pt") for a, b in groups]


def questions(path: Path, count: int) -> list[tuple[str, str]]:
    """A sentence up to one of its names or numbers asks for that, of two sentences."""
    found = []
    for sentences in paragraphs(path):
        words = sentences[1].split()
        places = [i for i, x in enumerate(words) if i > 3 and (x[0].isupper() or x[0].isdigit())]
        if places:
            found.append((" ".join(words[: places[0]][-12:]) + " what?", ". ".join(sentences[:2])))
    return random.Random(0).sample(found, count)


def word_f1(found: str, wanted: str) -> float:
    bare = (x.lower().translate(str.maketrans("", "", string.punctuation)) for x in (found, wanted))
    new, old = (re.sub(r"\b(a|an|the)\b", " ", x).split() for x in bare)
    common = (Counter(new) & Counter(old)).total()
    return 2 * common / (len(new) + len(old)) if new or old else 1.0


def reader(folder: Path, samples: int) -> Case:
    name = "distilbert/distilbert-base-cased-distilled-squad"
    tokenizer, asked = (
        transformers.AutoTokenizer.from_pretrained(name),
        questions(folder / "test.txt", 320),
    )
    validation = encoded(tokenizer, asked)

    def answers(outputs: Outputs) -> list[str]:
        found: list[str] = []
        for batch, (starts, ends) in zip(validation, outputs, strict=True):
            for row, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
                inside = [i for i, text in enumerate(batch.sequence_ids(row)) if text == 1]
                spans = (
                    (start[i] + end[j], i, j) for i in inside for j in inside if 0 <= j - i < 30
                )
                (_, i, j), offsets = max(spans), batch.encodings[row].offsets
                found.append(asked[len(found)][1][offsets[i][0] : offsets[j][1]])
        return found

    return Case(
        transformers.AutoModelForQuestionAnswering.from_pretrained(name),
        encoded(tokenizer, questions(folder / "valid.txt", samples)),
        validation,
        lambda new, old: 100 * float(np.mean(list(map(word_f1, answers(new), answers(old))))),
    )


def searches(path: Path, count: int) -> list[tuple[str, str]]:
    """The start of a sentence is the query, and the sentences after it are its documents."""
    sentences = [x for paragraph in paragraphs(path) for x in paragraph]
    starts = random.Random(0).sample(range(len(sentences) - DOCUMENTS), count)
    queries = {" ".join(sentences[i].split()[:8]): i for i in starts}
    return [(x, sentences[i + 1 + j]) for x, i in queries.items() for j in range(DOCUMENTS)]


def reranker(folder: Path, samples: int) -> Case:
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def score(new: Outputs, old: Outputs) -> float:
        found, wanted = (torch.cat([x[0] for x in one], 1).T.numpy() for one in (new, old))
        return 100 * float(ndcg_score(wanted == wanted.max(1, keepdims=True), found, k=10))

    return Case(
        transformers.AutoModelForSequenceClassification.from_pretrained(name),
        encoded(tokenizer, searches(folder / "valid.txt", samples // DOCUMENTS)),
        encoded(tokenizer, searches(folder / "test.txt", 100)),
        score,
    )


def detector(path: Path, samples: int) -> Case:
    name = "facebook/detr-resnet-50"
    processor, arrays = transformers.AutoImageProcessor.from_pretrained(name), np.load(path)

    def batches(images: np.ndarray) -> Batches:
        pixels = processor(list(images), do_resize=False, return_tensors="pt")["pixel_values"]
        return [{"pixel_values": x} for x in pixels.split(4)]

    def boxes(outputs: Outputs, least: float) -> list[dict[str, Any]]:
        logits, corners = (torch.cat([x[i] for x in outputs]) for i in (0, 1))
        output, sizes = (
            SimpleNamespace(logits=logits, pred_boxes=corners),
            [(224, 224)] * len(logits),
        )
        rows = [
            {"image_id": image, "category_id": label, "score": score, "bbox": [x, y, r - x, b - y]}
            for image, own in enumerate(
                processor.post_process_object_detection(output, least, sizes)
            )
            for score, label, (x, y, r, b) in zip(*(v.tolist() for v in own.values()), strict=True)
        ]
        return [row | {"id": 1 + i, "area": 1, "iscrowd": 0} for i, row in enumerate(rows)]

    def score(new: Outputs, old: Outputs) -> float:
        with redirect_stdout(io.StringIO()):
            truth = COCO()
            truth.dataset = {
                "images": [{"id": i} for i in range(sum(len(x[0]) for x in old))],
                "categories": [{"id": i} for i in range(old[0][0].shape[2])],
                "annotations": boxes(old, 0.5),
            }
            truth.createIndex()
            judge = COCOeval(truth, truth.loadRes(boxes(new, 0)), "bbox")
            for step in (judge.evaluate, judge.accumulate, judge.summarize):
                step()
        return 100 * float(judge.stats[0])

    model = transformers.AutoModelForObjectDetection.from_pretrained(name)
    return Case(
        model, batches(arrays["x_train"][::7][:samples]), batches(arrays["x_test"][::5]), score
    )


CASES = {"reader": reader, "reranker": reranker, "detector": detector}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("data", type=Path)
    parser.add_argument("--max-macs", type=float, default=0.5)
    parser.add_argument("--calibration", type=int, default=128)
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args()

    case = CASES[given.case](given.data, given.calibration)
    model = case.model.eval()
    small = gnnprune.prune(model, case.data, max_macs=given.max_macs, validation=case.validation)
    print(small.quality, flush=True)
    tiny = gnnprune.quantize(small, case.data, precisions=(8,))
    tiny.export_onnx(file := given.out / "model.onnx")
    session = onnxruntime.InferenceSession(file)
    feeds = (
        {x.name: batch[x.name].numpy() for x in session.get_inputs()} for batch in case.validation
    )
    new = [list(map(torch.from_numpy, session.run(None, feed)[:2])) for feed in feeds]
    with torch.no_grad():
        old = [list(model(**batch).values())[:2] for batch in case.validation]
    drop = case.score(old, old) - case.score(new, old)
    print(f"{tiny.quality}\nDrop of the file, by other code: {drop:.2f}")


if __name__ == "__main__":
    main()
