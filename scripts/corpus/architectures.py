"""Tiny networks of many kinds, each at any depth and width."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn
from torchvision.models import efficientnet, mobilenetv2, resnet
from torchvision.ops import Conv2dNormActivation

Problem = Literal["images", "sentiment", "masked bytes", "next byte"]
CLASSES, SIDE, BYTES, WORDS, WINDOW = 10, 16, 128, 1500, 32

_Block = Callable[[int, int, int], nn.Module]
"""From the input's channels, the output's and the stride."""


def _plain(inputs: int, outputs: int, stride: int) -> nn.Module:
    pool = nn.MaxPool2d(stride) if stride > 1 else nn.Identity()
    return nn.Sequential(pool, Conv2dNormActivation(inputs, outputs))


def _unnormalised(inputs: int, outputs: int, stride: int) -> nn.Module:
    block = Conv2dNormActivation(inputs, outputs, stride=stride, norm_layer=None)
    nn.init.kaiming_normal_(block[0].weight)
    return block


def _bottleneck(inputs: int, outputs: int, stride: int) -> nn.Module:
    shortcut = None
    if inputs != 2 * outputs:
        shortcut = Conv2dNormActivation(inputs, 2 * outputs, 1, stride, activation_layer=None)
    return resnet.Bottleneck(inputs, outputs // 2, stride, shortcut)


def _separable(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Sequential(
        Conv2dNormActivation(inputs, inputs, stride=stride, groups=inputs),
        Conv2dNormActivation(inputs, outputs, 1),
    )


def _inverted(inputs: int, outputs: int, stride: int) -> nn.Module:
    return mobilenetv2.InvertedResidual(inputs, outputs, stride, 4)


def _excited(inputs: int, outputs: int, stride: int) -> nn.Module:
    config = efficientnet.MBConvConfig(4, 5, stride, inputs, outputs, 1)
    return efficientnet.MBConv(config, 0, nn.BatchNorm2d)


def _fused(inputs: int, outputs: int, stride: int) -> nn.Module:
    config = efficientnet.FusedMBConvConfig(2, 3, stride, inputs, outputs, 1)
    return efficientnet.FusedMBConv(config, 0, nn.BatchNorm2d)


class _Preactivated(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.activation = nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU())
        self.first = Conv2dNormActivation(inputs, outputs, stride=stride)
        self.second = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        activated = self.activation(x)
        return self.second(self.first(activated)) + (
            self.shortcut(activated) if self.shortcut else x
        )


def _convnet(block: _Block, depth: int, width: int, widening: int = 1) -> nn.Module:
    """Three stages of `depth` blocks, whose outputs are `widening` times as wide as asked."""
    layers: list[nn.Module] = [Conv2dNormActivation(3, channels := width)]
    for stage in range(3):
        for index in range(depth):
            layers.append(block(channels, width << stage, 2 if stage and not index else 1))
            channels = widening * width << stage
    pooled = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, *pooled, nn.Linear(channels, CLASSES))


_BLOCKS: dict[str, _Block] = {
    "plain": _plain,
    "unnormalised": _unnormalised,
    "bottleneck": _bottleneck,
    "separable": _separable,
    "inverted": _inverted,
    "excited": _excited,
    "fused": _fused,
    "preactivated": _Preactivated,
}
_HEADS = {
    "images": "AutoModelForImageClassification",
    "sentiment": "AutoModelForSequenceClassification",
    "masked bytes": "AutoModelForTokenClassification",
    "next byte": "AutoModelForCausalLM",
}


@dataclass(frozen=True)
class TinyNetwork:
    """`architecture` is one of the blocks above, or a model type of `transformers`."""

    architecture: str
    depth: int
    width: int
    problem: Problem = "images"

    @property
    def name(self) -> str:
        return f"{self.architecture}-{self.depth}x{self.width}-{self.problem.replace(' ', '-')}"

    def build(self) -> nn.Module:
        if block := _BLOCKS.get(self.architecture):
            return _convnet(block, self.depth, self.width, 2 if block is _bottleneck else 1)
        import transformers

        usual = transformers.AutoConfig.for_model(self.architecture)
        fields = {name: x for name, x in self._fields().items() if hasattr(usual, name)}
        fields |= {name: 0.0 for name in usual.to_dict() if name.endswith(("dropout", "pdrop"))}
        config = transformers.AutoConfig.for_model(self.architecture, **fields)
        return getattr(transformers, _HEADS[self.problem]).from_config(config)

    def _fields(self) -> dict[str, Any]:
        """Under each name that some config has for them."""
        heads = self.width // 16
        inner = (3 if self.depth % 2 else 4) * self.width
        return {
            **dict.fromkeys(("hidden_size", "word_embed_proj_dim", "embedding_size"), self.width),
            **dict.fromkeys(("intermediate_size", "ffn_dim", "hidden_dim", "n_inner"), inner),
            **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), heads),
            **dict.fromkeys((f"{x}_token_id" for x in ("bos", "eos", "pad", "cls", "sep")), 0),
            **dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), 0.0),
            "num_hidden_layers": self.depth,
            "head_dim": 16,
            "vocab_size": WORDS if self.problem == "sentiment" else BYTES,
            "max_position_embeddings": WINDOW + 2,
            "num_labels": {"images": CLASSES, "sentiment": 2}.get(self.problem, BYTES),
            "image_size": SIDE,
            "patch_size": 4,
            "use_absolute_position_embeddings": True,
            "initializer_range": 0.06,
            "use_cache": False,
        }
