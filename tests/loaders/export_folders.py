"""Quantize published models, export each as a folder, and note what our own result answers."""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

import gnnprune
from gnnprune.data.folders import images_under

TEXTS = ["Angela Merkel visited Paris in May.", "A dull, lifeless film that is far too long."]
QUESTIONS = ["Who visited Paris?", "What is too long?"]
MODELS = {
    "encoder": "sentence-transformers/all-MiniLM-L6-v2",
    "classifier": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "tagger": "dslim/bert-base-NER",
    "reader": "distilbert/distilbert-base-cased-distilled-squad",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "images": "microsoft/resnet-50",
    "gpt2": "distilbert/distilgpt2",
    "t5": "google-t5/t5-small",
}


def data_for(kind, texts, images):
    if kind in ("reader", "reranker"):
        queries = (" ".join(x.split()[:6]) + "?" for x in texts[::4] for _ in range(4))
        return list(zip(queries, texts, strict=False))
    if kind == "t5":
        return [(f"summarize: {x}", " ".join(x.split()[:12])) for x in texts]
    return images if kind == "images" else texts


@torch.no_grad()
def answers(kind, model, images):
    if kind == "images":
        image = Image.open(path := next(images_under(images))).convert("RGB")
        inputs = transformers.AutoImageProcessor.from_pretrained(MODELS[kind])(
            image, return_tensors="pt"
        )
        return {"logits": model(**inputs).logits, "image": str(path.resolve())}
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[kind])
    if kind == "gpt2":
        tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    texts = [f"translate English to German: {x}" for x in TEXTS] if kind == "t5" else TEXTS
    pair = (QUESTIONS, texts) if kind in ("reader", "reranker") else (texts,)
    inputs = tokenizer(*pair, padding=True, return_tensors="pt")
    found = {"texts": texts, "questions": QUESTIONS, **inputs}
    if kind in ("gpt2", "t5"):
        return found | {"tokens": model.generate(**inputs, max_new_tokens=6, do_sample=False)}
    return found | {key: x for key, x in model(**inputs).items() if isinstance(x, torch.Tensor)}


if __name__ == "__main__":
    file, images, out = map(Path, sys.argv[1:])
    lines = (" ".join(x.split()[:40]) for x in file.read_text().splitlines())
    texts = [x for x in lines if len(x.split()) > 8][:256]
    for kind, name in MODELS.items():
        if not (noted := out / f"{kind}.npz").exists():
            data = data_for(kind, texts, images)
            result = gnnprune.quantize(name, data, precisions=(8,), calibration=64)
            result.export(out / kind)
            np.savez(noted, **answers(kind, result.model, images))
            print(f"{name}\n{result.quality}", flush=True)
