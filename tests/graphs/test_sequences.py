"""Recurrent layers, packed sequences and bags take any sizes, in the module and in the file."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from graphs.ir.runner import run
from graphs.ir.signature import Signature
from graphs.ir.tracing.capture import capture
from graphs.runtime.onnx_files import Runtime
from mlbase.batches import Batch, Layout
from tests.graphs.networks import (
    Net,
    assert_file_equals,
    assert_survives,
    calls,
    mlp,
    pruned,
    quantized,
)

pytestmark = pytest.mark.filterwarnings("error:.*fixes axis", "ignore:LSTM with projections")
STAGES = pytest.mark.parametrize("stage", [pruned, quantized])
LAYERS = {
    "lstm": nn.LSTM,
    "projected": partial(nn.LSTM, proj_size=5),
    "gru": partial(nn.GRU, bias=False),
    "tanh": nn.RNN,
    "relu": partial(nn.RNN, nonlinearity="relu"),
}


def assert_holds(model, sample, other, folder):
    """The program and the file equal the model on `other`."""
    signature = Signature.of(sample)
    torch.testing.assert_close(run(capture(model, signature), Batch(other)), model(*other))
    Runtime.write(model, signature, folder / "model.onnx")
    assert_file_equals(folder / "model.onnx", model, other)


@pytest.mark.parametrize(
    ("kind", "packs"),
    # Only the projection's own code reads the lengths.
    [*zip(LAYERS, (True, True, False, False, True), strict=True), ("projected", False)],
)
def test_a_recurrence_with_states_takes_any_length(kind, packs, tmp_path):
    def forward(net, x, lengths, *states):
        x = pack_padded_sequence(x, lengths, enforce_sorted=False) if packs else x
        y, last = net.rnn(x, states if len(states) == 2 else states[0])
        return pad_packed_sequence(y, padding_value=-1) if packs else y + lengths[:, None], last

    def make(samples, steps):
        widths = {"lstm": (8, 8), "projected": (5, 8)}.get(kind, (8,))
        states = (torch.randn(4, samples, width) for width in widths)
        return torch.randn(steps, samples, 3), torch.randint(1, steps, (samples,)), *states

    model = Net(forward, rnn=LAYERS[kind](3, 8, 2, bidirectional=True))
    sample = [Batch(make(4, steps), layout=Layout((1, 0, 1, 1))) for steps in (6, 9)]
    assert_holds(model, sample, make(5, 30), tmp_path)


def test_packed_rows_are_the_real_ones(tmp_path):
    def forward(net, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        y, _ = net.rnn(packed._replace(data=packed.data - packed.data.mean(0)))
        return pad_packed_sequence(y, total_length=20)[0], y.data.sum(0), y.batch_sizes

    def make(samples, steps):
        return torch.randn(samples, steps, 3), torch.randperm(steps - 1)[:samples] + 1

    sample = [Batch(make(4, steps)) for steps in (6, 9)]
    assert_holds(Net(forward, rnn=nn.GRU(3, 8)), sample, make(5, 14), tmp_path)


@STAGES
def test_an_lstm_of_several_lengths(stage, tmp_path):
    rnn = nn.LSTM(6, 32, 2, batch_first=True)
    model = Net(lambda net, x: net.head(net.rnn(x)[0][:, -1]), rnn=rnn, head=nn.Linear(32, 4))
    data = [torch.randn(16, steps, 6) for steps in range(8, 12)]
    others = [(torch.randn(2, 40, 6),), (torch.randn(1, 1, 6),)]
    assert_survives(stage, model, data, others, tmp_path)


@pytest.mark.parametrize(
    ("layer", "is_sorted", "stage"), [(nn.LSTM, False, quantized), (nn.GRU, True, pruned)]
)
def test_a_tagger_that_packs(layer, is_sorted, stage, tmp_path):
    def forward(net, x, lengths):
        lengths = lengths.tolist() if is_sorted else lengths.cpu()
        y, _ = net.rnn(pack_padded_sequence(x, lengths, True, is_sorted))
        steps = None if is_sorted else x.shape[1]
        return net.head(pad_packed_sequence(y, True, total_length=steps)[0])

    def make(samples=16, steps=12):
        lengths = torch.randint(2, steps + 1, (samples,))
        return torch.randn(samples, steps, 6), lengths.sort(0, True)[0] if is_sorted else lengths

    model = Net(forward, rnn=layer(6, 32, bidirectional=True), head=mlp(64, 16, 4))
    result = assert_survives(stage, model, calls(make), [make(5, 30), make(1)], tmp_path)
    assert stage is quantized or result.model.rnn.hidden_size < 32


def bags(samples, *, last=False):
    """Ids and offsets. The second bag and the last are empty."""
    counts = torch.randint(1, 6, (samples,))
    counts[1:2], counts[2:][-1:] = 0, 0
    offsets = nn.functional.pad(counts.cumsum(0), (1, 0))
    return torch.randint(20, (int(counts.sum()),)), offsets if last else offsets[:-1]


@pytest.mark.parametrize(
    ("options", "last"),
    [
        ({"mode": "sum"}, True),
        ({"mode": "mean", "padding_idx": 3}, False),
        ({"mode": "max"}, False),
        ({"mode": "mean"}, True),
    ],
    ids=str,
)
def test_any_number_of_bags(options, last, tmp_path):
    def forward(net, dense, ids, offsets, *weights):
        return net.bag(ids, offsets, *weights) + dense

    def make(samples):
        ids, offsets = bags(samples, last=last)
        weights = [torch.rand(len(ids))] * (options["mode"] == "sum")
        return torch.randn(samples, 4), ids, offsets, *weights

    model = Net(forward, bag=nn.EmbeddingBag(20, 4, include_last_offset=last, **options))
    signature = Signature.of([Batch(make(8)).undivided()])
    Runtime.write(model, signature, tmp_path / "model.onnx")
    for samples in (1, 5, 40):
        assert_file_equals(tmp_path / "model.onnx", model, make(samples))


def test_bags_as_rows(tmp_path):
    model = nn.EmbeddingBag(20, 4, padding_idx=0).eval()
    assert_holds(
        model,
        [Batch((torch.randint(20, (4, n)),)) for n in (3, 5)],
        (torch.eye(7).long(),),
        tmp_path,
    )


@pytest.mark.parametrize(("last", "stage"), [(False, pruned), (True, quantized)])
def test_a_classifier_of_bags(last, stage, tmp_path):
    bag = nn.EmbeddingBag(20, 16, include_last_offset=last)
    model = Net(lambda net, *inputs: net.top(net.bag(*inputs)), bag=bag, top=mlp(16, 32, 4))
    data = calls(lambda: bags(32, last=last))
    assert_survives(stage, model, data, [bags(5, last=last), bags(70, last=last)], tmp_path)


def test_bags_count_as_samples():
    assert len(Batch(bags(9, last=True)).undivided()) == 9
    assert len(Batch((torch.randn(9, 2), *bags(9))).undivided()) == 9
