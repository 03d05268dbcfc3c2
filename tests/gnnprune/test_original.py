import pytest
import torch
from torch import nn

from gnnprune.data.images import GREY, ImageBatches
from gnnprune.pipeline.original import train_original
from mlbase.errors import InputError


def test_a_classifier_learns_and_any_other_network_is_refused(tmp_path):
    rows, history = torch.arange(16), []
    pixels = (255 * (rows % 2)).view(-1, 1, 1, 1).expand(-1, 1, 4, 4).byte()

    def train(outputs):
        train_original(
            nn.Sequential(nn.Flatten(), nn.Linear(16, outputs)),
            ImageBatches(pixels, rows % 2, rows, GREY),
            6,
            seed=0,
            checkpoint=tmp_path / f"{outputs}.safetensors",
            on_epoch=lambda _, means: history.append(means["loss"]),
        )

    train(2)
    assert history[-1] < 0.2 * history[0]
    with pytest.raises(InputError, match="needs logits"):
        train(1)
