"""`export(folder)`, the forms that a model and its data may take, and the command `compress`."""

import json
import os
from pathlib import Path

import datasets
import numpy as np
import onnx
import pytest
import torch
import transformers
from PIL import Image
from torch import nn

import gnnprune
from gnnprune.cli import main
from gnnprune.opening.given import open_given
from gnnprune.pipeline.search.candidates import CandidateMaker
from tests import hub_folders
from tests.helpers import convnet, images, relative_error, run_onnx

TEXTS = hub_folders.sentences(160)
MODULES = [
    {"path": "", "type": "sentence_transformers.models.Transformer"},
    {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_encoder(folder="encoder", **prompts):
    hub_folders.save("encoder", folder)
    Path(folder, "1_Pooling").mkdir()
    files = {
        "modules.json": MODULES,
        "1_Pooling/config.json": {"pooling_mode_cls_token": True},
        "sentence_bert_config.json": {"max_seq_length": 10},
        "config_sentence_transformers.json": prompts,
    }
    for name, content in files.items():
        Path(folder, name).write_text(json.dumps(content))
    return folder


def files_in(folder):
    paths = (x for x in Path(folder).rglob("*") if x.is_file() and x.name[0] != ".")
    return {x.relative_to(folder).as_posix(): x.read_bytes() for x in paths}


def interface_of(path):
    graph = onnx.load(path).graph
    sizes = {x.name: x.type.tensor_type.shape.dim for x in (*graph.input, *graph.output)}
    return {name: [x.dim_param or x.dim_value for x in own] for name, own in sizes.items()}


def batches_of(model, data, **options):
    given = open_given(model, data, None, options.get("tokenizer"), None, unpacks=False)
    return given.data.batch(given.data.rows)


@pytest.mark.filterwarnings("ignore:.*are cut to 10 tokens")
def test_a_sentence_encoders_folder_survives_saving_and_holds_nothing_private(tmp_path):
    small = gnnprune.quantize(tmp_path / save_encoder(), TEXTS, precisions=(8,))
    assert small.task.vectors[0][1].modes == ("cls",)
    small.save("saved")
    os.rename("encoder", "gone")  # noqa: PTH104
    gnnprune.open("saved").export("small")
    files = files_in("small")
    assert sorted(files) == [
        *("1_Pooling/config.json", "README.md", "config.json", "config_sentence_transformers.json"),
        *("modules.json", "onnx/model.onnx", "report.html", "sentence_bert_config.json"),
        *("special_tokens_map.json", "tokenizer.json", "tokenizer_config.json"),
    ]
    for secret in (str(tmp_path), max(TEXTS, key=len)):
        assert not any(secret.encode() in content for content in files.values())
    axes = ["batch_size", "sequence_length"]
    assert interface_of("small/onnx/model.onnx") == {
        "input_ids": axes,
        "attention_mask": axes,
        "last_hidden_state": [*axes, 16],
    }
    card = files["README.md"].decode()
    assert str(small.quality) in card and "SentenceTransformer('small'" in card and " ms " in card
    tokenizer = transformers.AutoTokenizer.from_pretrained("small")
    x = tokenizer(["a good film " * 9], truncation=True, return_tensors="pt")
    assert x["input_ids"].shape == (1, 10)
    assert relative_error(run_onnx("small/onnx/model.onnx", **x), small.model(**x)[0]) < 0.05


def test_files_in_the_newer_spelling_are_written_in_the_one_that_every_loader_reads():
    newer = [x | {"type": x["type"].replace("models", "base.modules.any")} for x in MODULES]
    Path(save_encoder(), "modules.json").write_text(json.dumps(newer))
    Path("encoder/1_Pooling/config.json").write_text(
        '{"embedding_dimension": 16, "pooling_mode": "max"}'
    )
    found = open_given("encoder", ["good"], None, None, None, unpacks=False).origin.companions
    pooling = found.stated("1_Pooling/config.json")
    assert found.stated("modules.json") == MODULES and pooling["word_embedding_dimension"] == 16
    assert [key for key, x in pooling.items() if x is True] == [
        "pooling_mode_max_tokens",
        "include_prompt",
    ]


def test_texts_take_the_default_prompt_or_each_in_turn():
    prompts = {"query": "film ", "document": "plot "}
    ids = batches_of(save_encoder(prompts=prompts), ["good"] * 3).kwargs["input_ids"]
    assert [hub_folders.WORDS[x] for x in ids[:, 1]] == ["good", "film", "plot"]
    folder = save_encoder("other", prompts=prompts, default_prompt_name="document")
    assert set(batches_of(folder, ["good"] * 3).kwargs["input_ids"][:, 1].tolist()) == {7}


@pytest.mark.parametrize(
    "form",
    [
        lambda rows: rows,
        iter,
        lambda rows: [(text, ["neg", "POS"][label]) for text, label in rows],
        lambda rows: [(text, np.int64(label)) for text, label in rows],
        lambda rows: [{"sentence": text, "label": label} for text, label in rows],
        lambda rows: {"text": [x[0] for x in rows], "label": [x[1] for x in rows]},
        lambda rows: datasets.Dataset.from_list([{"text": x, "label": y} for x, y in rows]),
    ],
)
def test_labelled_rows_in_any_form_give_the_same_batch(form):
    rows, tokenizer = [("good film", 1), ("a bad plot", 0)], hub_folders.tokenizer()
    batch = batches_of(hub_folders.model("classifier"), form(rows), tokenizer=tokenizer)
    assert batch.kwargs["input_ids"].tolist() == [[2, 4, 6, 3, 0], [2, 16, 5, 7, 3]]
    assert batch.target.tolist() == [1, 0]


def test_a_second_text_is_no_label():
    hub_folders.save("reranker", "reranker")
    batch = batches_of("reranker", [("good", "film"), ("good", "plot")])
    assert batch.kwargs["input_ids"].tolist() == [[2, 4, 3, 6, 3], [2, 4, 3, 7, 3]]
    assert batch.target is None


@pytest.mark.parametrize(
    ("data", "has_tokenizer", "cause"),
    [
        (TEXTS, False, "Give tokenizer="),
        ([("good", "POS"), ("bad", "NEGG")], True, "lacks the label 'NEGG'"),
        (["good", ("bad", 0)], True, "row 2 has another form"),
        (["good", 3], True, "row 2: 'text' holds 3"),
        ([TEXTS[:8], TEXTS[8:16]], True, "Give each text its own row"),
    ],
)
def test_data_that_cannot_be_read_is_refused_with_the_cause(data, has_tokenizer, cause):
    tokenizer = hub_folders.tokenizer() if has_tokenizer else None
    with pytest.raises(gnnprune.InputError, match=cause):
        gnnprune.compress(hub_folders.model("classifier"), data, tokenizer=tokenizer)


def test_a_folder_of_images_goes_through_the_models_processor():
    hub_folders.save("vit", "vit")
    Path("images").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 255, (40, 9, 9, 3), "u1")):
        Image.fromarray(pixels).save(f"images/{index}.png")
    gnnprune.prune("vit", "images", max_macs=0.9).export("small")
    assert interface_of("small/onnx/model.onnx")["pixel_values"][:2] == ["batch_size", 3]
    assert transformers.AutoImageProcessor.from_pretrained("small").size["height"] == 8
    assert transformers.AutoConfig.from_pretrained("small").id2label[1] == "cat"


def test_a_first_argument_takes_its_keyword_and_a_lacking_mask_is_refused():
    vit = gnnprune.prune(hub_folders.model("vit"), [torch.randn(16, 3, 8, 8)], max_macs=0.9)
    vit.export("vit")
    assert list(interface_of("vit/onnx/model.onnx")) == ["pixel_values", "logits"]
    bert = gnnprune.prune(
        hub_folders.model("classifier"), [torch.randint(9, (16, 6))], max_macs=0.9
    )
    with pytest.raises(gnnprune.InputError, match="takes no attention_mask"):
        bert.export("bert")
    assert sorted(x.name for x in Path().iterdir()) == ["vit"]


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = convnet(), nn.Linear(4, 2)

    def forward(self, x):
        return {"scores": (scores := self.body(x)), "boxes": self.head(scores)}


def test_a_plain_module_keeps_the_outputs_and_metadata_that_are_asked_for():
    small, x = gnnprune.prune(TwoHeads(), [x for x, _ in images()], max_macs=0.8), images()[0][0]
    small.export("small", outputs=["boxes"], metadata={"names": {0: "cat"}, "stride": 32})
    assert sorted(files_in("small")) == ["README.md", "onnx/model.onnx", "report.html"]
    stated = {x.key: x.value for x in onnx.load("small/onnx/model.onnx").metadata_props}
    assert (stated["names"], stated["stride"]) == ("{0: 'cat'}", "32")
    assert (
        relative_error(run_onnx("small/onnx/model.onnx", input=x), small.model(x)["boxes"]) < 1e-4
    )
    small.export_onnx("both.onnx", outputs=[1, 0])
    assert list(interface_of("both.onnx")) == ["input", "boxes", "scores"]
    with pytest.raises(gnnprune.InputError, match="no output 'box': 0 is 'scores', 1 is 'boxes'"):
        small.export_onnx("other.onnx", outputs="box")


def test_a_folder_is_replaced_whole_and_only_if_it_is_ours(monkeypatch):
    small = gnnprune.prune(convnet(), images(), max_macs=0.8)
    small.export("small")
    before = files_in("small")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("gnnprune.deploy.folder.model_card", lambda *_: 1 / 0)
        small.export("small", metadata={"new": 1})
    assert files_in("small") == before
    small.export("small", metadata={"new": 1})
    assert files_in("small")["onnx/model.onnx"] != before["onnx/model.onnx"]
    Path("small/README.md").write_text("Mine")
    with pytest.raises(gnnprune.InputError, match=r"README\.md, which was changed"):
        small.export("small")


def test_a_recipe_cannot_name_a_file_outside_the_folder():
    hub_folders.save("classifier", "classifier")
    gnnprune.prune("classifier", TEXTS, max_macs=0.9).save("saved")
    recipe = Path("saved/recipe.json")
    recipe.write_text(recipe.read_text().replace('"tokenizer.json"', '"../tokenizer.json"'))
    with pytest.raises(gnnprune.InputError, match="no name of a config"):
        gnnprune.open("saved")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("./absent --data texts.txt --out small", "is no folder with a config.json"),
        ("classifier --data empty.txt --out small", "empty.txt is empty"),
        ("classifier --data texts.txt --out classifier", "which no export wrote"),
        ("classifier --data texts.txt --out small --outputs 3", "There is no output 3"),
        ("classifier --out small", "needs a model, and samples"),
    ],
)
def test_the_command_refuses_mistakes_before_it_writes(options, cause, capsys):
    hub_folders.save("classifier", "classifier")
    Path("texts.txt").write_text("\n".join(TEXTS))
    Path("empty.txt").touch()
    assert main(["compress", *options.split()]) == 2
    assert cause in capsys.readouterr().err
    assert not list(Path().glob("small*"))


def test_the_command_writes_its_best_when_interrupted_and_then_goes_on(monkeypatch, capsys):
    hub_folders.save("classifier", "classifier")
    Path("texts.txt").write_text("\n".join(TEXTS))
    Path("dev.tsv").write_text(hub_folders.reviews(50, seed=1))
    command = [
        "compress",
        "classifier",
        "--data",
        "texts.txt",
        "--validation",
        "dev.tsv",
        "--out",
        "small",
        "--max-drop",
    ]

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(CandidateMaker, "finish", interrupt)
        assert main([*command, "0"]) == 130
    assert "interrupted" in Path("small/README.md").read_text()
    assert main([*command, "2"]) == 2
    assert "--max-drop is 0.0 there" in capsys.readouterr().err
    assert main([*command, "0"]) == 0
    printed = capsys.readouterr().out
    assert (
        "Going on" in printed
        and "plain 8 bits: " in printed
        and "original: " not in printed.split("plain")[0]
    )
    assert "on 50 validation samples" in printed and "pipeline(" in printed
    assert [x.name for x in Path().glob("small*")] == ["small"]
