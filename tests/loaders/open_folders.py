"""Each folder in its real loader, beside what gnnprune's own result answered. `run` calls this."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime_genai as genai
import pytest
import torch
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
from optimum import onnxruntime as optimum
from sentence_transformers import SentenceTransformer
from transformers import AutoTokenizer

WORK = Path(os.environ["WORK"])
FOLDERS = WORK / "folders"
IN_NODE = """import { pipeline } from "@huggingface/transformers";
const model = await pipeline("feature-extraction", process.argv[1], { dtype: "fp32" });
const vectors = await model(JSON.parse(process.argv[2]), { pooling: "mean", normalize: true });
console.log(JSON.stringify(vectors.tolist()));"""


def opened(kind, monkeypatch):
    """By the lines in its model card."""
    monkeypatch.chdir(FOLDERS)
    lines = (FOLDERS / kind / "README.md").read_text().split("```python\n")[1].split("```")[0]
    exec(lines, names := {})
    return names["model"], np.load(FOLDERS / f"{kind}.npz")


def label_of(kind, index):
    return json.loads((FOLDERS / kind / "config.json").read_text())["id2label"][str(index)]


def test_sentence_transformers(monkeypatch):
    model, ours = opened("encoder", monkeypatch)
    pooled = (ours["last_hidden_state"] * ours["attention_mask"][..., None]).sum(1)
    pooled /= np.linalg.norm(pooled, axis=1, keepdims=True)
    assert (model.encode(ours["texts"].tolist()) * pooled).sum(1).min() > 0.999
    assert model.max_seq_length == 256


def test_fastembed_and_transformers_js_give_the_same_vectors():
    folder, texts = str(FOLDERS / "encoder"), ["A short one.", "word " * 400, "Ünïcode, too."]
    expected = SentenceTransformer(folder, backend="onnx").encode(texts)
    TextEmbedding.add_custom_model("small", PoolingType.MEAN, True, ModelSource(hf="small"), 384)
    found = list(TextEmbedding("small", specific_model_path=folder).embed(texts))
    np.testing.assert_allclose(found, expected, atol=1e-5)
    command = ["node", "--input-type=module", "-e", IN_NODE, folder, json.dumps(texts[::2])]
    printed = subprocess.run(command, cwd=WORK, capture_output=True, check=True).stdout
    assert (json.loads(printed) * expected[::2]).sum(1).min() > 0.9995


def test_a_classifier_names_its_labels(monkeypatch):
    model, ours = opened("classifier", monkeypatch)
    scores, labels = torch.tensor(ours["logits"]).softmax(1).max(1)
    found = model(ours["texts"].tolist())
    assert [x["label"] for x in found] == [label_of("classifier", int(x)) for x in labels]
    assert [x["score"] for x in found] == pytest.approx(scores.tolist(), abs=0.02)


def test_a_tagger_names_its_tags(monkeypatch):
    model, ours = opened("tagger", monkeypatch)
    tags = [label_of("tagger", x) for x in ours["logits"][0].argmax(1)]
    found = model(str(ours["texts"][0]))
    assert [x["entity"] for x in found] == [tags[x["index"]] for x in found]
    assert {x["word"]: x["entity"] for x in found}["Paris"] == "B-LOC"


def test_a_reader_gives_spans(monkeypatch):
    model, ours = opened("reader", monkeypatch)
    start, end = (ours[f"{side}_logits"][0].argmax() for side in ("start", "end"))
    found = model(question=str(ours["questions"][0]), context=str(ours["texts"][0]))["answer"]
    assert found == model.tokenizer.decode(ours["input_ids"][0, start : end + 1]) == "Angela Merkel"


def test_a_cross_encoder_scores_pairs(monkeypatch):
    model, ours = opened("reranker", monkeypatch)
    pairs = list(zip(ours["questions"].tolist(), ours["texts"].tolist(), strict=True))
    assert model.predict(pairs) == pytest.approx(ours["logits"][:, 0], abs=0.15)


def test_an_image_classifier_names_its_class(monkeypatch):
    model, ours = opened("images", monkeypatch)
    assert model(str(ours["image"]))[0]["label"] == label_of("images", ours["logits"].argmax())


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_optimum_generates_a_padded_batch(kind, monkeypatch):
    pipeline, ours = opened(kind, monkeypatch)
    assert isinstance(pipeline.model, optimum.ORTModel) and pipeline.model.can_use_cache
    inputs = {name: torch.tensor(ours[name]) for name in ("input_ids", "attention_mask")}
    tokens = pipeline.model.generate(**inputs, max_new_tokens=6, do_sample=False, num_beams=1)
    assert tokens.tolist() == ours["tokens"].tolist()
    assert pipeline(str(ours["texts"][0]), max_new_tokens=4)[0]["generated_text"]


def test_genai_generates():
    folder, ours = str(FOLDERS / "gpt2"), np.load(FOLDERS / "gpt2.npz")
    model, text = genai.Model(folder), str(ours["texts"][0])
    prompt = genai.Tokenizer(model).encode(text)
    assert prompt.tolist() == AutoTokenizer.from_pretrained(folder)(text)["input_ids"]
    generator = genai.Generator(model, genai.GeneratorParams(model))
    generator.append_tokens(prompt)
    for _ in range(6):
        generator.generate_next_token()
    assert generator.get_sequence(0)[-6:].tolist() == ours["tokens"][0, -6:].tolist()
