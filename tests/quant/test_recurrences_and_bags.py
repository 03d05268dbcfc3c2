"""Their weights get bits, and their files take other sizes."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import gnnprune
from tests.helpers import relative_error, run_onnx


class Tagger(nn.Module):
    def __init__(self, rnn, width):
        super().__init__()
        self.rnn, self.head = rnn, nn.Linear(width, 4)

    def forward(self, x, lengths=None):
        if isinstance(self.rnn, nn.RNNCellBase):
            return self.head(self.rnn(x[:, 1], self.rnn(x[:, 0])))
        if lengths is None:
            return self.head(self.rnn(x)[0])
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return self.head(pad_packed_sequence(self.rnn(packed)[0], True, total_length=x.shape[1])[0])


class Bags(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.bag, self.head = nn.EmbeddingBag(2000, 32, **options), nn.Linear(32, 4)

    def forward(self, ids, offsets=None, weights=None):
        return self.head(self.bag(ids, offsets, weights))


def check_every_form(model, data, other, folder, most=0.4, **options):
    tiny, path = (
        gnnprune.quantize(model, data, **{"precisions": (8,), **options}),
        folder / "m.onnx",
    )
    tiny.export_onnx(path)
    assert path.stat().st_size < most * sum(4 * p.numel() for p in model.parameters())
    assert relative_error(run_onnx(path, **other), tiny.model(**other)) < 0.02
    tiny.save(folder / "saved")
    assert torch.equal(gnnprune.load(folder / "saved", model)(**other), tiny.model(**other))
    return relative_error(tiny.model(**other), model(**other))


@pytest.mark.parametrize(
    ("kind", "options", "width", "is_packed"),
    [
        (nn.LSTM, {"num_layers": 2}, 96, False),
        (nn.LSTM, {"proj_size": 48}, 48, False),
        (nn.GRU, {"bidirectional": True}, 192, True),
        (nn.RNN, {"bidirectional": True, "num_layers": 2}, 192, False),
    ],
)
def test_a_recurrence_gets_eight_bits_at_any_length(kind, options, width, is_packed, tmp_path):
    def make(size, steps):
        lengths = {"lengths": torch.randint(2, steps + 1, (size,))} if is_packed else {}
        return {"x": torch.randn(size, steps, 32), **lengths}

    model = Tagger(kind(32, 96, batch_first=True, **options), width).eval()
    assert check_every_form(model, [make(32, 8), make(32, 8)], make(3, 21), tmp_path) < 0.05


def test_a_cell_gets_eight_bits(tmp_path):
    model, data = Tagger(nn.GRUCell(32, 96), 96), [{"x": torch.randn(128, 2, 32)}]
    assert check_every_form(model, data, {"x": torch.randn(3, 2, 32)}, tmp_path) < 0.05


@pytest.mark.filterwarnings("ignore:.*went from 100")
@pytest.mark.parametrize("budget", [{"compression": 0.18}, {"max_energy": 0.2}])
def test_a_budget_covers_the_matrices_of_a_recurrence(budget):
    model = Tagger(nn.LSTM(32, 32, 2, batch_first=True), 32).eval()
    data = [torch.randn(64, 3, 32)]
    report = gnnprune.quantize(model, data, precisions=(8, 4), **budget).quantization
    assert {bits for name, bits in report.bits.items() if name.startswith("rnn.")} == {8, 4}
    assert report.achieved <= next(iter(budget.values()))


@pytest.mark.filterwarnings("ignore:.*went from 100")
@pytest.mark.parametrize(
    ("options", "bits"),
    [
        ({"mode": "sum"}, 8),
        ({"mode": "mean", "padding_idx": 3}, 8),
        ({"mode": "max", "include_last_offset": True}, 8),
        ({"mode": "mean"}, 4),
    ],
)
def test_a_bag_gets_its_bits_for_any_number_of_bags(options, bits, tmp_path):
    def make(size):
        ends = torch.randint(6, (size,)).cumsum(0)
        offsets = torch.cat([torch.zeros(1).long(), ends])
        ids = torch.randint(8, (int(ends[-1]),)) ** 3 + 3
        weights = {"weights": torch.rand(len(ids))} if options["mode"] == "sum" else {}
        last = None if "include_last_offset" in options else -1
        return {"ids": ids, "offsets": offsets[:last], **weights}

    data, settings = [make(32) for _ in range(4)], {"precisions": (bits,), "block_size": 32}
    error = check_every_form(Bags(**options), data, make(7), tmp_path, bits / 20, **settings)
    assert error < (0.05 if bits == 8 else 0.25)


def test_bags_of_one_size_need_no_offsets(tmp_path):
    data, other = [{"ids": torch.randint(2000, (128, 5))}], {"ids": torch.randint(2000, (3, 9))}
    assert check_every_form(Bags(), data, other, tmp_path) < 0.05
