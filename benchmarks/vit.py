"""Hugging Face's ViT-B as a classifier that `--net vit.py:ViT` can name."""

from torch import Tensor, nn
from transformers import ViTForImageClassification


class ViT(nn.Module):
    """It needs `--mean 0.5 --std 0.5`."""

    def __init__(self) -> None:
        super().__init__()
        self.network = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x).logits
