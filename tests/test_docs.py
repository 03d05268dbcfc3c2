"""The manual's examples run, and its links and options exist."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch
from torch import nn

import gnnprune
from energy import find_hardware
from gnnprune.parser import COMMANDS, parse
from tests.helpers import convnet, images, relative_error, run_onnx

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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
    pattern = (
        r"(?:^gnnprune |python )(train|evaluate|quantize|inspect|profile|kit)(?:\.py)? ([^#&\n]*)"
    )
    for name, options in re.findall(pattern, "".join(blocks(page, "sh")), re.MULTILINE):
        _, given = parse([name, *shlex.split(options)])
        COMMANDS[name].settings(**{key: value for key, value in given.items() if key != "out"})


def test_the_readmes_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, x = {"model": convnet(), "loader": images()}, torch.randn(3, 3, 8, 8)
    exec(blocks("README.md", "python")[0], names)
    assert relative_error(run_onnx("model.onnx", input=x), names["tiny"].model(x)) < 0.05


def test_the_example_of_a_factory_runs():
    names = {"gnnprune": gnnprune, "torch": torch, "nn": nn, "model": convnet(), "data": images()}
    exec(blocks("docs/quantization.md", "python")[0], names)
    assert set(names["tiny"].model.program.tensors["8.weight:codes"].unique().tolist()) == {-1, 1}


def test_the_example_of_hardware_is_read(tmp_path):
    (tmp_path / "chip.yaml").write_text(blocks("docs/energy.md", "yaml")[0])
    assert find_hardware(tmp_path / "chip.yaml").dram_per_bit == 4


def test_the_example_without_labels_still_denoises():
    errors = runpy.run_path(str(ROOT / "examples/no_labels.py"))["main"]()
    assert errors["pruned"] < 1.2 * errors["original"] < 0.5 * errors["none"]
