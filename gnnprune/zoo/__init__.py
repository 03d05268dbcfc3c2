"""Networks by name."""

from gnnprune.zoo.catalog import (
    Architecture,
    NetworkSpec,
    build_network,
    find_architecture,
    is_user_code,
)
from gnnprune.zoo.lenet import LeNet5
from gnnprune.zoo.resnet import CifarResNet
from gnnprune.zoo.weights import load_weights
from gnnprune.zoo.wrn import WideResNet

__all__ = [
    "Architecture",
    "CifarResNet",
    "LeNet5",
    "NetworkSpec",
    "WideResNet",
    "build_network",
    "find_architecture",
    "is_user_code",
    "load_weights",
]
