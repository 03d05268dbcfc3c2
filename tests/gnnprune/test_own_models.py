"""What users bring: transformers, detectors, their own operators, losses and limits."""

from dataclasses import dataclass

import networkx as nx
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import gnnprune
from gnnprune.cli import main
from tests.awkward import HardCodedView
from tests.helpers import convnet, images, relative_error, run_onnx, same_weights
from tests.spellings import chain

MAPS = list(torch.randn(2, 16, 3, 4, 4, generator=torch.Generator().manual_seed(0)))


def widths(result):
    return {layer.layer: len(layer.kept) for layer in result.cut.layers}


def reasons(result):
    return {pin.layer: pin.reason for pin in result.cut.pins}


@pytest.mark.parametrize(
    ("name", "projection"), [("separate heads", "q"), ("inferred heads", "qkv")]
)
def test_whole_heads_go_and_their_attributes_stay_true(name, projection, tmp_path):
    small = gnnprune.prune(chain(name), MAPS, ratio=0.5, keep=["0", r"1\.(inner|outer)"])
    small.save(tmp_path)
    original = chain(name)[1]
    for block in (small.model[1], gnnprune.load(tmp_path, model=chain(name))[1]):
        assert (block.num_heads, block.head_dim) == (original.num_heads // 2, original.head_dim)
        assert getattr(block, projection).out_features == 16 * len(projection)


def test_torchs_attention_layer_stays_consistent_on_its_fast_path():
    small = gnnprune.prune(chain("encoder layer").eval(), MAPS, max_macs=0.3, scorer="random")
    layer = small.model[1].layer.self_attn
    assert layer.embed_dim == layer.kdim == layer.num_heads * layer.head_dim < 24
    with torch.no_grad():
        fast = small.model(MAPS[0])
    torch.testing.assert_close(fast, small.model(MAPS[0]))


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(50, 16), nn.Parameter(torch.randn(16, 16))
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.out = nn.Linear(16, 3)

    def forward(self, input_ids, attention_mask):
        x = self.tokens(input_ids) + self.places[: input_ids.shape[1]]
        x = self.layer(x, src_key_padding_mask=attention_mask == 0)
        return self.out(x[:, 0])


def sentences(length, filler=0):
    generator = torch.Generator().manual_seed(length)
    mask = torch.arange(length) < torch.randint(2, length + 1, (24, 1), generator=generator)
    tokens = torch.randint(1, 50, (24, length), generator=generator).masked_fill(~mask, filler)
    return {"input_ids": tokens, "attention_mask": mask.long()}


def test_a_varying_length_is_no_channel_and_stays_free_in_onnx(tmp_path):
    data, other = [sentences(16), sentences(9)], sentences(5)
    small = gnnprune.prune(Text().eval(), data, max_macs=0.5)
    assert small.model.places.shape == (16, small.model.tokens.embedding_dim)
    tiny = gnnprune.quantize(small, data, precisions=(8,))
    assert not any(name.startswith("input:") for name in tiny.model.plan.activations)
    for result in (small, tiny):
        result.export_onnx(tmp_path / "model.onnx")
        exported = run_onnx(tmp_path / "model.onnx", **other)
        assert relative_error(exported, small.model(**other)) < 0.1


def test_what_fills_the_padding_does_not_change_the_refit():
    model = Text().eval()
    first, second = (
        gnnprune.prune(model, [sentences(16, filler)], max_macs=0.6, scorer="l2")
        for filler in (0, 7)
    )
    assert any(layer.refitted for layer in first.cut.layers)
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict())


class Detector(nn.Module):
    """Takes a list of images, and scores as many regions as pass a threshold."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Conv2d(16, 8, 4, 4))
        self.heads = nn.ModuleList([nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 4))])

    def forward(self, images, targets=None):
        regions = self.backbone(torch.stack(list(images))).flatten(2).mT.flatten(0, 1)
        chosen = [index for index, score in enumerate(regions[:, 0].tolist()) if score > -0.3]
        return {"boxes": self.heads[0](regions[chosen])}


def test_a_network_that_cannot_be_captured_is_pruned_in_parts(tmp_path):
    model, data = (
        Detector().eval(),
        [(tuple(torch.randn(4, 3, 32, 32)), [{}] * 4) for _ in range(4)],
    )
    small = gnnprune.prune(model, data, ratio=0.5, scorer="random")
    assert widths(small)["backbone.0"] < 16
    assert widths(small)["heads.0.0"] < 64
    assert widths(small)["backbone.2"] == 8
    assert "test_own_models.py:" in str(small)
    assert "on their own: backbone, heads.0" in str(small)

    small = gnnprune.prune(model, data, ratio=0.5, scorer="random", refit=False)
    trained = gnnprune.retrain(small, data, epochs=3)
    assert not same_weights(trained.model, small.model)
    trained.save(tmp_path)
    again = gnnprune.load(tmp_path, model=Detector())
    torch.testing.assert_close(again(data[0][0]), trained.model(data[0][0]))
    assert gnnprune.profile(again, data, runtime="torch").params == small.cut.params[1]


def test_a_network_with_nothing_to_capture_points_at_the_line():
    class Branching(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x) if x.sum() > 0 else -self[0](x))

    with pytest.raises(gnnprune.InputError, match=r"cannot capture.*test_own_models\.py:\d+"):
        gnnprune.prune(Branching(nn.Linear(4, 8), nn.Linear(8, 2)), [torch.ones(4, 4)], ratio=0.5)


def test_a_literal_size_is_reported_with_its_line():
    small = gnnprune.prune(HardCodedView(), [torch.randn(8, 3, 16, 16)], max_macs=0.6)
    assert "awkward.py:" in reasons(small)["second"]
    assert "whose size is a literal" in reasons(small)["second"]


class Three(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.first, self.second, self.out = nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 2)
        self.between = between

    def forward(self, x):
        return self.out(self.second(self.between(self, self.first(x).relu())).relu())


ROWS = list(torch.randn(2, 16, 6, generator=torch.Generator().manual_seed(0)))


def test_a_width_that_no_rule_sees_is_found_by_a_trial_cut():
    small = gnnprune.prune(Three(lambda _, x: x * float(np.log(x.shape[1]))), ROWS, ratio=0.5)
    assert (widths(small)["first"], widths(small)["second"]) == (8, 4)
    assert "differ from the gated network" in reasons(small)["first"]


def test_a_fault_at_one_channel_leaves_two():
    model = Three(lambda _, x: x[..., None].squeeze())
    small = gnnprune.prune(model, ROWS, ratio=0.5, scorer=lambda analysis, _: torch.arange(16.0))
    assert (widths(small)["first"], widths(small)["second"]) == (2, 6)


def test_channels_that_only_training_reads_stay():
    model = Three(lambda net, x: x + net.auxiliary(x) if net.training else x)
    model.auxiliary = nn.Linear(8, 1)
    small = gnnprune.prune(model, ROWS, ratio=0.5)
    assert "in train mode" in reasons(small)["first"]
    assert small.model.train()(ROWS[0]).shape == (16, 2)


def test_a_registered_rule_lets_channels_through_a_users_operator():
    @torch.library.custom_op("own_models::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    double.register_fake(torch.empty_like)
    model = Three(lambda _, x: double(x))
    assert (
        "no pruning rule" in reasons(gnnprune.prune(model, ROWS, ratio=0.5, scorer="l2"))["first"]
    )
    gnnprune.register_rule(double, "elementwise")
    assert gnnprune.prune(model, ROWS, ratio=0.75, scorer="l2").cut.channels == (16, 4)


@pytest.mark.parametrize(("cap", "kept"), [(0.25, (6, 6)), ({"fir.*": 0.5}, (4, 8))])
def test_a_layers_ratio_can_be_capped(cap, kept):
    model, options = Three(lambda _, x: x), {"scorer": lambda *_: torch.arange(16.0)}
    small = gnnprune.prune(model, ROWS, ratio=0.25, max_layer_ratio=cap, **options)
    assert (widths(small)["first"], widths(small)["second"]) == kept
    with pytest.raises(gnnprune.InputError, match="within max_layer_ratio"):
        gnnprune.prune(model, ROWS, ratio=0.8, max_layer_ratio=cap)


def test_a_users_loss_decides_what_matters_and_a_metric_is_reported():
    model = nn.Sequential(nn.Linear(6, 2), nn.Linear(2, 2, bias=False))
    nn.init.eye_(model[1].weight)
    data = [(x, torch.randn(16)) for x in ROWS]
    for column in (0, 1):

        def error(output, target, column=column):
            return (output[:, column] - target).square().mean()

        small = gnnprune.prune(model, data, ratio=0.5, loss=error, metric=error, refit=False)
        assert small.cut.layers[0].kept == (column,)
        assert small.metric[0] == pytest.approx(small.metric[1])
        trained = gnnprune.retrain(small, data, epochs=10, lr=0.05, loss=error, metric=error)
        assert trained.metric[1] < small.metric[1]


def test_inspect_lists_groups_and_pins_without_cutting():
    found = gnnprune.inspect(convnet(), images(), keep=["0"])
    assert [(group.sets, group.layers) for group in found.groups] == [(16, ("3",))]
    assert "0 keeps 8 channels: keep='0' protects them." in str(found)


@pytest.mark.parametrize("options", ["", "--input-shape 3 32 32"])
def test_the_inspect_command_writes_a_picture_and_graphml(options, tmp_path, capsys):
    assert main(["inspect", "--net", "lenet5", "--out", str(tmp_path), *options.split()]) == 0
    assert "226 prunable channel sets in 4 groups" in capsys.readouterr().out
    nodes = nx.read_graphml(tmp_path / "graph.graphml").nodes.values()
    assert sum(node["kind"] == "channel" and node["layer"] == "conv2" for node in nodes) == 16
    assert Image.open(tmp_path / "graph.png").width > 500


@dataclass
class Output:
    scores: torch.Tensor
    note: object


@pytest.mark.parametrize(
    "between",
    [
        lambda _, x: torch.stack([row.sin() for row in x]),
        lambda _, x: x + 0.1 * torch.randn_like(x),
        lambda _, x: nn.functional.dropout(x, 0.2),
    ],
    ids=["a loop over the samples", "noise", "dropout that stays on"],
)
def test_habits_that_a_trace_dislikes_pin_nothing(between):
    class Wrapped(Three):
        def forward(self, x):
            return Output(super().forward(x), object())

    data = [rows[:15] for rows in ROWS]
    small = gnnprune.retrain(gnnprune.prune(Wrapped(between), data, ratio=0.5), data)
    assert small.cut.channels == (16, 8)
    assert small.model(data[0]).scores.shape == (15, 2)
