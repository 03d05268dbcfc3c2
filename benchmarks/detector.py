"""How many of a detector's confident detections its 8-bit file keeps, with default settings.

A detection stays if the file gives one of its class with over half of their union in common, and
a score of at least `--kept`. The train split calibrates, and the test split is counted.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchvision.ops import box_convert, box_iou
from transformers import AutoImageProcessor, AutoModelForObjectDetection

import gnnprune


def detections(logits: Tensor, boxes: Tensor, least: float) -> tuple[Tensor, Tensor]:
    """One image's classes (n,) and corners (n, 4). The last class is 'no object'."""
    scores, classes = logits.softmax(-1)[:, :-1].max(-1)
    return classes[scores >= least], box_convert(boxes[scores >= least], "cxcywh", "xyxy")


def count_matches(wanted: tuple[Tensor, Tensor], found: tuple[Tensor, Tensor]) -> int:
    fits = (wanted[0][:, None] == found[0]) & (box_iou(wanted[1], found[1]) > 0.5)
    return int(fits[linear_sum_assignment(fits, maximize=True)].sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="an .npz file with images in x_train and x_test")
    parser.add_argument("--net", default="facebook/detr-resnet-50")
    parser.add_argument("--size", type=int, default=320)
    parser.add_argument("--calibration", type=int, default=64)
    parser.add_argument("--test", type=int, default=100)
    parser.add_argument("--confident", type=float, default=0.9)
    parser.add_argument("--kept", type=float, nargs="+", default=[0.5, 0.9])
    options = parser.parse_args()
    model = AutoModelForObjectDetection.from_pretrained(options.net).eval()
    size = {"height": options.size, "width": options.size}
    processor = AutoImageProcessor.from_pretrained(options.net, size=size)

    def images(split: str, count: int) -> Tensor:
        pixels = np.random.default_rng(0).permutation(np.load(options.data)[split])[:count]
        return processor(list(pixels), return_tensors="pt")["pixel_values"]

    data = [{"pixel_values": x} for x in images("x_train", options.calibration).split(8)]
    start = time.process_time()
    result = gnnprune.quantize(model, data, precisions=(8,))
    print(f"{result.quality}\n{result.quantization.note}")
    print(f"{time.process_time() - start:.0f} s of CPU time")
    with tempfile.TemporaryDirectory() as folder:
        result.export_onnx(path := Path(folder) / "model.onnx")
        print(f"{path.stat().st_size / 1e6:.1f} MB")
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(path, settings)

    total, kept = 0, dict.fromkeys(options.kept, 0)
    for image in images("x_test", options.test).split(1):
        with torch.no_grad():
            exact = model(pixel_values=image)
        wanted = detections(exact.logits[0], exact.pred_boxes[0], options.confident)
        outputs = session.run(["logits", "pred_boxes"], {"pixel_values": image.numpy()})
        logits, boxes = (torch.from_numpy(x[0]) for x in outputs)
        total += len(wanted[0])
        for least in kept:
            kept[least] += count_matches(wanted, detections(logits, boxes, least))
    for least, count in kept.items():
        print(f"{count} of {total} detections stay, with a score of {least} or more")


if __name__ == "__main__":
    main()
