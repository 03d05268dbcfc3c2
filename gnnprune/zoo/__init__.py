"""Networks by name."""

from gnnprune.zoo.catalog import (
    Architecture,
    NetworkSpec,
    build_network,
    find_architecture,
)
from gnnprune.zoo.lenet import LeNet5
from gnnprune.zoo.resnet import CifarResNet
from gnnprune.zoo.sizing import spec_from_weights
from gnnprune.zoo.weights import Checkpoint, load_weights
from gnnprune.zoo.wrn import WideResNet

__all__ = [
    "Architecture",
    "Checkpoint",
    "CifarResNet",
    "LeNet5",
    "NetworkSpec",
    "WideResNet",
    "build_network",
    "find_architecture",
    "load_weights",
    "spec_from_weights",
]
