"""Rebuild the bundled WRN_40_2 weights from all 60,000 Fashion-MNIST training images.

Run it again after an interruption, and it continues.
"""

import argparse
from pathlib import Path

import torch

from gnnprune.bundled import DEMO_WEIGHTS
from gnnprune.data.images import GREY, ImageBatches
from gnnprune.pipeline.original import train_original
from gnnprune.zoo.wrn import WideResNet
from mlbase.devices import pick_device, seeded
from mlbase.io.files import write_tensors
from mlbase.progress import show_progress

from fashion_mnist import DEBIAN_FOLDER, read_split


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=DEBIAN_FOLDER)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--checkpoint", type=Path, default=Path("runs/demo-weights.safetensors"))
    parser.add_argument("--out", type=Path, default=DEMO_WEIGHTS)
    options = parser.parse_args()

    pixels, labels = map(torch.from_numpy, read_split(options.source, "train"))
    rows = torch.arange(len(labels))
    images = ImageBatches(pixels[:, None], labels.long(), rows, GREY, mirror=True)
    with seeded(0), show_progress():
        model = WideResNet(40, 2, in_channels=1).to(pick_device(None))
        train_original(
            model, images, options.epochs, seed=0, checkpoint=options.checkpoint, on_epoch=print
        )
    write_tensors(options.out, "weights", model.half().state_dict())


if __name__ == "__main__":
    main()
