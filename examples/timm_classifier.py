"""Make a pretrained timm classifier faster, calibrating on a folder of images, one class a folder.

python examples/timm_classifier.py IMAGES --out faster
"""

import argparse
from pathlib import Path

import timm
from timm.data import create_transform, resolve_model_data_config
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import gnnprune


def main(images: Path, name: str, max_latency: float, out: Path) -> None:
    model = timm.create_model(name, pretrained=True)
    transform = create_transform(**resolve_model_data_config(model))
    # Labels only mark the network as a classifier here, so they need not be the model's own.
    loader = DataLoader(ImageFolder(images, transform), batch_size=32)

    small = gnnprune.prune(model, loader, max_latency=max_latency)
    print(small)
    small.save(out)
    gnnprune.quantize(small, loader).export_onnx(out / "int8.onnx")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--name", default="resnet18.a1_in1k")
    parser.add_argument("--max-latency", type=float, default=0.7)
    parser.add_argument("--out", type=Path, default=Path("runs/timm-example"))
    main(**vars(parser.parse_args()))
