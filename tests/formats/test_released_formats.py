"""What any release saved still opens. `scripts/write_format_samples.py` made the samples."""

from pathlib import Path

import pytest
import torch

import gnnprune
from gnn import GNNScorer
from gnnprune.parser import parse, switches_of
from gnnprune.reports.record import Record
from gnnprune.runs.config import read_config
from gnnprune.runs.folders import Run
from gnnprune.settings import EvaluateSettings, TrainSettings
from quant import read_sensitivities
from tests.helpers import analysed, convnet
from trainloop import FORMAT, read_tensors
from trainloop.checkpoints import load_checkpoint


@pytest.fixture(params=range(1, FORMAT + 1))
def samples(request):
    return Path(__file__).with_name(f"v{request.param}")


@pytest.mark.parametrize(("kind", "tolerance"), [("pruned", 1e-5), ("quantized", 2e-3)])
def test_models_give_the_outputs_that_they_gave(samples, kind, tolerance):
    stored, _ = read_tensors(samples / "outputs.safetensors", "sample")
    model = gnnprune.load(samples / "evaluate/prune-0.7" / kind)
    torch.testing.assert_close(model(stored["images"]), stored[kind], atol=tolerance, rtol=0)


def test_the_scorer_and_its_checkpoint_open(samples):
    scorer, analysis = GNNScorer.load(samples / "train/scorer.safetensors"), analysed(convnet())
    scores = scorer(analysis, analysis.price("macs"))
    optimizer = torch.optim.Adam(scorer.network.parameters())
    history = load_checkpoint(
        samples / "train/checkpoints/scorer.safetensors", scorer.network, optimizer
    )
    assert len(history) == 1
    assert torch.equal(scorer(analysis, analysis.price("macs")), scores)


def test_results_and_sensitivities_open(samples):
    [run] = Record.read(samples / "evaluate").runs
    assert list(run.stages) == ["pruned", "retrained", "quantized"]
    assert (
        len(read_sensitivities([samples / "evaluate/prune-0.7/sensitivity-4bit.csv"]).layers) == 5
    )


@pytest.mark.parametrize(
    ("command", "settings"), [("train", TrainSettings), ("evaluate", EvaluateSettings)]
)
def test_a_run_file_and_its_yaml_give_the_same_settings(samples, command, settings):
    arguments, _ = read_config(samples / command, command, switches_of(command))
    assert settings(**parse([command, *arguments])[1]) == settings(
        **Run.read(samples / command).settings
    )
