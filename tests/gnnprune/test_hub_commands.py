"""The commands on `hf:` models, and a stock collator's batches from Python."""

import json
import sys
from pathlib import Path

import datasets
import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch.utils.data import DataLoader

import gnnprune
from gnnprune.opening.inputs import open_inputs
from gnnprune.pipeline.sample import Sample
from gnnprune.settings.common import Common
from gnnprune.zoo.image_processors import preprocessing_of
from mlbase.errors import InputError
from tests import hub_folders
from tests.gnnprune.commands import command, results_in
from tests.hub_folders import reviews, sentences

QUICK = "--calibration 32 --device cpu"


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    Path("reviews").mkdir()
    Path("reviews/train.tsv").write_text(reviews(80))
    Path("reviews/dev.tsv").write_text(reviews(30, seed=1))


def test_a_reranker_is_tested_on_whole_queries_with_their_relevance(no_exports):
    net, model = hub_folders.save("reranker", "Model"), hub_folders.model("reranker")
    queries = [x for x in sorted(set(sentences(60))) if len(x) < 30][:20]
    rows = ["query\tpassage\trelevance"]
    for number, query in enumerate(queries):
        passages = [" ".join(x.split()[:4]) for x in sentences(10, seed=number)]
        pairs = hub_folders.tokenizer()([query] * 10, passages, padding=True, return_tensors="pt")
        scores = model(**pairs).logits[:, 0]
        rows += [
            f"{query}\t{x}\t{int(y == scores.max())}" for x, y in zip(passages, scores, strict=True)
        ]
    Path("pairs.tsv").write_text("\n".join(rows))
    inputs = open_inputs(Common(net=net, data="pairs.tsv")).with_validation()
    for split in (inputs.test, inputs.validation.batches):
        assert set(split.queries[split.rows].unique(return_counts=True)[1].tolist()) == {10}
    options = "--max-macs 0.7 --scorer l2 --precisions none --retrain-epochs 0 --out cut"
    assert command(f"evaluate --net {net} --data pairs.tsv {QUICK} {options}") == 0
    record = results_in("cut")
    assert (record["measure"], record["original"]["accuracy"]) == ("nDCG@10", pytest.approx(100))
    assert "nDCG@10 against each cost" in Path("cut/report.html").read_text()


@pytest.mark.parametrize(
    ("kind", "changes", "columns", "task"),
    [
        ("reranker", {}, "text\tlabel", "classification"),
        ("reranker", {"problem_type": "regression"}, "text\tlabel", "outputs"),
        ("reader", {}, "question\tcontext", "question-answering"),
        (
            "classifier",
            {"problem_type": "multi_label_classification"},
            "text\tlabel",
            "multi-label",
        ),
    ],
)
def test_the_commands_find_the_task_from_the_model_and_the_data(kind, changes, columns, task):
    second = sentences(40, seed=1) if kind == "reader" else ["0", "1"] * 20
    rows = map("\t".join, zip(sentences(40), second, strict=True))
    Path("rows.tsv").write_text("\n".join([columns, *rows]))
    net = hub_folders.save(kind, "Model", **changes)
    drawn = open_inputs(Common(net=net, data="rows.tsv")).calibration()
    assert drawn.task.name == task and (kind != "reader" or drawn.task.pairs)


def test_a_classifier_goes_from_its_folder_to_a_report(capsys, no_exports):
    net = hub_folders.save("classifier", "Model")
    source = f"--net {net} --data reviews --text-column sentence --max-length 20"
    assert command(f"train {source} {QUICK} --epochs 1 --steps 1") == 0
    assert command(f"evaluate {QUICK} --max-macs 0.7 --precisions none --out cut") == 0

    texts, record = sentences(30, seed=1), results_in("cut")
    encoded = hub_folders.tokenizer()(texts, padding=True, return_tensors="pt")
    labels = torch.tensor(["good" in text for text in texts])
    for model, stage in (
        (hub_folders.model("classifier"), record["original"]),
        (gnnprune.load("cut/macs-0.7/pruned"), record["runs"][0]["stages"]["retrained"]),
    ):
        right = model(**encoded).logits.argmax(1) == labels
        assert stage["accuracy"] == pytest.approx(100 * right.float().mean())
    assert f"at the median of {no_exports[0].inputs[0].shape[1]} tokens" in record["timing"]
    assert "--text-column sentence --max-length 20" in Path("cut/report.html").read_text()
    assert command("evaluate --resume cut") == 0
    assert command("evaluate --config cut --resume cut") == 0
    assert "has finished already" in capsys.readouterr().out

    Path("Model").rename("gone")
    assert command("profile --model cut/macs-0.7/pruned --runtime torch") == 0


def test_a_portable_cut_is_written_for_from_pretrained(no_exports):
    net = hub_folders.save("classifier", "Model")
    options = "--max-macs 0.8 --precisions none --retrain-epochs 0 --scorer l2 --portable --out cut"
    assert command(f"evaluate --net {net} --data reviews {QUICK} {options}") == 0
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(
        "cut/macs-0.8/pretrained"
    )
    encoded = hub_folders.tokenizer()(sentences(4), padding=True, return_tensors="pt")
    expected = gnnprune.load("cut/macs-0.8/pruned")(**encoded).logits
    torch.testing.assert_close(stock(**encoded).logits, expected)


def test_a_perplexity_is_shown_as_a_number(capsys, no_exports):
    net = hub_folders.save("causal", "model")
    Path("all.txt").write_text("\n".join(sentences(60)))
    source = f"--net {net} --data all.txt --max-length 12 {QUICK}"
    cut = "--max-macs 0.8 --retrain-epochs 0 --precisions none --scorer l2"
    assert command(f"evaluate {source} {cut} --out cut") == 0
    figure = f"{results_in('cut')['original']['accuracy']:.2f}"
    shown, page = capsys.readouterr().out, Path("cut/report.html").read_text()
    assert f"original: perplexity {figure}, accuracy" in shown
    assert figure in page and f"{figure}%" not in shown + page and "perplexity, %" not in page

    saved = "--model cut/macs-0.8/pruned --data all.txt"
    assert command(f"quantize {saved} {QUICK} --precisions 8 --out bits") == 0
    shown = capsys.readouterr().out
    assert "windows of 12 tokens" in shown and "measured perplexity" in shown


def test_an_image_model_gets_its_processors_pixels_and_its_own_class_numbers():
    net, draw = hub_folders.save("vit", "model"), np.random.default_rng(0)
    images = [Image.fromarray(draw.integers(256, size=(12, 20, 3), dtype=np.uint8)) for _ in "ab"]
    for split in ("train", "test"):
        for name, image in zip(("cat", "Dog"), images, strict=True):
            Path("pets", split, name).mkdir(parents=True)
            image.save(f"pets/{split}/{name}/0.png")
    [batch] = open_inputs(Common(net, data="pets", device="cpu")).test
    expected = transformers.ViTImageProcessor(size=8)(images[::-1], return_tensors="pt")
    torch.testing.assert_close(batch.kwargs, dict(expected), atol=0.01, rtol=0)
    assert batch.target.tolist() == [0, 1]
    for split in ("train", "test"):
        Path("pets", split, "cat").rename(f"pets/{split}/fox")
    with pytest.raises(InputError, match="lacks the label 'fox'"):
        open_inputs(Common(net, data="pets", device="cpu"))


def test_a_processors_crop_is_found_and_what_cannot_be_followed_is_said():
    found = preprocessing_of(transformers.ConvNextImageProcessor(size={"shortest_edge": 28}), "it")
    assert (found.resize, found.crop, found.stretch) == (32, 28, False)
    with pytest.warns(UserWarning, match="does more than resize"):
        preprocessing_of(transformers.MobileViTImageProcessor(), "it")


def test_a_processor_that_swaps_the_colours_is_refused(tmp_path):
    net = hub_folders.save("vit", tmp_path / "net")
    transformers.MobileViTImageProcessor(size=8, crop_size=8).save_pretrained(tmp_path / "net")
    for index in range(6):
        Image.new("RGB", (8, 8)).save(tmp_path / f"{index}.png")
    with pytest.warns(UserWarning), pytest.raises(InputError, match="changes colours"):
        open_inputs(Common(net, data=str(tmp_path), device="cpu"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--net hf:nobody/nothing", "hf:nobody/nothing is no folder, and no id that opens"),
        ("--net hf:./nothing", "is no folder with a config.json"),
        ("--net hf:model", "The model reads text, and --data demo gives none"),
        ("--net hf:model --data hf:nobody/nothing", "cannot be opened as a data set"),
        ("--net hf:model --data reviews --train-original 1", "not models of text"),
        ("--net lenet5 --data reviews/dev.tsv", "is for a model of text"),
        ("--net lenet5 --max-length 5", "--max-length has no use"),
    ],
)
def test_a_mistake_is_one_message_and_leaves_no_run(options, message, capsys):
    hub_folders.save("classifier", "model")
    capsys.readouterr()
    assert command(f"train {options}") == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line and not Path("runs").exists()


def test_without_the_extra_one_message_says_what_to_install(monkeypatch, capsys):
    for name in ("transformers", "datasets"):
        monkeypatch.setitem(sys.modules, name, None)
    assert command("evaluate --net hf:any/model --data reviews") == 2
    assert capsys.readouterr().err.endswith("extra hf: pip install transformers datasets\n")


def test_a_config_cannot_choose_code_for_attention():
    net = hub_folders.save("classifier", "model")
    config = json.loads((path := Path("model/config.json")).read_text())
    names = ("attn_implementation", "_attn_implementation", "_attn_implementation_internal")
    path.write_text(json.dumps(config | dict.fromkeys(names, "nobody/kernel")))
    model = open_inputs(Common(net, data="reviews", device="cpu")).model
    assert model.config._attn_implementation == "sdpa"


def test_a_model_of_text_is_inspected_without_data(capsys):
    assert command(f"inspect --net {hub_folders.save('encoder', 'model')} --input-shape 9") == 0
    assert "intermediate.dense" in capsys.readouterr().out


def collated(kind, collator, label=None):
    tokenizer = hub_folders.tokenizer()
    fixed = {} if collator in COLLATORS else {"padding": "max_length", "max_length": 24}
    rows = [{"idx": 0, **tokenizer(text, **fixed)} for text in sentences(24)]
    for index, row in enumerate(rows if label else ()):
        row[label] = [index % 3] * len(row["input_ids"]) if kind == "tagger" else index % 2
    if collator == "torch":
        return DataLoader(datasets.Dataset.from_list(rows).with_format("torch"), 8)
    collate = COLLATORS[collator](tokenizer) if not fixed else transformers.default_data_collator
    return DataLoader(rows, 8, collate_fn=collate)


COLLATORS = {
    "padding": transformers.DataCollatorWithPadding,
    "tags": transformers.DataCollatorForTokenClassification,
    "masks": transformers.DataCollatorForLanguageModeling,
    "next": lambda tokenizer: transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
}


@pytest.mark.parametrize(
    ("kind", "collator", "label", "task", "measure"),
    [
        ("classifier", "padding", "label", "classification", "accuracy"),
        ("classifier", "padding", None, "classification", "top-1 agreement"),
        ("classifier", "default", "label", "classification", "accuracy"),
        ("classifier", "torch", "label", "classification", "accuracy"),
        ("tagger", "tags", "labels", "tokens", "accuracy"),
        ("tagger", "tags", None, "tokens", "top-1 agreement"),
        ("masked", "masks", None, "tokens", "accuracy"),
        ("causal", "next", None, "language-model", "perplexity"),
        ("causal", "padding", None, "language-model", "perplexity"),
        ("encoder", "padding", None, "embedding", "centred cosine"),
        ("encoder", "padding", "label", "embedding", "centred cosine"),
    ],
)
def test_a_stock_collators_batches_show_the_task(kind, collator, label, task, measure):
    model = hub_folders.model(kind)
    drawn = Sample.draw(model, collated(kind, collator, label), 24)
    assert (drawn.task.name, drawn.task.padding.place.argument) == (task, "attention_mask")
    assert drawn.task.measure(model, drawn.batches, model).name == measure


def test_a_stock_model_is_pruned_and_retrained_on_a_stock_loader():
    model, loader = hub_folders.model("tagger"), collated("tagger", "tags", "labels")
    small = gnnprune.retrain(gnnprune.prune(model, loader, max_macs=0.7, scorer="l2"), loader)
    assert small.model(**next(iter(loader))).loss.isfinite()
