"""Time and memory from a module to its PyG graph, and how both grow with depth.

`Basic` covers capture, coupling, the trial cut and the six features of the weights. `Full` adds the
features that two images give, forward and backward. Memory is the whole process's peak.
"""

import argparse
import resource
import subprocess
import sys
import time

import torch
from torch import nn
from torchvision import models

from gnn.scorer import GNNScorer
from gnnprune.zoo.resnet import CifarResNet
from mlbase.batches import Batch
from pruning.methods.channels.analysis import analyse

NETWORKS = ("resnet50", "vit_b_16", "ResNet-56", "ResNet-542")


def build_network(name: str) -> tuple[nn.Module, int]:
    """With random weights, and the side of its images."""
    side = 224
    model: nn.Module
    if name.startswith("ResNet-"):
        model, side = CifarResNet((int(name.removeprefix("ResNet-")) - 2) // 6), 32
    else:
        model = models.get_model(name)
    with torch.no_grad():
        # A classifier that starts at zero would pass no gradient.
        next(reversed([p for p in model.parameters() if p.ndim == 2])).normal_(std=0.02)
    return model, side


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def measure(name: str) -> str:
    model, side = build_network(name)
    sample = [Batch((torch.randn(2, 3, side, side),))]
    start = time.perf_counter()
    analysis = analyse(model, sample)
    cells = []
    for features in ("basic", "full"):
        graph = GNNScorer.untrained(features).graph(analysis, analysis.price("macs"))
        cells.append(f"{time.perf_counter() - start:.1f} s, {peak_gigabytes():.2f} GB")
    return f"| {name} | {graph.num_nodes:,} | {graph.num_edges:,} | {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "name", nargs="?", choices=NETWORKS, help="default: each, in its own process"
    )
    if name := parser.parse_args().name:
        print(measure(name))
    else:
        print("| Network | Nodes | Edges | Basic | Full |\n|---|---|---|---|---|", flush=True)
        for name in NETWORKS:
            subprocess.run([sys.executable, __file__, name], check=True)
