"""The demo's data, trained weights and scorers. `scripts/` rebuilds them; see `NOTICE.md`."""

from pathlib import Path

DEMO_DATA = Path(__file__).with_name("fashion-mnist-sample.npz")
DEMO_WEIGHTS = Path(__file__).with_name("wrn_40_2-fashion-mnist.safetensors")
CIFAR10_WEIGHTS = Path(__file__).with_name("wrn_40_2-cifar10.safetensors")
SCORER = Path(__file__).with_name("scorer.safetensors")
WEIGHTS_SCORER = Path(__file__).with_name("weights-scorer.safetensors")

_ON_FASHION_MNIST = (DEMO_WEIGHTS, "bundled, trained on all of Fashion-MNIST's training set")
WEIGHTS = {
    ("WRN_40_2", "demo"): _ON_FASHION_MNIST,
    ("WRN_40_2", "fashion-mnist"): _ON_FASHION_MNIST,
    ("WRN_40_2", "cifar10"): (CIFAR10_WEIGHTS, "bundled, from a short schedule on CIFAR-10"),
}
"""By network and data: the file, and what a report says of it."""
