"""The manual's examples run, and its links, paths and options exist."""

import ast
import re
import runpy
import shlex
from pathlib import Path

import onnxruntime
import pytest
import torch
from torch import nn

import gnnprune
from energy.hardware_files import find_hardware
from gnnprune.parser import COMMANDS, parse
from mlbase.tasks.finding import TASKS
from tests import hub_folders
from tests.helpers import convnet, images, relative_error, run_onnx, trained_convnet

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FOLDERS = "gnnprune|gnn|quant|pruning|energy|graphs|mlbase|tests|benchmarks|scripts|examples"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_parse(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
    pattern = rf"(?:^gnnprune |python )({'|'.join(COMMANDS)})(?:\.py)? ([^#&\n]*)"
    for name, options in re.findall(pattern, "".join(blocks(page, "sh")), re.MULTILINE):
        _, given = parse([name, *shlex.split(options)])
        COMMANDS[name].settings(**{key: value for key, value in given.items() if key != "out"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_paths_that_a_page_names_exist(page):
    paths = re.findall(rf"(?<![\w/])(?:{FOLDERS})/[\w/*]*(?:\.\w+)?", page.read_text())
    assert [path for path in paths if not any(ROOT.glob(path))] == []


def test_the_readme_lists_every_page_and_the_tutorial_first():
    listed = re.findall(r"^\| \[.*?\]\((docs/.*?)\)", PAGES[0].read_text(), re.MULTILINE)
    assert listed[0] == "docs/tutorial.md"
    assert sorted(ROOT / page for page in listed) == PAGES[1:]


def test_the_architecture_names_every_folder():
    text = (ROOT / "docs/architecture.md").read_text()
    packages = [path for path in ROOT.glob("*/*/__init__.py") if "tests" not in path.parts[-3:]]
    folders = [path.parent.relative_to(ROOT).as_posix() for path in packages]
    assert [folder for folder in folders if f"| `{folder}/`" not in text.replace(", ", " | ")] == []


def test_the_tutorial_prints_what_it_shows(tmp_path, monkeypatch, capsys):
    """Another processor may round otherwise, so the words must match and the figures be near."""
    monkeypatch.chdir(tmp_path)
    names, page = {}, "docs/tutorial.md"
    for code, shown in zip(blocks(page, "python"), blocks(page, "text"), strict=True):
        exec(code, names)
        both = capsys.readouterr().out, shown
        words = [re.sub(r"[+-]?\d[\d,.e-]*", "0", text).split() for text in both]
        assert words[0] == words[1]
        got, expected = (re.findall(r"^[\w ]+: ([\d.]+)%$", text, re.MULTILINE) for text in both)
        assert list(map(float, got)) == pytest.approx(list(map(float, expected)), abs=3)


def test_the_examples_of_tasks_and_of_several_budgets_run():
    names = {"gnnprune": gnnprune, "model": convnet(), "data": images(), "test_data": images()}
    for code in blocks("docs/tasks.md", "python") + blocks("docs/python-api.md", "python"):
        exec(code, names)
    assert names["quality"].name == "centred cosine"
    assert names["mild"].cut.macs[1] > names["deep"].cut.macs[1]


def test_the_tasks_are_listed_in_the_order_in_which_they_are_tried():
    section = (
        (ROOT / "docs/tasks.md").read_text().split("\n## How the task is found")[1].split("\n#")[0]
    )
    assert re.findall(r"^\| `([\w-]+)`", section, re.MULTILINE) == list(TASKS)


def test_the_readmes_first_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gnnprune.pipeline.search.steps._MOST_CUTS", 1)
    model, data = trained_convnet()
    names = {"gnnprune": gnnprune, "model": model, "data": data[:8], "dev": data[8:]}
    exec(blocks("README.md", "python")[0], names)
    x = data[0][0]
    assert relative_error(run_onnx("small/onnx/model.onnx", input=x), names["best"].model(x)) < 0.05
    assert names["best"].quality.drop <= 1


def test_the_readmes_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hub_folders.save("classifier", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    exec(blocks("README.md", "python")[1], names := {"texts": hub_folders.sentences(64)})
    x = hub_folders.tokenizer()(["a good film"], return_tensors="pt")
    assert (
        relative_error(run_onnx("tiny/onnx/model.onnx", **x), names["tiny"].model(**x).logits)
        < 0.05
    )


def test_the_example_of_a_factory_runs():
    names = {"gnnprune": gnnprune, "torch": torch, "nn": nn, "model": convnet(), "data": images()}
    exec(blocks("docs/quantization.md", "python")[0], names)
    assert set(names["tiny"].model.program.tensors["8.weight:codes"].unique().tolist()) == {-1, 1}


def test_the_example_of_hardware_is_read(tmp_path):
    (tmp_path / "chip.yaml").write_text(blocks("docs/energy.md", "yaml")[0])
    assert find_hardware(tmp_path / "chip.yaml").dram_per_bit == 4


def test_the_example_of_a_detector_has_one_output_and_its_metadata(tmp_path):
    runpy.run_path(str(ROOT / "examples/detector_outputs.py"))["main"](tmp_path / "detector.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "detector.onnx")
    assert [x.name for x in session.get_outputs()] == ["predictions"]
    assert ast.literal_eval(session.get_modelmeta().custom_metadata_map["names"])[1] == "dog"


def test_the_example_without_labels_still_denoises():
    errors = runpy.run_path(str(ROOT / "examples/no_labels.py"))["main"]()
    assert errors["pruned"] < 1.2 * errors["original"] < 0.5 * errors["none"]
