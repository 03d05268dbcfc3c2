import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from mlbase.batches import Batches
from mlbase.data.sampling import both_ends, draw_sample
from mlbase.errors import InputError

X, Y = torch.ones(4, 3), torch.arange(4)


@pytest.mark.parametrize(
    ("raw", "positional", "keywords", "labelled"),
    [
        (X, 1, [], False),
        ([X], 1, [], False),
        ((X, Y), 1, [], True),
        (((X, X), None), 2, [], False),
        ((X, X, X), 3, [], False),
        ({"pixels": X, "labels": Y}, 0, ["pixels"], True),
        (({"pixels": X}, Y), 0, ["pixels"], True),
    ],
)
def test_each_spelling_of_a_batch(raw, positional, keywords, labelled):
    [batch] = Batches([raw])
    assert (len(batch.args), list(batch.kwargs)) == (positional, keywords)
    assert (batch.target is Y) == labelled


def test_unpack_reads_any_other_form():
    [batch] = Batches([{"image": X, "file": "a.png"}], lambda raw: raw["image"])
    assert batch.args[0] is X


def test_a_loader_sorted_by_class_is_sampled_across_classes():
    labels = torch.arange(1000) // 100
    sample = draw_sample(DataLoader(TensorDataset(torch.ones(1000, 3), labels), 10), 100)
    drawn = torch.cat([batch.target for batch in sample])
    assert (len(drawn), len(drawn.unique())) == (100, 10)


@pytest.mark.parametrize(
    ("samples", "ratio", "sizes"),
    [
        (2, 1, (1, 1)),
        (7, 1, (3, 3)),
        (40, 1, (20, 20)),
        (100, 1, (25, 25)),
        (2, 2, (1, 1)),
        (40, 2, (13, 26)),
    ],
)
def test_samples_to_judge_on_are_never_fitted_on(samples, ratio, sizes):
    fitted, judged = (
        set(torch.cat([batch.args[0] for batch in end]).tolist())
        for end in both_ends(draw_sample([torch.arange(samples)], samples), 25, ratio)
    )
    assert (len(fitted), len(judged), fitted & judged) == (*sizes, set())


def test_an_endless_generator_is_read_only_as_far_as_needed():
    sample = draw_sample(iter(lambda: (X, Y), None), 10)
    assert sum(map(len, sample)) == 10


@pytest.mark.parametrize(
    ("data", "cause"),
    [(X, "iterable of batches"), ([], "no batches"), (["a"], "unpack="), ([X / 0 * 0], "NaN")],
)
def test_unusable_data_is_refused(data, cause):
    with pytest.raises(InputError, match=cause):
        draw_sample(data, 8)
