import torch
from torch import nn

from gnnprune.data.images import GREY, ImageBatches
from gnnprune.pipeline.original import Recipe, train_original


def test_a_recipe_resizes_each_epochs_images(tmp_path):
    torch.manual_seed(0)
    pixels, rows = torch.randint(256, (4, 1, 28, 28), dtype=torch.uint8), torch.arange(4)
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    sides = []
    model.register_forward_pre_hook(lambda m, x: sides.extend([x[0].shape[-1]] * m.training))
    train_original(
        model,
        ImageBatches(pixels, rows % 2, rows, GREY),
        2,
        seed=0,
        checkpoint=tmp_path / "checkpoint.safetensors",
        recipe=Recipe("muon", sides=(8, 12)),
    )
    assert sides == [8, 12]
