"""Take a detector to the one output and the metadata that its loader expects.

A YOLO returns its raw feature maps beside its predictions, for training. Ultralytics' loader wants
the predictions alone, and reads `names`, `stride` and `imgsz` from the file. The small network and
the noise here stand in for your own detector and images.
"""

from pathlib import Path

import torch
from torch import Tensor, nn

import gnnprune

NAMES, STRIDE, SIDE = {0: "cat", 1: "dog"}, 8, 64


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, 16, 4, 4), nn.SiLU(), nn.Conv2d(16, 32, 2, 2), nn.SiLU()
        )
        self.head = nn.Conv2d(32, 4 + len(NAMES), 1)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """`predictions` (N, 4 + classes, cells) hold each cell's box and scores."""
        cells = self.head(features := self.body(images)).flatten(2).sigmoid()
        return {
            "predictions": torch.cat([SIDE * cells[:, :4], cells[:, 4:]], 1),
            "features": features,
        }


def main(out: Path) -> None:
    torch.manual_seed(0)
    images = [torch.rand(16, 3, SIDE, SIDE) for _ in range(8)]
    small = gnnprune.quantize(Detector(), images, precisions=(8,), task="outputs")
    metadata = {
        "task": "detect",
        "names": NAMES,
        "stride": STRIDE,
        "imgsz": [SIDE, SIDE],
        "batch": 1,
    }
    # By name, or by number: a YOLO's outputs have no names, and its first is the one.
    small.export_onnx(out, outputs=["predictions"], metadata=metadata)


if __name__ == "__main__":
    main(Path("runs/detector.onnx"))
