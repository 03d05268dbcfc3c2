"""The modelled drop in accuracy, where the true one is known."""

import numpy as np
import pytest
import torch
from torch import nn

from mlbase.quality import label_model
from mlbase.quality.label_model import likeliest_classes, modelled_drop
from tests.helpers import compared


def population(classes, noise, *, scale=1.0, count=40_000):
    """Both networks see a noisy copy of the logits that the labels are drawn from."""
    truth = 5 * torch.randn(count, classes)
    old = truth + torch.randn_like(truth)
    new = old + noise * torch.randn_like(truth)
    return scale * old, scale * new, truth.softmax(1).multinomial(1)[:, 0]


def counted(old, new, labels):
    return 100 * float(
        ((old.argmax(1) == labels).float() - (new.argmax(1) == labels).float()).mean()
    )


@pytest.mark.parametrize(
    ("classes", "noise", "scale"), [(2, 1.2, 1), (10, 0.7, 0.01), (40, 0.5, 9)]
)
def test_it_is_steadier_than_a_count_and_its_error_is_honest(classes, noise, scale):
    whole = population(classes, noise, scale=scale)
    draws = list(zip(*(x.split(800) for x in whole), strict=True))
    drops, errors = np.array([modelled_drop(likeliest_classes(*x)) for x in draws]).T
    true = counted(*whole)
    assert true > 0.4 and drops.mean() == pytest.approx(true, abs=0.3)
    assert drops.std() < 0.8 * np.std([counted(*x) for x in draws])
    assert (drops + 1.645 * errors >= true).mean() >= 0.9


def test_the_prior_narrows_the_error_and_the_bound_still_holds_for_pure_noise(monkeypatch):
    whole = population(2, 0.6)
    rows = likeliest_classes(*whole).split(400)[:40]
    drops, errors = np.array([modelled_drop(x) for x in rows]).T
    assert (drops + 1.645 * errors >= counted(*whole)).mean() >= 0.9
    monkeypatch.setattr(label_model, "_WEIGHT_DEVIATION", 1e6)
    assert errors.mean() < 0.85 * np.mean([modelled_drop(x)[1] for x in rows])


def test_with_many_samples_the_count_corrects_a_wrong_model():
    """Just the rows that the original is unsure of and gets right are broken."""
    old, new, labels = population(2, 0, count=200_000)
    broken = (old.diff().abs()[:, 0] < 1) & (old.argmax(1) == labels)
    new[broken] = new[broken].flip(1)
    drop, _ = modelled_drop(likeliest_classes(old, new, labels))
    assert drop == pytest.approx(counted(old, new, labels), rel=0.1)


def test_a_change_that_turns_no_answer_loses_nothing():
    old, _, labels = population(3, 0, count=200)
    for new in (old, old / 2):
        drop, _ = modelled_drop(likeliest_classes(old, new, labels))
        assert drop == pytest.approx(0, abs=1e-6)
    assert modelled_drop(likeliest_classes(old, old * torch.nan, labels)) is None


def test_a_mild_change_loses_something_even_where_no_sample_turns():
    whole = population(10, 0.1)
    rows = likeliest_classes(*whole).split(100)[:100]
    unturned = [x for x in rows if torch.equal(x[..., 0].argmax(1), x[..., 1].argmax(1))]
    drops = [modelled_drop(x)[0] for x in unturned]
    assert len(drops) > 3 and min(drops) > 0


def test_only_an_accuracy_on_labels_is_modelled():
    logits, _, labels = population(4, 0, count=400)
    changed = nn.Linear(4, 4)
    changed.weight.data = torch.eye(4) + 0.2 * torch.randn(4, 4)
    labelled = compared(nn.Identity(), changed, [(logits, labels)], "classification")
    assert labelled.modelled[0] == pytest.approx(labelled.drop, abs=2 * labelled.error)
    assert type(labelled).from_json(labelled.to_json()) == labelled
    assert compared(nn.Identity(), changed, [logits], "classification").modelled is None
