"""Text as users store it gives the right tokens and labels, or a message that names the cause."""

import copy
import json
import tempfile
from pathlib import Path

import datasets
import pytest
import torch

from gnnprune.data.labels import ModelClasses
from gnnprune.data.text import opening
from gnnprune.opening.inputs import open_inputs
from gnnprune.pipeline.sample import Sample
from gnnprune.settings.common import Common
from mlbase.devices import seeded
from mlbase.errors import InputError
from mlbase.quality.meter import QualityMeter, Validation
from pruning.core.held_out import all_fingerprints
from tests import hub_folders
from tests.helpers import same_weights
from tests.hub_folders import WORDS, reviews, sentences

pytestmark = pytest.mark.filterwarnings("ignore:.*are cut to")


@pytest.fixture(scope="module")
def nets(tmp_path_factory):
    kinds = ("classifier", "tagger", "causal", "encoder")
    return {kind: hub_folders.save(kind, tmp_path_factory.mktemp(kind)) for kind in kinds}


@pytest.fixture
def opened(nets, tmp_path):
    def open_files(files, kind="classifier", data=None, **options):
        for name, content in files.items():
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return open_inputs(Common(nets[kind], data=data or str(tmp_path), device="cpu", **options))

    return open_files


def rows_of(split):
    """Each sample's tokens and its label, in the file's order."""
    batches = (split.batch(row[None]) for row in split.rows)
    return [
        (
            " ".join(WORDS[x] for x in batch.kwargs["input_ids"][0, 1:-1]),
            None if batch.target is None else batch.target[0].tolist(),
        )
        for batch in batches
    ]


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


QUOTED = [('" good film', 1), ('a " bad " plot', 0), ("NA", 1), ("null", 0), ("007", 1)]
PUBLISHED = 'text\tlabel\n"good film\t1\na "bad" plot\t0\nNA\t1\nnull\t0\n007\t1\n'
SAVED = 'Text;Label\r\n"""good film";POS\r\n"a ""bad""\nplot";neg\r\nNA;1.0\r\nnull;0\r\n007;1\r\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("test.tsv", PUBLISHED),
        ("test.tsv", PUBLISHED.encode("utf-16")),
        ("test.tsv", SAVED.replace(";", "\t")),
        ("test.tsv", SAVED.replace(";", "\t").replace("\nplot", " plot")),
        ("test.csv", SAVED.encode("utf-8-sig")),
        ("dev [1].jsonl", lines(*({"id": 3, "review": x, "label": y} for x, y in QUOTED))),
        ("eval.json", json.dumps([{"text": x, "label": y} for x, y in QUOTED], indent=1)),
        ("test.json", json.dumps(dict(zip(("text", "label"), zip(*QUOTED), strict=True)))),  # noqa: B905
        ("test.tsv", PUBLISHED.replace("NA", "\ufefftext\tlabel\nNA")),
        ("test.tsv", PUBLISHED.replace("\t1", "\t1E+00").replace("\t0", "\t0.0e+00")),
    ],
    ids=[
        *("published", "utf-16", "two-lines", "spreadsheet", "bom", "json"),
        *("list", "columns", "joined", "exponents"),
    ],
)
def test_a_files_texts_and_labels_are_read_as_written(opened, name, content):
    assert rows_of(opened({"train.tsv": reviews(4), name: content}).test) == QUOTED


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a,b,c\ngood,bad,1\n", {}, "'a', 'b', 'c', and it is not clear which holds the text"),
        ("text,stars\ngood,1\n", {}, "not clear which holds the label"),
        ("text,label\ngood,1\n", {"text_column": ("txet",)}, "Did you mean text"),
        ("text,label\ngood,1\n", {"label_column": "lable"}, "Did you mean label"),
        (
            "text,label\ngood,1\nbad,2\n",
            {},
            "row 2: the model lacks the label '2'. It has NEG, POS",
        ),
        ("text,label\ngood,1\nbad,-1\n", {}, "lacks the label '-1'"),
        ("text,label\ngood,1\nbad,\n", {}, "row 2 has no label"),
        ("text,label\ngood,1\n ,0\n", {}, "row 2: the text in 'text' is empty"),
        ("text,label\ngood, bad,1\n", {}, r"line 2 has 3 cell\(s\), and the header 2"),
        ('text,label\n"good,1\na "bad" film,0\n', {}, "line 2: a quote opens a cell"),
        ('text,label\na,0\n"good,1\nthe, film,0\nbad",0\n', {}, "line 3: .* the next 2 row"),
        ('label,text\n1,"good\n0,bad"\n', {}, "line 2: .* the next 1 row"),
        ("Export,,\nid,text,label\n1,good,1\n", {}, "not clear which holds the text"),
        ("text,label\n", {}, "a header and no rows"),
        ("text,label\ngood,1\n", {}, "only 1 texts, too few"),
        ("text,label\ngood,1\n", {"max_length": 25}, "more than the 24"),
        ("text,label\ngood,1\n", {"mean": (0.5,)}, "--mean has no use"),
    ],
)
def test_a_mistake_is_named(opened, content, options, message):
    with pytest.raises(InputError, match=message):
        opened({"all.csv": content}, **options)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lines(*[{"text": "a"}] * 499) + '{"text": "a"\n{"text": "a"}\n', "line 500 is not valid"),
        (lines(*[{"text": ["a film", "the plot"]}] * 2), "row 1: 'text' holds a list of texts"),
        ('{"text": "a", "text": "the"}', "a key twice"),
        ('{"text": "a \\ud83d"}', "cut inside a character"),
        ('{"text": "a"}\n7\n', "row 2 is not an object"),
    ],
    ids=range(5),
)
def test_a_mistake_in_json_is_named(opened, content, message):
    with pytest.raises(InputError, match=message):
        opened({"all.jsonl": content})


def test_a_text_of_several_lines_with_commas_is_one_text(opened):
    table = 'text,label\n"good, a film\nthe, plot\na",1\n"a, bad\nfilm",0\n'
    inputs = opened({"train.csv": table, "test.csv": table})
    assert rows_of(inputs.test) == [("good , a film the , plot a", 1), ("a , bad film", 0)]


def test_lines_that_quotes_join_in_a_single_column_are_named(opened):
    table = 'text\na\n"good\nfilm\nbad"\nthe\n'
    with pytest.warns(UserWarning, match="line 3: quotes make one text of several lines"):
        inputs = opened({"train.csv": table, "test.csv": table}, "encoder")
    assert [text for text, _ in rows_of(inputs.test)] == ["a", "good film bad", "the"]


def test_reading_makes_no_copy_that_a_kill_could_leave(opened, tmp_path, monkeypatch):
    datasets.Dataset.from_dict({"text": ["a"], "label": [1]}).to_parquet(tmp_path / "test.parquet")
    opened({"train.tsv": reviews(4)})
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    # The tokenizer's files pass through a temporary folder, and hold none of the data.
    monkeypatch.setattr("gnnprune.zoo.companions._saved_tokenizer", lambda _: {})
    assert rows_of(opened({}).test) == [("a", 1)]


def test_one_saved_dataset_is_read(opened, tmp_path):
    rows = {"text": sentences(10), "label": [0, 1] * 5}
    datasets.Dataset.from_dict(rows).with_format("torch").save_to_disk(tmp_path)
    inputs = opened({})
    assert [len(inputs.train.rows), len(inputs.test.rows)] == [8, 2]
    assert inputs.train.labels.tolist() == rows["label"]


@pytest.mark.parametrize("name", ["{} stars", "{}"])
def test_labels_that_count_from_one_are_never_shifted(name, tmp_path):
    names = {index: name.format(index + 1) for index in range(5)}
    net = hub_folders.save("classifier", tmp_path / "net", id2label=names)

    def classes(train, test, **options):
        for split, labels in (("train", train), ("test", test)):
            rows = "".join(f"good,{label}\n" for label in labels.split())
            (tmp_path / f"{split}.csv").write_text(f"text,label\n{rows}")
        inputs = open_inputs(Common(net, data=str(tmp_path), device="cpu", **options))
        return inputs.test.labels.tolist()

    assert classes("1 5", "1 4.0") == [0, 3]
    assert classes("0 4", "1 4") == [1, 4]
    assert classes("1 4", "1 4", classes=("1,2,3,4,5",)) == [0, 3]
    assert classes("1 4", "1 4", classes=("0,1,2,3,4",)) == [1, 4]
    if "stars" in name:
        with pytest.raises(InputError, match=r"'1' is ambiguous. It may be '1 stars', or .*'2 st"):
            classes("1 2 3 4", "1 4")


def test_an_order_of_classes_is_not_trusted_against_their_names():
    model = ModelClasses(("NEGATIVE", "POSITIVE"))
    assert model.of_ordered(["pos", "neg"], "it") == [1, 0]
    with pytest.raises(InputError, match="lacks the label 'fresh'"):
        model.of_ordered(["fresh", "rotten"], "it")
    with pytest.warns(UserWarning, match="matched by their order"):
        assert ModelClasses(("LABEL_0", "LABEL_1")).of_ordered(["pos", "neg"], "it") == [0, 1]


@pytest.mark.parametrize("named", ["BertForMaskedLM", "BertModel"])
@pytest.mark.parametrize("has_pooler", [True, False])
def test_a_checkpoint_without_its_pretraining_head_is_an_encoder(named, has_pooler, tmp_path):
    net = hub_folders.save("encoder", folder := tmp_path / "net")
    encoder = hub_folders.model("encoder")
    encoder.pooler = encoder.pooler if has_pooler else None
    encoder.save_pretrained(folder)
    stored = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stored | {"architectures": [named]}))
    (data := tmp_path / "all.txt").write_text("\n".join(sentences(10)))
    settings = Common(net, data=str(data), device="cpu")
    inputs = open_inputs(settings)
    assert inputs.task.name == "embedding"
    assert same_weights(inputs.model, encoder)
    blank = open_inputs(settings, random_weights=True).model
    assert blank.state_dict().keys() == encoder.state_dict().keys()


@pytest.mark.parametrize(
    ("problem", "task"), [("multi_label_classification", "multi-label"), ("regression", "outputs")]
)
def test_the_config_tells_scores_that_exclude_no_others(problem, task, tmp_path):
    net = hub_folders.save("classifier", tmp_path / "net", problem_type=problem)
    (data := tmp_path / "all.txt").write_text("\n".join(sentences(10)))
    assert open_inputs(Common(net, data=str(data), device="cpu")).task.name == task


def test_an_empty_text_beside_the_label_0_is_no_blank_row(opened):
    with pytest.raises(InputError, match="row 2: the text in 'text' is empty"):
        opened({"all.jsonl": lines({"text": "a", "label": 1}, {"text": None, "label": 0})})


def test_batches_shrink_aloud_where_the_logits_would_not_fit(opened, monkeypatch):
    monkeypatch.setattr(opening, "_LARGEST_OUTPUT", 3 * 8 * len(WORDS))
    inputs = opened({"all.txt": "\n".join(sentences(40))}, "causal", max_length=8)
    with pytest.warns(UserWarning, match="holds 3 samples and not 64"):
        assert max(map(len, [*inputs.test, *inputs.train.for_training(64)])) == 3


def test_pairs_named_classes_and_cut_texts(opened):
    table = f"premise,hypothesis,gold\ngood,{'bad ' * 9},yes\nthe plot,a,no\n"
    options = {"label_column": "gold", "classes": ("yes", "no"), "max_length": 6}
    with pytest.warns(UserWarning, match="1 of the 2 texts of .* are cut to 6 tokens"):
        inputs = opened({"train.csv": table, "val.csv": table}, **options)
    assert rows_of(inputs.test) == [("good [SEP] bad bad", 0), ("the plot [SEP] a", 1)]


@pytest.mark.parametrize("prefix", ["", "hf:"])
def test_stored_class_names_are_matched_and_a_secret_test_split_is_passed_over(
    opened, tmp_path, monkeypatch, prefix
):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".cache")
    kinds = {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["pos", "neg"])}
    for name, labels in {"train": [0, 1, 1], "validation": [0, -1, 1], "test": [-1] * 3}.items():
        rows = {"text": ["good", "film", "bad"], "label": labels}
        split = datasets.Dataset.from_dict(rows, datasets.Features(kinds))
        split.to_parquet(tmp_path / f"{name}-00000-of-00001.parquet")
    with pytest.warns(UserWarning) as heard:
        inputs = opened({}, data=f"{prefix}{tmp_path}")
    assert rows_of(inputs.test) == [("good", 1), ("bad", 0)]
    said = " ".join(str(warning.message) for warning in heard)
    assert "has no labels, so validation" in said
    assert "1 of the 3 rows" in said


def test_splits_are_chosen_by_name_or_held_out(opened, tmp_path):
    files = {"sst.train.tsv": reviews(20), "dev_a.tsv": reviews(3), "dev_b.tsv": reviews(4)}
    with pytest.raises(InputError, match=r"dev_a.tsv and dev_b.tsv. Choose one with --test-split"):
        opened(files)
    assert len(opened({}, test_split="dev_b").test.rows) == 4
    assert len(opened({}, test_split="dev_b", test_samples=2).test.rows) == 2
    alone = opened({}, data=str(tmp_path / "sst.train.tsv"))
    assert sorted([*alone.train.rows, *alone.test.rows]) == list(range(20))
    assert "16 training and 4 test texts, held out from sst.train.tsv" in alone.describe_data()


def test_a_words_tag_goes_to_its_first_token(opened):
    rows = lines({"tokens": ["plots", "Paris a", "the"], "ner_tags": ["O", "B-LOC", "I-LOC"]})
    inputs = opened({"train.jsonl": rows, "test.jsonl": rows}, "tagger")
    assert rows_of(inputs.test) == [("plot ##s Paris a the", [-100, 0, -100, 1, -100, 2, -100])]
    with pytest.raises(InputError, match=r"row 1 has 2 word\(s\) and 1 tag"):
        opened({"test.jsonl": lines({"tokens": ["a", "the"], "tags": [0]})}, "tagger")


def test_running_text_is_cut_into_windows_and_gives_the_models_own_perplexity(opened):
    text = "\n\n".join(sentences(9))
    inputs = opened({"valid.txt": text, "test.txt": text}, "causal", max_length=16)
    ids = hub_folders.tokenizer()(text, add_special_tokens=False, return_tensors="pt").input_ids
    windows = ids.split(16, 1)
    assert len(ids[0]) % 16 > 1
    with torch.no_grad():
        summed = sum(inputs.model(x, labels=x).loss * (x.numel() - 1) for x in windows)
    expected = float((summed / (ids.numel() - len(windows))).exp())
    assert inputs.task.measure(inputs.model, inputs.test).value == pytest.approx(expected, 1e-4)
    assert "windows of 16 tokens, from valid.txt and test.txt" in inputs.describe_data()


def test_an_encoder_reads_lines_and_says_how_many_are_blank(opened):
    with pytest.warns(UserWarning, match="1 of the 3 rows of .* are blank"):
        inputs = opened({"train.txt": "good\n\nbad\n", "test.txt": "a\n"}, "encoder")
    assert (inputs.task.name, rows_of(inputs.train)) == (
        "embedding",
        [("good", None), ("bad", None)],
    )


def test_batches_hold_every_text_once_with_little_padding(opened):
    train = opened({"train.tsv": reviews(600), "test.tsv": reviews(2)}).train
    tokens = int(train.samples.lengths.sum())
    for split in (train, train.for_training(16)):
        with seeded(0):
            masks = [batch.kwargs["attention_mask"] for batch in split]
        assert (len(masks), sum(map(len, masks)), sum(x.sum() for x in masks)) == (
            *(len(split), 600, tokens),
        )
        assert sum(x.numel() for x in masks) < 1.1 * tokens
        assert [x.shape[1] for x in masks] != sorted(x.shape[1] for x in masks)


def test_a_model_whose_files_do_not_fit_is_refused(tmp_path):
    (data := tmp_path / "all.tsv").write_text(reviews(10))

    def refusal(name, kind="classifier", gone=(), config=(), **changes):
        net = hub_folders.save(kind, folder := tmp_path / name, **changes)
        stored = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(stored | dict(config)))
        for path in (path for pattern in gone for path in Path(folder).glob(pattern)):
            path.unlink()
        with pytest.raises(InputError) as caught:
            open_inputs(Common(net, data=str(data), device="cpu"))
        return str(caught.value)

    head = {"architectures": ["BertForSequenceClassification"]}
    assert "such as classifier.bias, so they would be random" in refusal("a", "encoder", (), head)
    assert "would be random" in refusal("b", config={"intermediate_size": 8})
    assert "has no tokenizer" in refusal("c", gone=["tokenizer*"])
    assert "no folder with a config.json" in refusal("d", gone=["config.json"])
    assert "knows only 12 tokens" in refusal("e", vocab_size=12)
    own = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    assert "run no code from a model's files" in refusal("f", config=own)
    assert "transformers does not ship" in refusal("g", config={"architectures": ["pipeline"]})


@pytest.mark.parametrize("seed", range(3))
def test_plain_texts_are_set_aside_in_runs_since_neighbours_are_alike(seed, opened, tmp_path):
    texts = [" ".join(WORDS[-1 - int(digit)] for digit in f"{n:03}") for n in range(201)]
    files, path = {"all.txt": "\n".join(texts)}, str(tmp_path / "all.txt")
    inputs = opened(files, "encoder", path, split_seed=seed)
    assert len(inputs.test.rows) == 40 and (inputs.test.rows.diff() > 1).sum() <= 8
    whole = inputs.train.joined(inputs.test)
    aside = Sample.draw(inputs.model, whole, 64, spare=40, seed=seed).spare
    assert set(all_fingerprints(aside, inputs.task)) == set(
        all_fingerprints(inputs.test, inputs.task)
    )


def test_the_interval_allows_for_documents_that_lose_unlike_amounts(opened, tmp_path):
    documents = [text for text in dict.fromkeys(sentences(40)) if " " in text][:8]
    lines = "\n".join(text for text in documents for _ in range(30))
    inputs = opened({"train.txt": lines, "test.txt": lines}, "encoder")
    changed = copy.deepcopy(inputs.model)
    with torch.no_grad():
        for weight in changed.parameters():
            weight += 0.02 * torch.randn_like(weight)

    def quality(batches):
        meter = QualityMeter(inputs.model, inputs.task, Validation(batches))
        return meter.of_module(changed)

    alone, in_runs = quality(list(inputs.test)), quality(inputs.test.in_runs())
    assert in_runs.after == pytest.approx(alone.after)
    # There are 8 draws and not 240, so the error is about 30 ** 0.5 times as large.
    assert 4 < in_runs.error / alone.error < 12
    assert in_runs.bound > alone.bound
