"""What any release saved still opens. `scripts/write_format_samples.py` made the samples."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import gnnprune
from gnn.scorer import GNNScorer
from gnnprune.parser import COMMANDS
from gnnprune.reports.record import Record
from gnnprune.runs.config import with_config
from gnnprune.runs.folders import Run
from gnnprune.settings.evaluation import EvaluateSettings
from gnnprune.settings.training import TrainSettings
from mlbase.checkpoints import load_checkpoint
from mlbase.io.files import FORMAT, read_tensors
from pruning.methods.channels.statistics import ChannelStatistics
from quant.bits.sensitivity_files import read_sensitivities
from tests.helpers import analysed, convnet


@pytest.fixture(params=range(1, FORMAT + 1))
def samples(request):
    return Path(__file__).with_name(f"v{request.param}")


@pytest.mark.parametrize(("kind", "tolerance"), [("pruned", 1e-5), ("quantized", 2e-3)])
def test_models_give_the_outputs_that_they_gave(samples, kind, tolerance):
    stored, _ = read_tensors(samples / "outputs.safetensors", "sample")
    model = gnnprune.load(samples / "evaluate/prune-0.7" / kind)
    torch.testing.assert_close(model(stored["images"]), stored[kind], atol=tolerance, rtol=0)


@pytest.mark.parametrize("version", range(2, FORMAT + 1))
def test_a_stock_model_needs_no_instance(version):
    folder = Path(__file__).with_name(f"v{version}") / "stock"
    stored, _ = read_tensors(folder / "outputs.safetensors", "sample")
    torch.testing.assert_close(gnnprune.load(folder)(stored["input_ids"]).logits, stored["logits"])


@pytest.mark.parametrize("version", range(3, FORMAT + 1))
def test_a_model_with_factors_folded_tokens_and_smaller_images_opens(version):
    folder = Path(__file__).with_name(f"v{version}") / "methods"
    stored, _ = read_tensors(folder / "outputs.safetensors", "sample")
    torch.testing.assert_close(
        gnnprune.load(folder)(stored["images"]).logits, stored["logits"], atol=1e-4, rtol=0
    )


# What db743d8 gives for `analysed(convnet())`, with the scorer that every format's samples hold.
RELEASED_SCORES = """0.41959 0.41246 0.42505 0.42457 0.41994 0.42149 0.42456 0.42261 0.41664 0.43011
    0.42495 0.42645 0.41264 0.42013 0.42560 0.41924 0.42133 0.43292 0.41504 0.42717 0.40721 0.40917
    0.43024 0.42492"""
# The same for the bundled scorer of db743d8, which reads the full features.
BUNDLED_SCORES = """0.36808 0.19447 0.18433 -0.02113 0.08688 -0.03532 0.51602 -0.00112 -0.49800
    0.03374 0.11867 -0.30874 -0.88629 0.13844 -0.22924 -0.58389 0.37241 -0.62476 -0.89938 0.45585
    -2.27356 -1.13697 -0.06614 0.23977"""


def assert_scores(scorer, analysis, expected, tolerance):
    scores = scorer(analysis, analysis.price("macs")).tolist()
    assert scores == pytest.approx([float(x) for x in expected.split()], abs=tolerance)


def test_the_scorer_and_its_checkpoint_give_the_scores_that_they_gave(samples):
    analysis, expected = analysed(convnet()), RELEASED_SCORES
    scorer = GNNScorer.load(samples / "train/scorer.safetensors")
    assert_scores(scorer, analysis, expected, 2e-5)
    for parameter in scorer.network.parameters():
        parameter.data.zero_()
    optimizer = torch.optim.Adam(scorer.network.parameters())
    history = load_checkpoint(
        samples / "train/checkpoints/scorer.safetensors", scorer.network, optimizer
    )
    assert len(history) == 1
    assert_scores(scorer, analysis, expected, 2e-5)


def test_the_full_features_give_the_scores_that_they_gave():
    analysis = analysed(convnet())
    # Statistics are drawn at random, so these are the ones that the scores came from.
    stored = load_file(Path(__file__).with_name("released-statistics.safetensors"))
    vars(analysis)["statistics"] = ChannelStatistics(**stored)
    released = Path(__file__).with_name("released-scorer.safetensors")
    assert_scores(GNNScorer.load(released), analysis, BUNDLED_SCORES, 2e-3)


def test_results_and_sensitivities_open(samples):
    [run] = Record.read(samples / "evaluate").runs
    assert list(run.stages) == ["pruned", "retrained", "quantized"]
    layers = read_sensitivities([samples / "evaluate/prune-0.7/sensitivity-4bit.csv"]).layers
    # In format 3's sample, the first layer stays in float.
    first = [] if samples.name == "v3" else ["conv1"]
    assert [x.layer for x in layers] == [*first, "conv2", "fc1", "fc2", "fc3"]


@pytest.mark.parametrize(
    ("command", "settings"), [("train", TrainSettings), ("evaluate", EvaluateSettings)]
)
def test_a_run_file_and_its_yaml_give_the_same_settings(samples, command, settings):
    stored = with_config(samples / command, command, COMMANDS[command].options, {})
    assert settings(**stored) == settings(**Run.read(samples / command).settings)
