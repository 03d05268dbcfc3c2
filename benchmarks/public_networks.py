"""Public architectures with random weights, by name, and inputs that fit them."""

from typing import Any

import torch
from torch import Tensor, nn

TORCHVISION = (
    *("alexnet", "convnext_tiny", "densenet121", "efficientnet_b0", "efficientnet_v2_s"),
    *("googlenet", "inception_v3", "maxvit_t", "mnasnet0_5", "mobilenet_v2", "mobilenet_v3_small"),
    *("regnet_x_400mf", "regnet_y_400mf", "resnet18", "resnext50_32x4d", "shufflenet_v2_x0_5"),
    *("squeezenet1_1", "swin_t", "swin_v2_t", "vgg11_bn", "vit_b_32", "wide_resnet50_2"),
    *("deeplabv3_mobilenet_v3_large", "ssdlite320_mobilenet_v3_large"),
    "fasterrcnn_mobilenet_v3_large_320_fpn",
)
TIMM = (
    *("vit_tiny_patch16_224", "deit3_small_patch16_224", "beit_base_patch16_224"),
    *("swin_tiny_patch4_window7_224", "convnext_atto", "convnextv2_atto", "efficientnet_b0"),
    *("mobilenetv4_conv_small", "mobilevit_xxs", "mixer_s32_224", "poolformer_s12", "pvt_v2_b0"),
    *("res2net50_26w_4s", "resnest14d", "dpn68", "ghostnet_100", "repvgg_a0", "cspresnet50"),
    *("nf_regnet_b0", "xcit_nano_12_p16_224"),
)
NAMES = (*TORCHVISION, *(f"timm:{name}" for name in TIMM), "distilbert")


def build(name: str) -> nn.Module:
    torch.manual_seed(0)
    model: nn.Module
    if name == "distilbert":
        from transformers import DistilBertConfig, DistilBertForSequenceClassification

        model = DistilBertForSequenceClassification(DistilBertConfig())
    elif name.startswith("timm:"):
        import timm

        model = timm.create_model(name.removeprefix("timm:"))
    else:
        from torchvision import models

        options: dict[str, Any] = {}
        if name.startswith(("deeplab", "ssd", "fasterrcnn")):
            options = {"weights_backbone": None}
        elif name in ("googlenet", "inception_v3"):
            options = {"init_weights": False}
        model = models.get_model(name, **options)
    with torch.no_grad():
        # Fresh networks hold zeros that silence whole branches, and would hide a wiring fault.
        for parameter in model.parameters():
            if parameter.abs().max() < 1e-3:
                parameter.normal_(std=0.05)
        _measure_batch_norms(model.eval(), inputs(name, model, 4))
    return model


def _measure_batch_norms(model: nn.Module, x: Tensor) -> None:
    """With fresh statistics the signal fades layer by layer, and any two files would agree."""
    norms = [part for part in model.modules() if isinstance(part, nn.BatchNorm2d)]

    def measure(norm: Any, inputs: tuple[Tensor, ...]) -> None:
        # About zero and over all channels, since a few images give no steady figure for each.
        norm.running_var.fill_(inputs[0].square().mean())

    hooks = [norm.register_forward_pre_hook(measure) for norm in norms]
    model(x)
    for hook in hooks:
        hook.remove()


def inputs(name: str, model: nn.Module, samples: int) -> Tensor:
    if name == "distilbert":
        return torch.randint(1, 30_000, (samples, 64))
    side = {"inception_v3": 299}.get(name, 320 if "320" in name else 224)
    side = getattr(model, "pretrained_cfg", {}).get("input_size", [side])[-1]
    # Noise at one scale alone would give all images the same means, and so the same outputs.
    coarse = nn.functional.interpolate(torch.randn(samples, 3, 4, 4), (side, side), mode="bilinear")
    return (0.5 + 0.25 * coarse + 0.1 * torch.randn_like(coarse)).clamp(0, 1)
