"""The time and memory of `gnnprune.prune` to half the MACs: scoring, cutting and refit.

Weights and images are random. Time is also given as the images that the original classifies in as
long, channels-last. Memory is the whole process's peak.
"""

import argparse
import subprocess
import sys
import time

import torch
from graph_building import build_network, peak_gigabytes

import gnnprune

CALIBRATION = {"ResNet-56": 1024, "vgg16": 64, "resnet152": 64, "vit_b_16": 64}
_BATCH = 64


def measure(name: str, samples: int) -> str:
    torch.manual_seed(0)
    model, side = build_network(name)
    data = torch.randn(samples, 3, side, side).split(_BATCH)
    prune = gnnprune.prune  # Imports the package, which is not to be timed.
    start = time.perf_counter()
    prune(model.eval(), data, max_macs=0.5, calibration=samples)
    seconds, peak = time.perf_counter() - start, peak_gigabytes()

    model.to(memory_format=torch.channels_last)
    start = time.perf_counter()
    with torch.no_grad():
        for images in data:
            model(images)
    as_images = samples * seconds / (time.perf_counter() - start)
    return f"| {name} | {samples:,} | {seconds:.0f} | {as_images:,.0f} | {peak:.1f} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "name", nargs="?", choices=CALIBRATION, help="default: each, in its own process"
    )
    parser.add_argument("--calibration", type=int)
    options = parser.parse_args()
    if options.name:
        print(measure(options.name, options.calibration or CALIBRATION[options.name]))
    else:
        print("| Network | Samples | Seconds | As images | GB |\n|---|---|---|---|---|", flush=True)
        for name in CALIBRATION:
            subprocess.run([sys.executable, __file__, name, *sys.argv[1:]], check=True)
