"""From a model through prune, save, load, export and 8 bits, with each step checked on inputs of
other sizes than the calibration's."""

import copy
import random
import warnings

import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode
from torch_geometric import nn as geometric
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader

import gnnprune
from tests.helpers import as_if_trained, relative_error
from tests.spellings import Composed


class Custom(nn.Module):
    def __init__(self, forward, **members):
        super().__init__()
        self.run = forward
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.run(self, *inputs)


def dense(inputs, hidden, outputs):
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def from_file(result, path, inputs):
    result.export_onnx(path)
    session = onnxruntime.InferenceSession(path)
    names = [value.name for value in session.get_inputs()]
    given = [inputs[0][name] for name in names] if isinstance(inputs[0], Data) else inputs
    feed = {name: tensor.numpy() for name, tensor in zip(names, given, strict=True)}
    return torch.from_numpy(session.run(None, feed)[0])


@torch.no_grad()
def check_whole_path(model, data, other, folder, max_macs=0.8):
    blank, path = copy.deepcopy(model.eval()), folder / "model.onnx"
    small = gnnprune.prune(model, data, max_macs=max_macs)
    wanted = small.model(*other)
    assert wanted.shape == model(*other).shape
    assert relative_error(from_file(small, path, other), wanted) < 1e-3
    tiny = gnnprune.quantize(small, data, precisions=(8,))
    assert relative_error(tiny.model(*other), wanted) < 0.1
    assert relative_error(from_file(tiny, path, other), wanted) < 0.1
    for result in (small, tiny):
        result.save(folder)
        torch.testing.assert_close(gnnprune.load(folder, blank)(*other), result.model(*other))
    return small


@pytest.mark.parametrize("seed", range(3))
def test_a_random_network(seed, tmp_path):
    model, other = as_if_trained(Composed(random.Random(seed))), torch.randn(3, 3, 6, 8)
    try:
        model(other)
    except RuntimeError:  # Some blocks state the size of their map.
        other = torch.randn(3, 3, 4, 4)
    # The exporter fixes the length of some recurrent layers, and a warning says so.
    if any(isinstance(part, nn.RNNBase | nn.RNNCellBase) for part in model.modules()):
        other = torch.randn(3, 3, 4, 4)
    check_whole_path(model, [torch.randn(32, 3, 4, 4) for _ in range(2)], (other,), tmp_path)


def test_a_layer_that_reads_a_stored_table(tmp_path):
    def forward(net, x):
        return net.main(x) + net.positions(net.table)

    members = {"main": dense(8, 32, 4), "positions": dense(2, 16, 4)}
    model = Custom(forward, **members, table=nn.Parameter(torch.randn(5, 2)))
    check_whole_path(model, [torch.randn(64, 5, 8)], (torch.randn(3, 5, 8),), tmp_path)


def test_graphs_in_batches(tmp_path):
    def forward(net, graphs):
        x = net.second(net.first(graphs.x, graphs.edge_index).relu(), graphs.edge_index)
        return net.head(geometric.global_add_pool(x.relu(), graphs.batch))

    layers = {"first": geometric.GINConv(dense(5, 24, 24)), "second": geometric.SAGEConv(24, 24)}
    sizes = [6 + index % 5 for index in range(45)]
    graphs = [Data(torch.randn(n, 5), torch.randint(n, (2, 3 * n))) for n in sizes]
    model, other = (
        Custom(forward, **layers, head=nn.Linear(24, 2)),
        Batch.from_data_list(graphs[40:]),
    )
    small = check_whole_path(model, DataLoader(graphs[:40], 10), (other,), tmp_path, 0.2)
    assert small.model.second.lin_l.weight.shape < (24, 24)


def top_two(net, x):
    weights, chosen = net.router(x).softmax(1).topk(2)
    total = torch.zeros_like(x)
    for number, expert in enumerate(net.experts):
        rows, place = torch.where(chosen == number)
        if len(rows) == 0:
            continue
        total.index_add_(0, rows, expert(x[rows]) * weights[rows, place, None])
    return total


def test_experts_meet_a_budget_on_the_work_that_they_really_do(tmp_path):
    def macs(network):
        with FlopCounterMode(display=False) as counter:
            network(torch.cat(data))
        return counter.get_total_flops()

    experts = nn.ModuleList(dense(8, 32, 8) for _ in range(3))
    model = Custom(top_two, router=nn.Linear(8, 3), experts=experts)
    data = [torch.randn(48, 8) for _ in range(3)]
    small = check_whole_path(model, data, (torch.randn(2, 8),), tmp_path)
    assert 0.7 < macs(small.model) / macs(model) <= 0.805


def test_a_scattered_mean_and_a_dead_filter(tmp_path):
    def forward(net, x, owner):
        states = net.items(x).transpose(0, 1)
        sums = states.new_zeros(2, *states.shape[1:])
        index = owner.T[..., None].expand_as(states)
        return net.head(sums.scatter_reduce(0, index, states, "mean").transpose(0, 1))

    def inputs(size):
        return torch.randn(size, 7, 4), torch.randint(2, (size, 7))

    model = Custom(forward, items=nn.Sequential(dense(4, 16, 16), nn.ReLU()), head=dense(16, 16, 3))
    model.items[0][2].weight.data[:8] *= 1e-10
    model.items[0][2].bias.data[:8] = 0.5
    check_whole_path(model, [(inputs(32), None) for _ in range(2)], inputs(5), tmp_path)


def test_a_cached_grid_and_an_output_of_the_inputs_size(tmp_path):
    def forward(net, x):
        if net.grid.shape[-1] != x.shape[-1]:
            net.grid = torch.linspace(0, 1, x.shape[-1])
        return F.interpolate(net.layers(x), x.shape[2:]) + net.grid

    layers = nn.Sequential(nn.Conv2d(2, 16, 2, 2), nn.ReLU(), nn.Conv2d(16, 2, 1))
    model, data = Custom(forward, layers=layers, grid=torch.zeros(0)), [torch.randn(32, 2, 8, 8)]
    check_whole_path(model, data, (torch.randn(3, 2, 10, 14),), tmp_path)


def test_a_size_that_chooses_a_path_is_refused_by_the_quantized_network():
    model = Custom(
        lambda net, x: net.layers(x) * (1 if x.shape[1] > 4 else -1), layers=dense(3, 8, 2)
    )
    tiny = gnnprune.quantize(model, [torch.randn(16, 6, 3)], precisions=(8,))
    with pytest.raises(gnnprune.InputError, match=r"captured where input_0.shape\[1\] > 4"):
        tiny.model(torch.randn(16, 3, 3))


def test_a_product_with_no_price_is_listed():
    model = Custom(lambda net, x: torch.cdist(net.layers(x), net.centres), layers=dense(4, 16, 8))
    model.centres = nn.Parameter(torch.randn(5, 8))
    with pytest.warns(UserWarning, match="cdist"):
        gnnprune.prune(model, [torch.randn(32, 4)], max_macs=0.7)


def detect(net, x):
    features = net.body(x)
    scores = features.square().sum(1)
    found = [row for row, score in zip(features, scores.tolist(), strict=True) if score > 0]
    return net.heads["boxes"](torch.stack(found))


@torch.no_grad()
def test_a_network_that_cannot_be_captured_whole_is_quantized_in_parts(tmp_path):
    def detector():
        return Custom(
            detect, body=dense(6, 32, 16), heads=nn.ModuleDict({"boxes": dense(16, 32, 4)})
        )

    model, data, x = detector(), [torch.randn(32, 6) for _ in range(2)], torch.randn(5, 6)
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        tiny = gnnprune.quantize(
            model, data, compression=0.22, overrides={"body.0": {"bits_weights": 8}}
        )
    [said] = (str(warning.message) for warning in heard if warning.category is UserWarning)
    assert "only its parts are quantized: body, heads.boxes" in said
    assert tiny.quantization.achieved <= 0.22
    assert list(tiny.quantization.bits) == ["body.0", "body.2", "heads.boxes.0", "heads.boxes.2"]
    assert 0 < relative_error(tiny.model(x), model(x)) < 0.1
    tiny.save(tmp_path / "first")
    gnnprune.open(tmp_path / "first", detector()).save(tmp_path / "second")
    assert torch.equal(gnnprune.load(tmp_path / "second", detector())(x), tiny.model(x))
    with pytest.raises(gnnprune.InputError, match="depends on the data"):
        tiny.export_onnx(tmp_path / "model.onnx")
    with pytest.raises(gnnprune.InputError, match="quantized already"):
        gnnprune.prune(tiny, data, max_macs=0.5)
    with pytest.raises(
        gnnprune.InputError, match="Training needs a network that is captured whole"
    ):
        gnnprune.quantize(model, data, qat_epochs=1)
